"""The ways in which a trial fails that callers tell apart, and how a server reports them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from testbed import errors
from testbed.backends.channel import Channel
from testbed.errors import RunError, TestbedError


class MemberError(RunError):
    """A rank or a background flow has died or failed."""

    def __init__(self, label: str, what: str) -> None:
        super().__init__(f"{label} {what}")
        self.label = label


class StallError(RunError):
    """All members live, but none makes progress."""


class ForkServerError(RunError):
    """The fork server has died. It has written the reason to standard error."""


@contextmanager
def reported_on(channel: Channel) -> Iterator[None]:
    """An error ends the block and goes to the client. So does the client's leaving, but silently."""
    with suppress(EOFError):
        try:
            yield
        except TestbedError as error:
            channel.send(
                "error",
                type=public_type(error),
                text=str(error),
                member=error.label if isinstance(error, MemberError) else None,
                see_log=isinstance(error, ForkServerError),
            )


def public_type(error: TestbedError) -> str:
    """The name in `testbed.errors` of its nearest class, from which another process can make it again."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
