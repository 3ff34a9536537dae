"""What ranks and background flows share: the trial, a heartbeat, and a place for their report.

What the fork server and the ranks do differently inside a guest kernel.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from testbed.backends.base import Channel
from testbed.core import linux
from testbed.core.record import Record
from testbed.runtime.trial import Trial

Stage = Literal["ready", "paused", "done", "reported"]

TRIAL_FILE = "trial.json"
PLACE_FILE = "place.json"


class MeetingPlace(Record):
    """torchrun's store, where ranks on real hosts find each other."""

    host: str
    port: int
    prefix: str


def report_file(folder: Path, number: int) -> Path:
    return folder / f"report{number}.json"


class Member:
    """A process that the rank protocol steps through its stages."""

    def __init__(self, folder: Path, number: int, channel: Channel) -> None:
        self.folder = folder
        self.channel = channel
        self.progress: Callable[[], int] = lambda: 0
        self._number = number

    @cached_property
    def trial(self) -> Trial:
        return Trial.model_validate_json((self.folder / TRIAL_FILE).read_bytes())

    @cached_property
    def meeting_place(self) -> MeetingPlace | None:
        """None if all ranks share this folder."""
        file = self.folder / PLACE_FILE
        return MeetingPlace.model_validate_json(file.read_bytes()) if file.exists() else None

    def start_heartbeat(self, period_s: float) -> None:
        threading.Thread(target=self._beat, args=(period_s,), daemon=True).start()

    def report(self, report: Record) -> None:
        """Then wait to be ended, as closing a connection now could fail a peer."""
        report_file(self.folder, self._number).write_text(report.model_dump_json())
        self.channel.send("reported")
        self.channel.receive()

    def _beat(self, period_s: float) -> None:
        with suppress(OSError):
            while True:
                self.channel.send("alive", progress=self.progress())
                time.sleep(period_s)
        os._exit(1)  # the watchdog has gone, and on a real host no sandbox goes with it


ENVIRONMENT = {"TESTBED_IN_GUEST": "1", "PYTHONMALLOC": "malloc"}
"""Every process of a guest has these. The second keeps Python's objects on the heap too."""


def give_way(policy: int) -> None:
    """Take this scheduling policy, except in a guest, where every thread runs until it waits."""
    if not _is_guest():
        os.sched_setscheduler(0, policy, os.sched_param(0))


def reserve_heap(size_bytes: int) -> None:
    """In a guest, get the heap's next pages now, and in one piece.

    Pages that are faulted in one by one lie scattered. Each is then a mapping of its own on the machine, which
    allows a process 65,530. Importing a CUDA build of torch that way takes more.
    """
    if _is_guest() and size_bytes > 0:
        linux.populate_heap(size_bytes)


@contextmanager
def importing(size_bytes: int) -> Iterator[None]:
    """Reserve this much heap for a large import, and give back what it leaves, which forks would only copy."""
    reserve_heap(size_bytes)
    yield
    if _is_guest():
        linux.trim_heap()


def _is_guest() -> bool:
    return "TESTBED_IN_GUEST" in os.environ
