"""A trial is one policy run once, on new ranks, connections and queues: its order, and what it leaves."""

from testbed.queues.tree import Counters, TreeState
from testbed.schedulers.base import Plan
from testbed.spec.base import Record
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Choice, Tcp
from testbed.spec.timeline import Timeline


class Trial(Record):
    plan: Plan
    hosts: tuple[str, ...]
    """Of each rank."""
    queue: Choice
    tcp: Tcp
    scaling: Scaling
    warmup: int
    iterations: int
    seed: int
    stall_s: float
    """The deadline: this much real time without progress on any rank is a hang."""
    rate_bps: float | None = None
    """A real rate for every port, in place of its link's scaled one."""


class RankReport(Record):
    timeline: Timeline
    late_s: dict[int, float]
    updates_checked: int
    wrong_sums: list[str]
    congestion_controls: list[str]
    """Read from its sockets."""
    lane_order: list[int]
    private_bytes: int
    """Beyond its tensors."""


class CpuUse(Record):
    """Of the cores that the emulation may use, while iterations were timed."""

    cores: int
    busy: list[float]
    """The share of time not idle, in each short window."""
    steal: float


class PortReport(Record):
    settled: Counters
    """After the first iteration."""
    final: TreeState
    as_asked: bool
    watcher_failure: str | None


class TrialReport(Record):
    ranks: list[RankReport]
    ports: dict[str, PortReport]
    tcp: dict[str, dict[str, str]]
    cpu: CpuUse
    timed_s: float
    """Real time, from the end of the pause until the last rank was done."""
