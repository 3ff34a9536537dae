"""A resolved scenario: everything that a run needs, with no reference left to a file or a preset."""

import math
from typing import Literal

from pydantic import Field, JsonValue

from testbed.core.program import Pace
from testbed.core.record import Record
from testbed.schema.costs import Costs
from testbed.schema.parallel import Parallel
from testbed.schema.plugin import Plugin
from testbed.schema.topology import Topology
from testbed.schema.workload import Training, Workload

PolicyRole = Literal["baseline", "control", "network", "application"]
Clock = Literal["virtual", "real"]
ClockChoice = Literal["auto", "virtual", "real"]


class _KeepsOptions(Record):
    options: dict[str, JsonValue] = Field(default_factory=dict, exclude_if=lambda options: not options)
    """The stored options for which this record has no field. While there are none, the key is not written."""

    def __hash__(self) -> int:
        return hash(tuple(value for key, value in self if key != "options"))


class Choice(Record):
    """A scheduler, a queue or an algorithm, by its name."""

    name: str
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    plugin: Plugin | None = Field(default=None, exclude_if=lambda plugin: plugin is None)
    """Where its class is, if that is a user's own."""


class Policy(Record):
    """A scheduler in the application together with a queue in the network."""

    name: str
    description: str = ""
    role: PolicyRole
    scheduler: Choice
    queue: Choice
    algorithm: Choice | None = Field(default=None, exclude_if=lambda algorithm: algorithm is None)
    """The all-reduce that carries its gradients, if that is not the job's own."""
    knows: tuple[str, ...] = ()
    """The facts about the model that the scheduler and the queue use. A model-blind policy has none."""
    lossless: bool = True
    """Whether the policy computes the same update as plain synchronous training."""

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        return tuple(each.plugin for each in (self.scheduler, self.queue, self.algorithm) if each and each.plugin)


class Rank(Record):
    """One process of a job: a worker, or a parameter server."""

    host: str
    role: str = "worker"


class Job(_KeepsOptions):
    """One training job as it is stored. `workloads.workload_of` gives its behaviour."""

    name: str
    workload: Workload
    ranks: tuple[Rank, ...]
    buckets: str = "default"
    """The rule by which its layers are cut into buckets."""
    rail: int = 0
    """The index of the link that the job uses on each of its hosts."""
    training: Training | None = None
    """The model that is really trained, if one is. The workload is then that model's profile."""
    compute_jitter: float = 0.0
    straggler: float = 1.0
    parallel: Parallel | None = None
    """How the model is split, if it is. The workload's times are then one rank's share of an iteration."""
    algorithm: str = Field(default="ring", exclude_if=lambda name: name == "ring")
    """The all-reduce that carries its dense gradients."""
    clip: float | None = Field(default=None, gt=0, exclude_if=lambda norm: not norm)
    """The norm to which all gradients together are clipped, if they are. Only real training uses its size."""
    start_s: float = Field(default=0.0, ge=0, exclude_if=lambda seconds: not seconds)
    """When it starts after the warm-up. Only the differences between jobs matter."""
    scheduler: Choice | None = Field(default=None, exclude_if=lambda choice: choice is None)
    """The scheduler that it runs under every policy, if it has one of its own."""

    def scheduler_under(self, policy: Policy) -> Choice:
        return self.scheduler or policy.scheduler

    @property
    def rank_bytes(self) -> float:
        """The size of the gradients and the messages that one rank holds."""
        return self.parallel.rank_bytes(self.workload.bytes) if self.parallel else self.workload.bytes

    @property
    def servers(self) -> int:
        return sum(rank.role == "server" for rank in self.ranks)

    @property
    def workers(self) -> int:
        return len(self.ranks) - self.servers

    @property
    def cast(self) -> str:
        """The job's ranks in words, such as "4 workers and 2 servers"."""
        text = f"{self.workers} workers" + (f" as {self.parallel.text}" if self.parallel else "")
        text += f" and {self.servers} server{'s' * (self.servers > 1)}" if self.servers else ""
        text += f", one {self.straggler:g} times as slow" if self.straggler != 1 else ""
        return text + (f", with {100 * self.compute_jitter:g}% compute jitter" if self.compute_jitter else "")

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(rank.role for rank in self.ranks)

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(rank.host for rank in self.ranks)


