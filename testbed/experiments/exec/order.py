"""What the caller orders of the sandbox, and what the sandbox reports. Both sides import this."""

import os
from dataclasses import dataclass
from typing import Literal, Self

from testbed.core.record import Record
from testbed.runtime.trial import TrialReport

GRACE_S = 5.0
"""Ranks that were told to end are killed after this long."""

Mode = Literal["command", "shell", "cli"]


@dataclass(frozen=True)
class Caller:
    """Who started `exec`. sudo would change these facts, and the user's programs must not notice it."""

    user: int
    group: int
    groups: list[int]
    umask: int

    @classmethod
    def current(cls) -> Self:
        os.umask(umask := os.umask(0o077))
        return cls(os.geteuid(), os.getegid(), os.getgroups(), umask)


@dataclass(frozen=True, kw_only=True)
class Order:
    """What to run. It is no Record, since arguments and variables need not be valid Unicode."""

    mode: Mode
    environment: dict[str, str]
    variables: dict[str, dict[str, str]]
    """The variables that each rank has beyond `environment`, by host and in the order of the ranks."""
    rail: int
    command: list[str]
    """What every rank runs. A shell and the CLI have none."""
    timeout_s: float | None = None
    window: list[int] | None = None
    """The rows and columns of the user's terminal. None if input comes from elsewhere."""


class Ending(Record):
    """How the ranks ended."""

    codes: list[int]
    """Each rank's exit status, or minus the signal that ended it."""
    stopped: list[int]
    """The ranks that were told to end."""
    cause: Literal["done", "failure", "timeout", "signal"]
    failed_rank: int | None
    run_s: float


class Traffic(Record):
    """What the ports sent while the command ran."""

    peak_bps: dict[str, float]
    """The highest rate of each port."""
    hosts_peak_bps: float
    """The highest rate at which all hosts together sent."""
    windows: list[tuple[float, int]]
    """The length of each of the CPU meter's windows, and the bytes that the hosts sent in it."""


class Report(Record):
    ending: Ending
    traffic: Traffic
    links: TrialReport
