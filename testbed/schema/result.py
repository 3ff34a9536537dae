"""Format 1 of result.json. docs/results.md describes it.

Times and bytes are the scenario's own, except in the records of the kernel and the machine, which say so.
A stored result must open in every later release: add only fields with defaults, or add a migration.
"""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from testbed.core.record import Record
from testbed.core.timeline import Front, StepChoice
from testbed.schema.capture import Capture
from testbed.schema.costs import CostCurve, Costs
from testbed.schema.parallel import ParallelSummary
from testbed.schema.queue_tree import TreeState
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Clock, PolicyRole, Scenario
from testbed.schema.topology import WireReport
from testbed.schema.workload import Dtype

FORMAT = 1

Outcome = Literal["supported", "refuted", "nothing-to-gain", "inconclusive"]
AdviceAction = Literal["deploy", "nothing", "undecided", "none"]
Assumption = Literal["clipping", "device-speed", "accumulation", "hosts"]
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
    """The predicted time to exchange all gradients on an otherwise idle network."""
    buckets: str
    parallel: ParallelSummary | None = None
    optimizer_ms: float = Field(default=0.0, exclude_if=lambda ms: not ms)
    passes: int = Field(default=1, exclude_if=lambda passes: passes == 1)
    """The number of micro-batches that are accumulated. `forward_ms` and `backward_ms` are the times of one."""
    dtype: Dtype | None = Field(default=None, exclude_if=lambda dtype: not dtype)
    """The type of the gradients, if one was named."""
    clip: float | None = Field(default=None, exclude_if=lambda norm: not norm)
    """The norm to which the gradients are clipped, if they are."""


class ClosedForms(Record):
    """The iteration times of ideal schedules, with no cost per message."""

    serial_ms: float
    barrier_ms: float
    optimal_ms: float
    """The best time that the scenario's buckets allow."""
    optimal_by_layer_ms: float
    """The best time with a bucket for each layer. No schedule that computes the same update is faster."""


class Interval(Record):
    median: float
    low: float | None
    high: float | None
    over: Literal["repeats", "iterations"]
    """What the 95% interval is taken over. A single repeat has only its iterations."""


class PolicyVerdict(Record):
    outcome: Outcome | None
    """The policy's outcome, or None for a control."""
    model_blind: bool = True
    """False if the policy takes hints. Its outcome then says nothing about the claim."""
    reason: str | None = None
    """Why the outcome is inconclusive."""
    share: float | None = None
    share_low: float | None = None
    share_high: float | None = None
    share_from_serial: float | None = None
    ties_with_rival: bool | None = None
    connections_ms: float | None = None
    """What more connections alone save, if a control has them. `handoff_ms` is then counted from that control."""
    share_beyond_connections: float | None = None
    """The share, if this policy's gain and the rival's are each counted from a barrier with their connections."""
    handoff_ms: float | None = None
    queue_ms: float | None = None
    queue_adds_nothing: bool | None = None
    predicted_share: float | None = None
    predicted_share_25mib: float | None = None


class WhatIf(Record):
    """What a policy would save if one assumption were changed. It is always a prediction."""

    assumption: Assumption
    policy: str
    predicted_saving: float
    """The share of the stock behaviour's iteration time, with the same change, that the policy would save."""
    sentence: str


class Advice(Record):
    """What to deploy. If the action is `none`, the sentence says why, and there are no figures."""

    action: AdviceAction
    sentences: tuple[str, ...]
    policy: str | None = None
    """The policy that the figures are of. It is advised only if the action is `deploy`."""
    policy_ms: float | None = None
    stock: str | None = None
    """The policy that stands for what the job does today."""
    stock_ms: float | None = None
    stock_basis: Literal["predicted", "measured", "scaled"] | None = None
    """A scaled time is that measured for `overlap`, times the predicted ratio of the stock time to it."""
    saving: float | None = None
    """The share of the stock iteration time that the policy saves."""
    saving_low: float | None = None
    saving_high: float | None = None
    threshold: float | None = None
    """The least saving that was taken to be worth a change."""
    what_if: WhatIf | None = None
    """The assumption that matters most."""


