"""A resolved scenario: everything that a run needs, with no reference left to a file or a preset."""

from typing import Literal

from pydantic import Field, JsonValue

from testbed.core.pace import Pace
from testbed.core.record import Record
from testbed.schema.costs import Costs
from testbed.schema.parallel import Parallel
from testbed.schema.topology import Topology
from testbed.schema.workload import Training, Workload
from testbed.topology.packets import may_drop

PolicyRole = Literal["baseline", "control", "network", "application"]
Clock = Literal["virtual", "real"]
ClockChoice = Literal["auto", "virtual", "real"]


class Choice(Record):
    """A scheduler or a queue, by its registered name."""

    name: str
    settings: dict[str, JsonValue] = Field(default_factory=dict)


class Policy(Record):
    name: str
    description: str = ""
    role: PolicyRole
    scheduler: Choice
    queue: Choice
    knows: tuple[str, ...] = ()
    """What the scheduler and the queue know of the model. Empty means model-blind."""
    lossless: bool = True
    """True if it computes the same update as plain synchronous training."""


class Rank(Record):
    host: str
    role: str = "worker"


class Job(Record):
    name: str
    workload: Workload
    ranks: tuple[Rank, ...]
    buckets: str = "default"
    rail: int = 0
    """Which of its hosts' links it uses."""
    training: Training | None = None
    """If its model is really trained. The workload is then that model's profile."""
    compute_jitter: float = 0.0
    straggler: float = 1.0
    parallel: Parallel | None = None
    """If its model is split over its ranks. The workload's times are then one rank's share of an iteration."""

    @property
    def rank_bytes(self) -> float:
        """The gradients and the messages that one rank holds."""
        if not self.parallel:
            return self.workload.bytes
        model, sharing = self.parallel.transformer, self.parallel.size("tp") * self.parallel.size("pp")
        messages = 3 + 2 * self.parallel.size("ep")
        copies = 3 if self.parallel.size("fsdp") > 1 else 1
        return copies * self.workload.bytes / sharing + (messages * model.activation_bytes if model else 0)

    @property
    def servers(self) -> int:
        return sum(rank.role == "server" for rank in self.ranks)

    @property
    def workers(self) -> int:
        return len(self.ranks) - self.servers

    @property
    def cast(self) -> str:
        """Its ranks, in words."""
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
    """The most payload that a bulk flow sends. None is all that it gets."""
    segment_bytes: int | None = None


class Tcp(Record):
    congestion_control: str
    backlog_bytes: int
    """The most that one connection may hold in its own host's queue."""


class RunSettings(Record):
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
    """As it was asked for. The result says which clock ran."""
    exact_repeats: bool = True
    """False if nobody asked for `repeats`. The virtual clock then stops early for a policy whose runs agree."""


class Scenario(Record):
    name: str
    description: str = ""
    jobs: tuple[Job, ...] = Field(min_length=1)
    topology: Topology
    tcp: Tcp
    policies: tuple[Policy, ...] = Field(min_length=1)
    run: RunSettings
    background: tuple[Background, ...] = ()
    costs: Costs | None = None
    """Measured elsewhere, to plan and predict from in place of the topology's own."""

    @property
    def steady(self) -> bool:
        """True if all iterations are alike but for noise, so that their median stands for them."""
        alone = len(self.jobs) == 1 and not self.background
        parallel = self.jobs[0].parallel
        even = not self.jobs[0].compute_jitter and not (parallel and parallel.size("ep") > 1 and parallel.skew)
        return alone and even and not self.topology.schedule and not may_drop(self.topology)

    @property
    def cannot_be_slowed(self) -> bool:
        """CUBIC and BBR recover from drops by clocks of their own, which `slow` does not stretch."""
        return self.tcp.congestion_control != "reno" and may_drop(self.topology)

    def steady_under(self, policy: str) -> bool:
        """A lossy policy's iterations differ by design."""
        return self.steady and all(each.lossless for each in self.policies if each.name == policy)

    def pace(self, job: int, repeat: int) -> Pace:
        """Every policy meets the same draws in one repeat."""
        own = self.jobs[job]
        return Pace(jitter=own.compute_jitter, straggler=own.straggler, seed=f"{self.run.seed}/{job}/{repeat}")
