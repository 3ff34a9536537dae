"""What every backend offers.

Messages between the testbed's own processes: one JSON object on each line.

The ways in which a trial fails that callers tell apart, and how a server reports them.
"""

import json
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from testbed.core import errors
from testbed.core.errors import RunError, TestbedError
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.scenario import Clock

Message = dict[str, Any]


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self._reading = reading
        self._writing = writing
        self._partial = bytearray()
        self._waiting: deque[Message] = deque()
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self._reading

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._reading, self._writing

    def send(self, kind: str, **fields: object) -> None:
        """Raises OSError if the other end has gone."""
        data = memoryview(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        with self._lock:
            while data:
                data = data[os.write(self._writing, data) :]

    def read(self) -> list[Message]:
        """The messages that one read completes, so a sender that stops halfway cannot block the reader.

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


OnPackets = Callable[[Message], None]
"""Hears the pieces of a capture."""


class Backend(ABC):
    """A backend runs trials on the network of one scenario."""

    clock: Clock = "real"
    kernel: str
    """The release of the kernel that carries the packets."""
    width: int = 1
    """How many threads may call `run` at once."""

    @abstractmethod
    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        """Run the trial on new ranks, connections and queues. Raises RunError if that fails."""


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
    """The name in `testbed.core.errors` of its nearest class, from which another process can make it again."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
