"""A trial is one policy run once, on new ranks, connections and queues.

A backend is sent a `Trial`, and answers with a `TrialReport`, from which the checks and the result are made.
"""

import os
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from testbed.core.program import EVEN, Pace
from testbed.core.record import Record
from testbed.core.timeline import Timeline, trim_marks
from testbed.schedulers.base import Plan
from testbed.schema.capture import Capture
from testbed.schema.queue_tree import BURST_S, Counters, TreeState
from testbed.schema.scaling import MAX_PACKET_BYTES, Scaling
from testbed.schema.scenario import Background, Choice, Tcp
from testbed.schema.topology import WireReport
from testbed.schema.workload import Training

CAPTURE_LIMIT_BYTES = 128_000_000
PING_GAP_S = 0.005
"""The time from a ping's answer to the next ping."""
WINDOW_S = 0.1
SATURATED = 0.9
"""A window in which the cores were busier than this counts as saturated."""


class TrialJob(Record):
    """What the ranks of one job are to do."""

    plan: Plan
    hosts: tuple[str, ...]
    """The host of each rank."""
    rail: int = 0
    marks: tuple[int, ...] = ()
    """The level that each lane's packets are marked with, if the queue takes hints."""
    pace: Pace = EVEN
    late_s: float = 0.0
    """How long after the earliest job it resumes from the pause, in scenario time."""

    main: ClassVar[Literal["rank", "trainer"]] = "rank"
    """The program that the fork server starts for each rank."""
    users_code_s: ClassVar[Mapping[str, float]] = {}
    """The time allowed before each stage for the user's code that a profile leaves out."""

    @property
    def step_s(self) -> float:
        """How long a rank really computes in one iteration. In replay it only sleeps."""
        return 0.0


class TrainingJob(TrialJob):
    """A job whose ranks really train a model."""

    training: Training
    seed: int
    """The seed of the model and its batches, which is the same for all policies of one repeat."""
    passes: int = 1
    """The number of micro-batches whose gradients add up in each step."""

    main = "trainer"
    users_code_s: ClassVar[Mapping[str, float]] = {"ready": 120.0, "paused": 30.0, "reported": 120.0}
    """These are for loading the model, its first step, and judging its accuracy."""

    @property
    def step_s(self) -> float:
        return sum(bucket.forward_s + bucket.backward_s for bucket in self.plan.buckets)


class Owner(Record):
    """Whose code the trainers run. A sandbox that was started through sudo would run it as root."""

    user: int
    group: int
    groups: tuple[int, ...]
    environment: dict[str, str]

    @classmethod
    def current(cls) -> Self:
        plain = {name: value for name, value in os.environ.items() if (name + value).isprintable()}
        return cls(user=os.geteuid(), group=os.getegid(), groups=tuple(os.getgroups()), environment=plain)


class Trial(Record):
    jobs: tuple[Annotated[TrialJob | TrainingJob, Field(union_mode="left_to_right")], ...]
    background: tuple[Background, ...] = ()
    queue: Choice
    tcp: Tcp
    scaling: Scaling
    largest_packet_bytes: int = MAX_PACKET_BYTES
    burst_s: float = BURST_S
    warmup: int = 1
    iterations: int = 1
    span_s: float = 0.0
    """Jobs run more iterations until they have been timed for this long, in scenario time."""
    seed: int = 0
    owner: Owner | None = None
    stall_s: float
    """The deadline: this much real time without progress on any rank is a hang."""
    window_s: float = WINDOW_S
    """How often the CPU and the queues are sampled. Heartbeats follow it. In a guest, each costs time."""
    work_s: float = 60.0
    """Roughly how long the machine will take over it."""
    memory_bytes: float = 0.0
    """Roughly how much memory its processes need together."""
    capture: bool = False
    capture_limit_bytes: int = CAPTURE_LIMIT_BYTES
    unshaped: bool = False
    """Links keep their hops, but have no limit, delay or loss."""


class TrainingReport(Record):
    losses: list[float | None]
    """The loss of each step, or None where it was not finite."""
    losses_at_s: list[float]
    digest: str
    """A hash of the final parameters, by which replicas are compared."""
    device: str
    yielded: bool
    """Whether its compute gave way to gloo."""
    broadcasts: tuple[int, int]
    """The number of broadcasts of its model and its buffers, outside the plan, and their bytes in all."""
    accuracies: list[tuple[int, float]]
    """Pairs of a number of steps and the accuracy after those. Only the first rank has any."""


class RankReport(Record):
    timeline: Timeline
    late_s: dict[int, float]
    updates_checked: int
    wrong_sums: tuple[str, ...] = ()
    congestion_controls: list[str]
    """The congestion controls that its sockets really use."""
    lane_order: list[int]
    private_bytes: int
    """The memory that the rank shares with no other process, apart from replay's tensors."""
    training: TrainingReport | None = None


class FlowReport(Record):
    """What one background flow achieved, in real time and bytes."""

    total_bytes: int
    timed_bytes_per_s: float
    round_trips_s: list[float]


class CpuUse(Record):
    """The load on the cores that the emulation may use, while iterations were timed."""

    cores: int
    busy: list[float]
    """The share of time not idle, in each short window."""
    steal: float


class PortReport(Record):
    settled: Counters
    """The port's counters after the first iteration."""
    final: TreeState
    as_asked: bool
    """Whether the kernel's tree of queues was the one that was asked for."""
    watcher_failure: str | None
    peak_backlog_bytes: int
    mean_backlog_bytes: float
    tracker_late: float = 0.0
    """The share of its busy time in which a queue that remembers was late to look at its flows."""


class TrialReport(Record):
    jobs: list[list[RankReport]]
    flows: list[FlowReport]
    ports: dict[str, PortReport]
    wire: WireReport | None
    tcp: dict[str, dict[str, str]]
    cpu: CpuUse
    timed_s: float
    """The real time from the moment that `settled` was counted until `final` was."""
    paused_s: float = 0.0
    """How long the whole run stood still while iterations were timed, as on a machine that was suspended."""
    changes_late_s: float
    """The latest, in real time, that a change of the links was complete."""
    capture: Capture | None = None
    on_real_hosts: bool = False
    """On real hosts, `ports` holds only the hosts' own, and those only if they were shaped."""


def trim(trial: Trial, report: TrialReport) -> list[list[Timeline]]:
    """Cut the timelines of each job's workers to the timed iterations, and return them. It may be done twice."""
    jobs = zip(trial.jobs, report.jobs, strict=True)
    workers = [[ranks[rank].timeline for rank in job.plan.workers] for job, ranks in jobs]
    trim_marks(workers, trial.iterations, trial.span_s)
    return workers
