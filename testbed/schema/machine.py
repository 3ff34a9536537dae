"""The machines that a figure was measured on, and what a comparison on real hosts stores about them."""

from typing import Self

from testbed.core.record import Record


class Machine(Record):
    kernel: str
    processor: str
    cores: int
    memory_bytes: int
    versions: dict[str, str]

    def is_like(self, other: Self) -> bool:
        """Compare two machines, allowing for memory that differs a little from boot to boot."""
        same_memory = abs(self.memory_bytes - other.memory_bytes) <= 0.02 * self.memory_bytes
        return same_memory and self.model_copy(update={"memory_bytes": other.memory_bytes}) == other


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


class Host(Record):
    name: str
    interface: str
    address: str
    qdiscs: tuple[str, ...]
    """The kinds of qdisc that the interface had before the run, and without shaping also during it."""
    machine: Machine


class RealHosts(Record):
    shaped: bool
    """Whether each policy's queue was put on the hosts' interfaces. No switch ever has it."""
    ranks: tuple[Host, ...]
    carried_bps: float
    """The rate that each host's link carried during one large all-reduce, with no shaping of the testbed's."""
    limits: tuple[str, ...]
    """What was not shaped or not checked, in words."""
