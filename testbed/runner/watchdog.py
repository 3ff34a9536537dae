"""Start a trial's ranks, step them through it together, and name the one that dies or hangs."""

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from testbed.errors import RunError
from testbed.runner.channel import Channel
from testbed.runner.cpu import WINDOW_S
from testbed.runner.nursery import Nursery
from testbed.spec.wire import WireReport

SILENCE_S = 5.0
"""A rank that sends no heartbeat for this long is frozen."""
_GRACE_S = 0.3


@dataclass
class _Rank:
    label: str
    pid: int
    connection: socket.socket
    channel: Channel
    heard_at: float = field(default_factory=time.monotonic)
    progress: int = 0
    reached: set[str] = field(default_factory=set)
    error: str | None = None
    failed_at: float | None = None


class Watchdog:
    """Leaving it ends every rank."""

    def __init__(
        self, nursery: Nursery, folder: Path, stall_s: float, wire_report: Callable[[], WireReport | None]
    ) -> None:
        self._folder = folder
        self._wire_report = wire_report
        self._nursery = nursery
        self._stall_s = stall_s
        self._ranks: list[_Rank] = []
        self._progress_at = time.monotonic()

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
            pid = self._nursery.spawn(main, self._folder, len(self._ranks), arguments, theirs.fileno())
        channel = Channel(ours.fileno(), ours.fileno())
        self._ranks.append(_Rank(label, pid, ours, channel))
        for rank in self._ranks:  # the nursery may have taken long, and nobody was listening
            rank.heard_at = time.monotonic()

    def tell(self, kind: str, **fields: object) -> None:
        for rank in self._ranks:
            with suppress(OSError):  # the next wait names it
                rank.channel.send(kind, **fields)

    def wait_for(self, stage: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Return when every rank has said `stage`, or raise RunError."""
        self._progress_at = time.monotonic()
        while not all(stage in rank.reached for rank in self._ranks):
            self._listen(WINDOW_S)
            self._check(stage)
            meanwhile()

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

    def _check(self, stage: str) -> None:
        now = time.monotonic()
        if any(rank.failed_at for rank in self._ranks):
            # Its peers fail too, as their connections close. Hear them all before naming one.
            while (left_s := now + _GRACE_S - time.monotonic()) > 0:
                self._listen(left_s)
            failed = [rank for rank in self._ranks if rank.failed_at]
            first = min(failed, key=lambda rank: (_severity(rank.error), rank.failed_at))
            raise RunError(f"{first.label} {self._cause(first)}")
        if silent := [rank.label for rank in self._ranks if now - rank.heard_at > SILENCE_S]:
            raise RunError(f"{', '.join(silent)} hangs: no sign of life for {SILENCE_S:g} s")
        if now - self._progress_at > self._stall_s:
            if (wire := self._wire_report()) and wire.failure:
                raise RunError(f"no packet crosses the delayed links: {wire.failure}")
            waiting = [rank for rank in self._ranks if stage not in rank.reached]
            least = min(rank.progress for rank in waiting)
            behind = ", ".join(rank.label for rank in waiting if rank.progress == least)
            raise RunError(f"{behind} hangs: furthest behind, after {self._stall_s:.0f} s without progress")

    def _cause(self, rank: _Rank) -> str:
        if rank.error:
            return f"failed: {rank.error}"
        code = self._end(rank)
        return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def _end(self, rank: _Rank) -> int:
        self._ranks.remove(rank)
        rank.connection.close()
        return self._nursery.end(rank.pid)


def _severity(error: str | None) -> int:
    """A death comes before a rank's own error, and that before gloo's report of a lost peer."""
    return 0 if error is None else 2 if "gloo" in error else 1