class Verdict(Record):
    rival: str | None
    rival_gain: float | None
    """The share of the baseline's iteration time that the rival saves."""
    policies: dict[str, PolicyVerdict]
    sentences: tuple[str, ...]
    advice: Advice | None = None
    """None in a comparison that did not reach its end, and in older results."""
    with_clipping: WhatIf | None = None
    """The best predicted saving with clipping, for a job that does not clip."""
    claim: str | None = None
    """The claim that the policies' outcomes judge, in words, if `sentences` tell any."""


class JobPrediction(Record):
    name: str
    predicted_ms: float
    alone_ms: float | None = None
    """The job's predicted time under `overlap` with no other traffic, or None if the scenario has none anyway."""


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
    """The prediction for each job. The other fields describe the first job."""
    predicted_fairness: float | None = None
    predicted_updates_per_s: float | None = None


class Prediction(Record):
    """What the simulator predicts. Nothing in it was measured."""

    format: Literal[1] = 1
    kind: Literal["predict"] = "predict"
    workload: WorkloadSummary
    closed_forms: ClosedForms
    policies: tuple[PolicyPrediction, ...]
    verdict: Verdict
    scenario: Scenario


class Evidence(Record):
    """What the trust checks saw. Each figure is a share, unless its name says otherwise."""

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


class HostsEvidence(Record):
    """What the trust checks saw on the worst host. A figure that is None was not checked."""

    cpu_busy: float
    cpu_saturated: float
    cpu_steal: float
    timers_late: float
    updates_checked: int
    bytes_low: float | None
    bytes_high: float | None
    unranked: float | None
    drops: int | None
    """The packets dropped in the hosts' own queues. The switches' drops are unknown."""


class CheckResult(Record):
    """What one trust check found in one run."""

    id: str
    title: str
    value: float
    limit: float
    passed: bool
    unit: Literal["share", "s", "count"] = "share"
    at_least: bool = False
    """True if the value must reach the limit, and False if it must not exceed it."""


class JobRun(Record):
    name: str
    iterations_ms: tuple[float, ...]
    updates_per_s: float
    timelines: tuple[str, ...] = ()
    """The path of each rank's timeline, relative to the result's folder."""
    losses: tuple[float | None, ...] = ()
    """In real training, the ranks' mean loss before the first step and after each, or None if not finite."""
    losses_at_s: tuple[float, ...] = ()
    """The time at which each loss was known, since training began."""
    digest: str | None = None
    """The SHA-256 of the trained parameters."""
    accuracies: tuple[tuple[int, float], ...] = ()
    """Pairs of a number of steps and the accuracy after them, if the model can tell its own."""
    plan: dict[str, JsonValue] = Field(default_factory=dict)
    """The summary of the plan that was run, which may have been made from measured costs."""
    began_s: float = 0.0
    """When the timed iterations began, on the clock of the losses and the choices."""
    choices: tuple[StepChoice, ...] = ()
    fronts: tuple[Front, ...] = ()


class FlowRun(Record):
    """What a background flow achieved while the jobs were timed."""

    name: str
    goodput_gbit: float
    round_trip_ms: float | None
    """A ping's median round trip, over time."""
    longest_round_trip_ms: float | None


class PortLoad(Record):
    drops: int
    """The packets dropped, warm-up included."""
    peak_backlog_bytes: int
    """The largest of samples taken ten times a second, or on the virtual clock at least ten an iteration."""
    mean_backlog_bytes: int
    ecn_marks: int = Field(default=0, exclude_if=lambda marks: not marks)
    """The packets that got ECN's mark, warm-up included."""


class Run(Record):
    """One repeat of one policy."""

    policy: str
    repeat: int
    position: int
    """The run's place in the order in which all runs were made."""
    scaling: Scaling
    jobs: tuple[JobRun, ...]
    doubts: tuple[str, ...]
    evidence: Evidence | HostsEvidence
    lane_order: tuple[int, ...]
    """The order in which the lanes were connected."""
    queues: dict[str, TreeState]
    """Each port's queue as it was read back from the kernel, and so scaled."""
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
    """The job's measured time over `alone_ms`."""


class Numerics(Record):
    """What real training computed. The losses and steps are the first repeat's, and the comparisons cover all."""

    first_loss: float | None
    last_loss: float | None
    steps: int
    reference: str
    """The policy that this one is compared with."""
    loss_difference: float | None
    """The largest difference from the reference's loss at any step, as a share of the loss."""
    same_parameters: bool | None
    """Whether the parameters equal the reference's bit for bit, after the last step."""


