"""Format 1 of result.json. docs/results.md describes it.

Times and bytes are the scenario's own, except in the records of the kernel and the machine, which say so.
A stored result must open in every later release: add only fields with defaults, or add a migration.
"""

from typing import Any, Literal

from pydantic import Field, JsonValue, model_validator

from testbed.analysis.split import ParallelSummary
from testbed.core.record import Record
from testbed.core.timeline import Front, StepChoice
from testbed.schema.capture import Capture
from testbed.schema.costs import Collective, CostCurve, Costs
from testbed.schema.machine import HostsEvidence, RealHosts
from testbed.schema.machine import Machine as Machine
from testbed.schema.queue_tree import TreeState
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Clock, PolicyRole, Scenario
from testbed.schema.topology import WireReport

FORMAT = 1

Outcome = Literal["supported", "refuted", "nothing-to-gain", "inconclusive"]
Status = Literal["complete", "unfinished", "interrupted", "failed"]


class WorkloadSummary(Record):
    name: str
    source: str
    estimated: bool
    layers: int
    bytes: int
    forward_ms: float
    backward_ms: float
    transfer_ms: float
    """Predicted for all gradients on an otherwise idle network."""
    buckets: str
    parallel: ParallelSummary | None = None


class ClosedForms(Record):
    """Ideal schedules, with no cost per message."""

    serial_ms: float
    barrier_ms: float
    optimal_ms: float
    """With the scenario's buckets."""
    optimal_by_layer_ms: float
    """No schedule that computes the same update is faster."""


class Interval(Record):
    median: float
    low: float | None
    high: float | None
    over: Literal["repeats", "iterations"]
    """What the 95% interval is taken over. A single repeat has only its iterations."""


class PolicyVerdict(Record):
    outcome: Outcome | None
    """None for a control."""
    model_blind: bool = True
    """False if it takes hints. Its outcome then says nothing about the claim."""
    reason: str | None = None
    """Why it is inconclusive."""
    share: float | None = None
    share_low: float | None = None
    share_high: float | None = None
    share_from_serial: float | None = None
    ties_with_rival: bool | None = None
    handoff_ms: float | None = None
    queue_ms: float | None = None
    queue_adds_nothing: bool | None = None
    predicted_share: float | None = None
    predicted_share_25mib: float | None = None


class Verdict(Record):
    rival: str | None
    rival_gain: float | None
    """The share of the baseline's iteration time that the rival saves."""
    policies: dict[str, PolicyVerdict]
    sentences: tuple[str, ...]


class JobPrediction(Record):
    name: str
    predicted_ms: float
    alone_ms: float | None = None
    """Predicted under `overlap`, with no other job or traffic. None if there is none anyway."""


class PolicyPrediction(Record):
    name: str
    role: PolicyRole
    knows: tuple[str, ...]
    lossless: bool
    predicted_ms: float
    predicted_25mib_ms: float
    idealised: tuple[str, ...]
    """What the prediction assumes."""
    plan: dict[str, JsonValue]
    jobs: tuple[JobPrediction, ...] = ()
    """The other fields describe the first."""
    predicted_fairness: float | None = None
    predicted_updates_per_s: float | None = None


class Prediction(Record):
    """What the model says. Nothing in it was measured."""

    format: Literal[1] = 1
    kind: Literal["predict"] = "predict"
    workload: WorkloadSummary
    closed_forms: ClosedForms
    policies: tuple[PolicyPrediction, ...]
    verdict: Verdict
    scenario: Scenario


class Evidence(Record):
    """What the trust checks saw. Each is a share, unless its name says otherwise."""

    cpu_busy: float
    cpu_saturated: float
    cpu_steal: float
    capacity_used: float
    timers_late: float
    collective_cost: float
    packet_grain: float
    headers: float
    real_iteration_s: float
    collectives_busy: float = 0.0
    ping_cost: float = 0.0
    compute_drift: float = 0.0
    bytes_low: float
    bytes_high: float
    unranked: float
    drops: int
    updates_checked: int
    rank_private_bytes: int


class CheckResult(Record):
    """What one trust check found in one run."""

    id: str
    title: str
    value: float | None
    limit: float | None
    passed: bool


class JobRun(Record):
    name: str
    iterations_ms: tuple[float, ...]
    updates_per_s: float
    timelines: tuple[str, ...] = ()
    """One for each rank, relative to the result's folder."""
    losses: tuple[float | None, ...] = ()
    """In real training, the mean over the ranks before the first step and after each. None is not finite."""
    losses_at_s: tuple[float, ...] = ()
    """When each was known, since training began."""
    digest: str | None = None
    """SHA-256 of the trained parameters."""
    accuracies: tuple[tuple[int, float], ...] = ()
    """After these numbers of steps, if the model can tell its own."""
    plan: dict[str, JsonValue] = Field(default_factory=dict)
    """As it was run, which may be from measured costs."""
    began_s: float = 0.0
    """When the timed iterations began, on the clock of the losses and the choices."""
    choices: tuple[StepChoice, ...] = ()
    fronts: tuple[Front, ...] = ()


class FlowRun(Record):
    """A background flow, while the jobs were timed."""

    name: str
    goodput_gbit: float
    round_trip_ms: float | None
    """For a ping: the median over time."""
    longest_round_trip_ms: float | None


