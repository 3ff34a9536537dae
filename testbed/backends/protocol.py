"""The rank protocol, which every backend follows.

The members of a trial are its ranks and background flows. Each says "ready" when it has connected, "paused" after
the warm-up, "done" after the timed iterations, and "reported" when its report is written. None goes on until all
have got as far. A `Site` supplies what differs between an emulated network and one real host.
"""

import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from testbed.backends.fork_server import ForkServer
from testbed.backends.member import TRIAL_FILE, Stage, report_file
from testbed.backends.meters import CpuMeter, Ports
from testbed.backends.watchdog import Watchdog
from testbed.runtime.trial import CpuUse, PortReport, Trial


class Site(ABC):
    """The members that one process looks after, and their links."""

    ports: Ports
    scratch: Path | None = None
    """Where the members' shared folder is made, if not in the usual place for temporary files."""

    @abstractmethod
    def spawn(self, members: Watchdog, folder: Path) -> None:
        """Start the members."""

    @abstractmethod
    def check(self, awaited: Stage) -> None:
        """Raise if the links or another site have failed. It is called often, whenever members are awaited."""

    @abstractmethod
    def reached(self, stage: Stage) -> None:
        """This site's members have all got this far. Return when they may go on."""

    @abstractmethod
    def agree_on_start(self, *, timed: bool) -> float:
        """The time of the monotonic clock at which the members begin the warm-up, or the timed iterations."""


class Outcome(NamedTuple):
    """What the members and the ports of one site leave."""

    reports: list[bytes]
    """Each member's, as JSON, in the order in which they were started."""
    ports: dict[str, PortReport]
    cpu: CpuUse
    timed_s: float
    paused_s: float
    origin: float
    """The time of the monotonic clock at which the timelines begin."""


def conduct(trial: Trial, site: Site, fork_server: ForkServer) -> Outcome:
    """Start the site's members, step them through the trial, and end them."""
    with (
        tempfile.TemporaryDirectory(prefix="testbed-", dir=site.scratch) as scratch,
        Watchdog(fork_server, Path(scratch), trial.stall_s, trial.window_s) as members,
    ):

        def wait_for(stage: Stage, sample: Callable[[], None] = lambda: None) -> None:
            for _ in members.until(stage):
                site.check(stage)
                sample()

        def sample() -> None:
            if meter.sample():
                site.ports.sample()

        Path(scratch, TRIAL_FILE).write_text(trial.model_dump_json())
        site.spawn(members, Path(scratch))
        wait_for("ready")
        site.reached("ready")
        members.tell("go", at=(origin := site.agree_on_start(timed=False)))
        wait_for("paused")
        site.reached("paused")

        counted_at, paused_before_s = time.monotonic(), members.paused_s
        site.ports.settle()
        meter = CpuMeter(trial.window_s)
        members.tell("go", at=site.agree_on_start(timed=True))
        wait_for("done", sample)
        cpu, paused_s = meter.finish(), members.paused_s - paused_before_s
        site.reached("done")

        members.tell("report")
        wait_for("reported")
        ports, timed_s = site.ports.reports(), time.monotonic() - counted_at
        site.reached("reported")  # a rank that is ended sooner could fail a peer
        reports = [report_file(Path(scratch), number).read_bytes() for number in range(len(members))]
        return Outcome(reports, ports, cpu, timed_s, paused_s, origin)
