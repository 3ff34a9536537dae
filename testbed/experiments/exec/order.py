"""What the sandbox is asked to run, and what it reports."""

import os
from dataclasses import asdict, dataclass
from typing import Literal, Self

from testbed.backends.emulation.client import network_of
from testbed.backends.sandbox import Sandbox
from testbed.core.record import Record
from testbed.experiments.capturing import limit_bytes
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Scenario
from testbed.topology.packets import largest_packet_bytes

SERVER = "testbed.experiments.exec.serve:main"
"""What carries out an order in the sandbox."""
GRACE_S = 5.0
"""Ranks that were told to end are killed after this long."""
_ASSUMED_ITERATION_S = 1.0

Mode = Literal["command", "shell", "cli"]


@dataclass(frozen=True)
class Caller:
    """What sudo would change, and the user's programs must not notice."""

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
    """No Record, since arguments and variables need not be valid Unicode."""

    mode: Mode
    environment: dict[str, str]
    variables: dict[str, dict[str, str]]
    """What each rank has beyond `environment`, by host and in the order of the ranks."""
    rail: int
    command: list[str] | None = None
    timeout_s: float | None = None
    window: list[int] | None = None
    """The rows and columns of the user's terminal. None if input comes from elsewhere."""

    def send(self, sandbox: Sandbox, scenario: Scenario) -> None:
        sandbox.send(
            "exec",
            order=asdict(self),
            caller=asdict(Caller.current()),
            trial=trial_of(scenario).model_dump(mode="json"),
            **network_of(scenario),
        )


def trial_of(scenario: Scenario) -> Trial:
    """The links' part of a trial. It has no job to replay."""
    return Trial(
        jobs=(),
        queue=scenario.policies[0].queue,
        tcp=scenario.tcp,
        scaling=Scaling(),
        largest_packet_bytes=largest_packet_bytes(scenario.topology, Scaling(), _ASSUMED_ITERATION_S),
        seed=scenario.run.seed,
        stall_s=0,
        capture=scenario.run.capture,
        capture_limit_bytes=limit_bytes() if scenario.run.capture else 0,
    )


class Ending(Record):
    codes: list[int]
    """Of each rank: its exit status, or minus the signal that ended it."""
    stopped: list[int]
    """The ranks that were told to end."""
    cause: Literal["done", "failure", "timeout", "signal"]
    failed_rank: int | None
    run_s: float


class Traffic(Record):
    peak_bps: dict[str, float]
    hosts_peak_bps: float
    """Of all hosts together."""
    windows: list[tuple[float, int]]
    """The length of each of the CPU meter's windows, and the bytes that the hosts sent in it."""


class Report(Record):
    ending: Ending
    traffic: Traffic
    links: TrialReport


def exit_status(code: int) -> int:
    """As a shell gives it."""
    return code if code >= 0 else 128 - code