class PortLoad(Record):
    drops: int
    """Packets, warm-up included."""
    peak_backlog_bytes: int
    """Of samples taken ten times a second, or on the virtual clock at least ten times an iteration."""
    mean_backlog_bytes: int


class Run(Record):
    """One repeat of one policy."""

    policy: str
    repeat: int
    position: int
    """In the order in which all runs were made."""
    scaling: Scaling
    jobs: tuple[JobRun, ...]
    doubts: tuple[str, ...]
    evidence: Evidence | HostsEvidence
    lane_order: tuple[int, ...]
    """In which the lanes were connected."""
    queues: dict[str, TreeState]
    """By port, as read back from the kernel, and so scaled."""
    background: tuple[FlowRun, ...] = ()
    ports: dict[str, PortLoad] = Field(default_factory=dict)
    wire: WireReport | None = None
    """How delay, jitter and loss were made, in real time."""
    capture: Capture | None = None
    checks: tuple[CheckResult, ...] = ()
    """Every check that applied to this run. Older results have only `doubts` and `evidence`."""


class JobResult(JobPrediction):
    iteration_ms: Interval | None
    updates_per_s: float | None
    slowdown: float | None = None
    """Its measured time over `alone_ms`."""


class Numerics(Record):
    """What real training computed. The first three are of the first repeat, and the last two of all."""

    first_loss: float | None
    last_loss: float | None
    steps: int
    reference: str
    """The policy that it is compared with."""
    loss_difference: float | None
    """The largest at any step, as a share of the loss."""
    same_parameters: bool | None
    """Bit for bit, after the last step."""


class Convergence(Record):
    """How soon real training got there. Each list has a value for each repeat, and None if it never did."""

    target_loss: float | None
    loss_reached_s: tuple[float | None, ...]
    target_accuracy: float | None = None
    accuracy_reached_s: tuple[float | None, ...] = ()
    last_accuracies: tuple[float, ...] = ()
    steps: tuple[int, ...] = ()
    """Without those that were undone. A schedule, or a plan's period, gives some policies more than others."""
    common_steps: int = 0
    """The fewest of any run of any policy."""
    common_accuracies: tuple[float, ...] = ()
    """The last that were judged within so many steps."""


class PolicyResult(PolicyPrediction):
    iteration_ms: Interval | None
    updates_per_s: float | None
    speedup: float | None
    trusted: bool
    doubts: tuple[str, ...]
    jobs: tuple[JobResult, ...]
    fairness: float | None = None
    background: tuple[FlowRun, ...] = ()
    ports: dict[str, PortLoad] = Field(default_factory=dict)
    """Over all its repeats."""
    numerics: Numerics | None = None
    convergence: Convergence | None = None
    runs: tuple[Run, ...]


class Calibration(Record):
    """This machine's own speed with the scenario's number of ranks, unscaled and on the clock that ran."""

    collective_s: float
    capacity_bytes_per_s: float
    round_trip_s: float = 0.0
    """One step of that collective, which is more than the machine adds to a ping."""


class Measurement(Record):
    format: Literal[1] = 1
    status: Status
    error: str | None = None
    started: str
    command: tuple[str, ...] = ()
    """The arguments of `testbed`, if that made it."""
    folder: str = Field(default="", exclude=True)
    """Where it is stored. It is not part of the file, which may be moved."""
    setup_s: float
    wall_s: float
    calibration: Calibration
    machine: Machine
    clock: Clock = "real"
    kernel: str = ""
    """The release of the Linux that carried the packets. On the real clock, that is the machine's own."""

    @model_validator(mode="before")
    @classmethod
    def _own_kernel_unless_named(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "machine" in fields and "kernel" not in fields:
            return {**fields, "kernel": Machine.model_validate(fields["machine"]).kernel}
        return fields


class Result(Measurement):
    """A measured comparison."""

    kind: Literal["compare"] = "compare"
    workload: WorkloadSummary
    closed_forms: ClosedForms
    speedup_over: str
    policies: tuple[PolicyResult, ...]
    verdict: Verdict
    scaling: Scaling
    discarded: tuple[Run, ...]
    """Runs that were replaced by a retry. No figure rests on them."""
    tcp: dict[str, dict[str, str]]
    """By host, as read back from the kernel, and so scaled."""
    probed: dict[str, tuple[CostCurve, ...]] = Field(default_factory=dict)
    """By job, the costs that some schedulers planned from."""
    scenario: Scenario
    hosts: RealHosts | None = None
    """Set if it ran on real hosts, with nothing emulated. `machine` is then the first of them."""


class BenchRow(Record):
    bytes: int
    ms: float
    interval_ms: Interval
    predicted_ms: float
    """Without delay, this is the time on the wire."""
    algbw_gbit: float
    busbw_gbit: float
    trusted: bool
    doubts: tuple[str, ...]
    scaling: Scaling
    tcp: dict[str, dict[str, str]]
    runs: tuple[Run, ...]
    discarded: tuple[Run, ...]
    traffic: str | None = None
    """Of a parallel job, all of whose groups sent it at once."""


class BenchResult(Measurement):
    """One collective, measured at several sizes."""

    kind: Literal["bench"] = "bench"
    collective: Collective
    workers: int
    rows: tuple[BenchRow, ...]
    fit: Costs | None
    """Of the trusted rows, if they have two sizes."""
    scenario: Scenario
    """That of the first size."""
