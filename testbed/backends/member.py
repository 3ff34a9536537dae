"""What ranks and background flows share: the trial, a heartbeat, and a place for their report."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from testbed.backends.channel import Channel
from testbed.backends.trial import Trial
from testbed.spec.base import Record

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
