"""How the testbed's own processes start each other and talk: one JSON object on each line.

An error that one process raises is sent as a message, and raised again by the process that receives it.
"""

import json
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from testbed.core import errors
from testbed.core.errors import RunError, TestbedError

Message = dict[str, Any]

_BOOT = (
    "import json, pkgutil, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "pkgutil.resolve_name(sys.argv[2])(*sys.argv[3:])"
)


class Channel:
    """One end of a conversation over two file descriptors. Several threads may send at once."""

    def __init__(self, reading: int, writing: int) -> None:
        self.descriptors = self._reading, self._writing = reading, writing
        self._partial = bytearray()
        self._waiting: deque[Message] = deque()
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self._reading

    def send(self, kind: str, **fields: object) -> None:
        """Send one message. Raises OSError if the other end has gone."""
        data = memoryview(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        with self._lock:
            while data:
                data = data[os.write(self._writing, data) :]

    def read(self) -> list[Message]:
        """Return the messages that one read completes, so that a sender that stops halfway cannot block the reader.

        Raises EOFError if the other end has gone.
        """
        try:
            data = os.read(self._reading, 2**20)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    def receive(self) -> Message:
        """Wait for the next message."""
        while not self._waiting:
            self._waiting.extend(self.read())
        return self._waiting.popleft()


def python_calling(function: str, *arguments: str, options: tuple[str, ...] = ()) -> list[str]:
    """Return the command for a fresh interpreter that has this one's modules and calls `module:function`."""
    path = json.dumps([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100
    return [sys.executable, "-P", *options, "-c", _BOOT, path, function, *arguments]


class MemberError(RunError):
    """A rank or a background flow has died or failed."""

    def __init__(self, label: str, what: str, *, may_be_echo: bool) -> None:
        super().__init__(f"{label} {what}")
        self.label = label
        self.may_be_echo = may_be_echo
        """False if the member died. An error that it reported may only mean that it lost a peer on another host."""


class StallError(RunError):
    """All members live, but none makes progress."""


class ForkServerError(RunError):
    """The fork server has died. It has written the reason to standard error."""


@contextmanager
def reported_on(channel: Channel) -> Iterator[None]:
    """Send any error that ends the block to the client. If the client leaves, the block ends silently."""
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
    """Return the name of the error's nearest public class, from which another process can make it again."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)


def error_in(answer: Message, cause: str = "") -> TestbedError:
    """Rebuild the error that the server raised, adding a cause that only the client can see."""
    kind: type[TestbedError] = getattr(errors, answer["type"])
    return kind(answer["text"] + (f": {cause}" if cause else ""))