class Convergence(Record):
    """How soon real training reached its targets. Each list has a value for each repeat, or None for never."""

    target_loss: float | None
    loss_reached_s: tuple[float | None, ...]
    target_accuracy: float | None = None
    accuracy_reached_s: tuple[float | None, ...] = ()
    last_accuracies: tuple[float, ...] = ()
    steps: tuple[int, ...] = ()
    """The steps that were not undone. A schedule, or a plan's period, gives some policies more than others."""
    common_steps: int = 0
    """The fewest steps of any run of any policy."""
    common_accuracies: tuple[float, ...] = ()
    """The last accuracies that were judged within `common_steps`."""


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
    """The load on each port, over all of the policy's repeats."""
    numerics: Numerics | None = None
    convergence: Convergence | None = None
    runs: tuple[Run, ...]


class Calibration(Record):
    """This machine's own speed with the scenario's number of ranks, unscaled and on the clock that ran."""

    collective_s: float
    capacity_bytes_per_s: float
    round_trip_s: float = 0.0
    """The time of one step of that collective, which is more than the machine adds to a ping."""


class Machine(Record):
    """The machine that a figure was measured on."""

    kernel: str
    processor: str
    cores: int
    memory_bytes: int
    versions: dict[str, str]

    def is_like(self, other: Self) -> bool:
        """Compare two machines, allowing for memory that differs a little from boot to boot."""
        same_memory = abs(self.memory_bytes - other.memory_bytes) <= 0.02 * self.memory_bytes
        return same_memory and self.model_copy(update={"memory_bytes": other.memory_bytes}) == other


class Host(Record):
    name: str
    interface: str
    address: str
    qdiscs: tuple[str, ...]
    """The kinds of qdisc that the interface had before the run, and without shaping also during it."""
    machine: Machine


class RealHosts(Record):
    """What a measurement on real hosts stores about them."""

    shaped: bool
    """Whether each policy's queue was put on the hosts' interfaces. No switch ever has it."""
    ranks: tuple[Host, ...]
    carried_bps: float
    """The rate that each host's link carried during one large all-reduce, with no shaping of the testbed's."""
    limits: tuple[str, ...]
    """What was not shaped or not checked, in words."""
    LEADING: ClassVar[int] = 2
    """The first this many limits say where it ran and what was shaped, and stand before any answer."""


class Measurement(Record):
    format: Literal[1] = 1
    status: Status
    error: str | None = None
    started: str
    command: tuple[str, ...] = ()
    """The arguments of the `testbed` command, if that made the result."""
    folder: str = Field(default="", exclude=True)
    """The folder that holds the result. It is not part of the file, which may be moved."""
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
    """Each host's TCP settings as they were read back from the kernel, and so scaled."""
    probed: dict[str, tuple[CostCurve, ...]] = Field(default_factory=dict)
    """For each job, the measured costs that some schedulers planned from."""
    scenario: Scenario
    hosts: RealHosts | None = None
    """The real hosts, if it ran on such with nothing emulated. `machine` is then the first of them."""


class BenchRow(Record):
    bytes: int
    ms: float
    interval_ms: Interval
    predicted_ms: float
    """The predicted time. Without delay, this is the time on the wire."""
    algbw_gbit: float
    busbw_gbit: float
    trusted: bool
    doubts: tuple[str, ...]
    scaling: Scaling
    tcp: dict[str, dict[str, str]]
    runs: tuple[Run, ...]
    discarded: tuple[Run, ...]
    traffic: str | None = None
    """The kind of a split model's traffic that was timed, with all of its groups sending at once."""


class BenchResult(Measurement):
    """One collective, measured at several sizes."""

    kind: Literal["bench"] = "bench"
    collective: str
    workers: int
    rows: tuple[BenchRow, ...]
    fit: Costs | None
    """The line through the trusted rows, if they have two sizes."""
    scenario: Scenario
    """The scenario of the first size."""
    hosts: RealHosts | None = None
    """The real hosts, if it ran on such with nothing emulated. `machine` is then the first of them."""