class Background(Record):
    """One TCP connection of other traffic, for as long as the jobs run."""

    name: str
    kind: Literal["bulk", "ping"] = "bulk"
    source: str
    target: str
    rail: int = 0
    rate_bps: float | None = None
    """The most payload that a bulk flow sends. With None, it sends as fast as it can."""
    segment_bytes: int | None = None

    def limit_bps(self, topology: Topology) -> float | None:
        """The lower of its own rate and its hosts' limit on a connection."""
        limits_bps = self.rate_bps, topology.flow_limit_bps(self.source, self.target, self.rail)
        return min(filter(None, limits_bps), default=None)


class Tcp(_KeepsOptions):
    congestion_control: str
    backlog_bytes: int
    """The most that one connection may hold in its own host's queue."""
    stock: bool = Field(default=False, exclude_if=lambda stock: not stock)
    """Whether the initial window, pacing, slow start and socket buffers are Linux's own."""


class RunSettings(_KeepsOptions):
    """How long, how often and at what scale the policies run. A `slow` or `thin` of None is chosen for them."""

    iterations: int
    warmup: int
    repeats: int
    seed: int
    slow: float | None = None
    thin: float | None = None
    capture: bool = False
    target_loss: float | None = None
    target_accuracy: float | None = None
    clock: ClockChoice = "auto"
    """The clock that was asked for. The result says which clock ran."""
    exact_repeats: bool = True
    """Whether the user asked for `repeats`. If not, the virtual clock stops early for a policy whose runs agree."""
    exact_iterations: bool = Field(default=True, exclude_if=lambda exact: exact)
    """Whether the user asked for `iterations`. If not, the virtual clock shortens a long comparison."""


class Scenario(Record):
    """Jobs on a network, and the policies to compare on them."""

    name: str
    description: str = ""
    jobs: tuple[Job, ...] = Field(min_length=1)
    topology: Topology
    tcp: Tcp
    policies: tuple[Policy, ...] = Field(min_length=1)
    run: RunSettings
    background: tuple[Background, ...] = ()
    costs: Costs | None = None
    """The costs of all-reduces as measured elsewhere, to plan and predict from in place of the topology's own."""

    @property
    def steady(self) -> bool:
        """Whether all iterations are alike but for noise, so that their median stands for them."""
        alone = len(self.jobs) == 1 and not self.background
        job = self.jobs[0]
        even = not job.compute_jitter and (job.parallel is None or job.parallel.steady)
        return alone and even and not self.topology.schedule and not self.topology.signals_congestion

    @property
    def cannot_be_slowed(self) -> bool:
        """Whether `slow` would change the result: CUBIC and BBR open their windows by clocks of their own."""
        has_clock = self.tcp.congestion_control not in ("reno", "dctcp")
        return has_clock and (self.topology.signals_congestion or self.tcp.stock)

    def steady_under(self, policy: str) -> bool:
        """Whether the iterations are steady under this policy. Those of a lossy one differ by design."""
        return self.steady and all(each.lossless for each in self.policies if each.name == policy)

    def late_s(self, job: int) -> float:
        """How long after the earliest job this one starts."""
        return self.jobs[job].start_s - min(each.start_s for each in self.jobs)

    def head_start(self, job: int) -> int:
        """The most iterations that a job can begin before the last job starts. Those are not timed."""
        ahead_s = max(each.start_s for each in self.jobs) - self.jobs[job].start_s
        return math.ceil(1000 * ahead_s / max(self.jobs[job].workload.compute_ms, 1e-3))

    def pace(self, job: int, repeat: int) -> Pace:
        """How fast a job's workers compute in one repeat. Every policy meets the same draws."""
        own = self.jobs[job]
        return Pace(jitter=own.compute_jitter, straggler=own.straggler, seed=f"{self.run.seed}/{job}/{repeat}")
