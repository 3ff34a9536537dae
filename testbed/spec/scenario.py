"""A resolved scenario: everything that a run needs, with no reference left to a file or a preset."""

from typing import Literal

from pydantic import Field, JsonValue

from testbed.spec.base import Record
from testbed.spec.topology import Topology
from testbed.spec.workload import Workload

PolicyRole = Literal["baseline", "control", "network", "application"]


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


class Scenario(Record):
    name: str
    description: str = ""
    jobs: tuple[Job, ...] = Field(min_length=1)
    topology: Topology
    tcp: Tcp
    policies: tuple[Policy, ...] = Field(min_length=1)
    run: RunSettings
