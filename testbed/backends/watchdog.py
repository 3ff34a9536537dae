"""Start a trial's members, listen to them, and name the one that dies or hangs."""

import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from testbed.backends.base import Channel, MemberError, StallError
from testbed.backends.fork_server import ForkServer
from testbed.backends.member import Stage
from testbed.core.errors import RunError

_HEARTBEAT_WINDOWS = 5
_SILENT_WINDOWS = 50
"""A rank that sends no heartbeat for this long is frozen."""
_PAUSE_WINDOWS = 20
"""If the watchdog itself did not run for this long, everything was paused, and no rank is to blame."""
_GRACE_S = 0.3


@dataclass
class _Rank:
    label: str
    pid: int
    connection: socket.socket
    channel: Channel
    heard_at: float = 0.0
    progress: int = 0
    reached: set[str] = field(default_factory=set)
    error: str | None = None
    failed_at: float | None = None


class Watchdog:
    """Leaving it ends every rank."""

    def __init__(self, fork_server: ForkServer, folder: Path, stall_s: float, window_s: float) -> None:
        self._folder = folder
        self._window_s = window_s
        self._fork_server = fork_server
        self._stall_s = stall_s
        self._ranks: list[_Rank] = []
        self._progress_at = self._awake_at = time.monotonic()
        self.paused_s = 0.0

    def __len__(self) -> int:
        return len(self._ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self._ranks:
            os.kill(rank.pid, signal.SIGKILL)  # all first, so that they free their memory side by side
        while self._ranks:
            self._end(self._ranks[-1])

    def spawn(self, label: str, main: Literal["rank", "trainer", "flow"], **arguments: object) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            heartbeat_s = _HEARTBEAT_WINDOWS * self._window_s
            pid = self._fork_server.spawn(main, self._folder, len(self), arguments, theirs.fileno(), heartbeat_s)
        channel = Channel(ours.fileno(), ours.fileno())
        self._ranks.append(_Rank(label, pid, ours, channel))

    def tell(self, kind: str, **fields: object) -> None:
        for rank in self._ranks:
            with suppress(OSError):  # the next wait names it
                rank.channel.send(kind, **fields)

    def until(self, stage: Stage) -> Iterator[None]:
        """Yield at least once in each window, until every rank has said `stage`. Raises RunError if one fails."""
        self._restart_deadlines(time.monotonic())  # nobody has been listening
        while not all(stage in rank.reached for rank in self._ranks):
            self._listen(self._window_s)
            self._check(stage)
            yield

    def _restart_deadlines(self, now: float) -> None:
        self._progress_at = self._awake_at = now
        for rank in self._ranks:
            rank.heard_at = now

    def _listen(self, timeout_s: float) -> None:
        poll = select.poll()
        alive = {rank.channel.fileno(): rank for rank in self._ranks if rank.failed_at is None}
        for descriptor in alive:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(timeout_s * 1000):
            rank = alive[descriptor]
            rank.heard_at = now = time.monotonic()
            try:
                messages = rank.channel.read()
            except EOFError:
                rank.failed_at = now
                continue
            for message in messages:
                if message["kind"] == "error":
                    rank.error, rank.failed_at = message["text"], now
                elif message["kind"] != "alive":
                    rank.reached.add(message["kind"])
                    self._progress_at = now
                elif message["progress"] != rank.progress:
                    rank.progress, self._progress_at = message["progress"], now

    def _check(self, stage: Stage) -> None:
        now = time.monotonic()
        if now - self._awake_at > _PAUSE_WINDOWS * self._window_s:
            self.paused_s += now - self._awake_at
            self._restart_deadlines(now)
        self._awake_at = now
        silence_s = _SILENT_WINDOWS * self._window_s
        if any(rank.failed_at for rank in self._ranks):
            # Its peers fail too, as their connections close. Hear them all before naming one.
            while (left_s := now + _GRACE_S - time.monotonic()) > 0:
                self._listen(left_s)
            failed = [rank for rank in self._ranks if rank.failed_at]
            first = min(failed, key=lambda rank: (_severity(rank.error), rank.failed_at))
            raise MemberError(first.label, self._cause(first))
        if silent := [rank.label for rank in self._ranks if now - rank.heard_at > silence_s]:
            raise RunError(f"{', '.join(silent)} hangs: no sign of life for {silence_s:g} s")
        if now - self._progress_at > self._stall_s:
            waiting = [rank for rank in self._ranks if stage not in rank.reached]
            least = min(rank.progress for rank in waiting)
            behind = ", ".join(rank.label for rank in waiting if rank.progress == least)
            raise StallError(f"{behind} hangs: furthest behind, after {self._stall_s:.0f} s without progress")

    def _cause(self, rank: _Rank) -> str:
        if rank.error:
            return f"failed: {rank.error}"
        code = self._end(rank)
        return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def _end(self, rank: _Rank) -> int:
        self._ranks.remove(rank)
        rank.connection.close()
        return self._fork_server.end(rank.pid)


def _severity(error: str | None) -> int:
    """A death comes before a rank's own error, and that before gloo's report of a lost peer."""
    return 0 if error is None else 2 if "gloo" in error else 1
