"""What users may write in scenario, topology and policy files, and as flags."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from testbed.core import limits
from testbed.core.fields import Delay, Flops, FromText, Rate, Ratio, Size, Spread
from testbed.core.record import Record
from testbed.schedulers.buckets import check_rule
from testbed.schema.costs import Collective
from testbed.schema.scenario import ClockChoice, PolicyRole
from testbed.schema.workload import Device
from testbed.topology.file import TopologyTable
from testbed.workloads.split.strategy import Strategy, parse_strategy

DEFAULT_POLICIES = ("serial", "overlap", "overlap-fair", "lanes", "net-fair", "net-newest", "app-priority")

Workers = Annotated[int, Field(ge=2, le=limits.MAX_WORKERS, strict=True)]
Servers = Annotated[int, Field(ge=0, le=limits.MAX_SERVERS, strict=True)]
Straggler = Annotated[float, Field(ge=1, le=100, strict=True)]
Batch = Annotated[int, Field(ge=1, le=limits.MAX_BATCH, strict=True)]
Iterations = Annotated[int, Field(ge=1, le=limits.MAX_ITERATIONS, strict=True)]
Repeats = Annotated[int, Field(ge=1, le=limits.MAX_REPEATS, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**53, strict=True)]
Slow = Annotated[float, Field(ge=limits.MIN_SLOW, le=limits.MAX_SCALE, strict=True)]
Thin = Annotated[float, Field(ge=1, le=limits.MAX_SCALE, strict=True)]
Rail = Annotated[int, Field(ge=0, strict=True)]
TargetLoss = Annotated[float, Field(strict=True)]
TargetAccuracy = Annotated[float, Field(gt=0, le=1, strict=True)]
Blocks = Annotated[int, Field(ge=1, le=1000, strict=True)]
Width = Annotated[int, Field(ge=1, le=2**20, strict=True)]
MicroBatches = Annotated[int, Field(ge=1, le=1000, strict=True)]
Prefetch = Annotated[int, Field(ge=0, le=1000, strict=True)]
Skew = Annotated[float, Field(ge=0, le=10, strict=True)]
Split = Annotated[Strategy, FromText(parse_strategy)]
BucketRule = Annotated[str, FromText(check_rule)]
CongestionControl = Literal["reno", "cubic", "bbr"]


def _placement(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return tuple(host.strip() for host in value.split(",")) if "," in value else value
    if isinstance(value, list) and all(isinstance(host, str) for host in value):
        return tuple(value)
    raise ValueError("should be 'packed', 'spread' or a list of hosts")


Placement = Annotated[str | tuple[str, ...], BeforeValidator(_placement)]


def _short_for(key: str) -> BeforeValidator:
    """Let a bare name stand for a table with only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class ChoiceTable(Record):
    """The keys beside `name` are settings, which the scheduler or the queue checks."""

    model_config = ConfigDict(extra="allow")
    name: str


class PolicyFile(Record):
    description: str = ""
    role: PolicyRole | None = None
    scheduler: Annotated[ChoiceTable, _short_for("name")]
    queue: Annotated[ChoiceTable, _short_for("name")]


class JobTable(Record):
    name: str | None = None
    workload: str = "vgg16"
    train: str | None = None
    device: Device | None = None
    workers: Workers | None = None
    servers: Servers = 0
    compute_jitter: Spread = 0.0
    straggler: Straggler = 1.0
    placement: Placement = "packed"
    rail: Rail = 0
    buckets: BucketRule = "default"
    device_speed: Flops | None = None
    batch: Batch | None = None
    parallel: Split | None = None
    blocks: Blocks | None = None
    hidden: Width | None = None
    sequence: Width | None = None
    micro_batches: MicroBatches | None = None
    prefetch: Prefetch | None = None
    skew: Skew | None = None
    drift: Spread | None = None
    parameters: Annotated[int, Field(ge=1000, le=limits.MAX_WORKLOAD_BYTES, strict=True)] | None = None
    recompute: Annotated[bool, Field(strict=True)] | None = None

    @property
    def hosts(self) -> int:
        return (self.workers or 0) + self.servers


class BackgroundTable(Record):
    name: str | None = None
    kind: Literal["bulk", "ping"] = "bulk"
    source: str
    target: str
    rail: Rail = 0
    rate: Rate | None = None
    segment: Annotated[Size, Field(ge=128, le=9000)] | None = None


class TcpTable(Record):
    congestion_control: CongestionControl = "reno"
    backlog: Annotated[Size, Field(ge=2**16, le=2**24)] | None = None


class RunTable(Record):
    iterations: Iterations = 3
    warmup: Iterations = 1
    repeats: Repeats = 3
    seed: Seed | None = None
    slow: Slow | None = None
    thin: Thin | None = None
    capture: Annotated[bool, Field(strict=True)] = False
    target_loss: TargetLoss | None = None
    target_accuracy: TargetAccuracy | None = None
    clock: ClockChoice = "auto"


class ScenarioFile(Record):
    description: str = ""
    policies: list[str] = Field(default_factory=lambda: list(DEFAULT_POLICIES), min_length=1)
    topk_ratio: Ratio | None = None
    jobs: list[JobTable] = Field(default_factory=lambda: [JobTable()], min_length=1, max_length=limits.MAX_JOBS)
    background: list[BackgroundTable] = Field(default_factory=list, max_length=limits.MAX_JOBS)
    topology: Annotated[TopologyTable, _short_for("preset")] = Field(default_factory=TopologyTable)
    tcp: TcpTable = Field(default_factory=TcpTable)
    run: RunTable = Field(default_factory=RunTable)
    sweep: dict[str, Any] | None = None
    """`testbed sweep` reads and checks it."""

    @field_validator("jobs", "background", mode="before")
    @classmethod
    def _one_table_will_do(cls, tables: Any) -> Any:
        return [tables] if isinstance(tables, dict) else tables


class Flags(Record):
    """Each overrides the scenario file's key of the same name."""

    workload: str | None = None
    train: str | None = None
    device: Device | None = None
    workers: Workers | None = None
    servers: Servers | None = None
    compute_jitter: Spread | None = None
    straggler: Straggler | None = None
    buckets: BucketRule | None = None
    device_speed: Flops | None = None
    batch: Batch | None = None
    parallel: Split | None = None
    blocks: Blocks | None = None
    hidden: Width | None = None
    sequence: Width | None = None
    micro_batches: MicroBatches | None = None
    prefetch: Prefetch | None = None
    skew: Skew | None = None
    placement: Placement | None = None
    topology: str | None = None
    rate: Rate | None = None
    delay: Delay | None = None
    congestion_control: CongestionControl | None = None
    costs: str | None = None
    policies: list[str] | None = Field(default=None, min_length=1)
    topk_ratio: Ratio | None = None
    target_loss: TargetLoss | None = None
    target_accuracy: TargetAccuracy | None = None
    iterations: Iterations | None = None
    repeats: Repeats | None = None
    seed: Seed | None = None
    slow: Slow | None = None
    thin: Thin | None = None
    capture: Annotated[bool, Field(strict=True)] | None = None
    clock: ClockChoice | None = None


class ProfileFlags(Record):
    device: Device
    batch: Batch | None
    steps: Iterations
    threads: Annotated[int, Field(ge=1, le=1024, strict=True)]
    workers: Annotated[int, Field(ge=1, le=limits.MAX_WORKERS, strict=True)]


class BenchFlags(Record):
    collective: Collective
    size: list[Annotated[Size, Field(ge=4, le=limits.MAX_WORKLOAD_BYTES)]] = Field(min_length=1, max_length=100)
