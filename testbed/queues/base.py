"""The interface of a queue discipline: where it places each connection, and what it needs of the kernel."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator

from testbed.core.record import Record
from testbed.core.units import parse_time
from testbed.schema.queue_tree import Flow, Leaf, Qdisc, Shaper
from testbed.schema.scaling import Scaling

LEVELS = 8
"""The number of HTB's strict priorities. Level 0 is served first, and classes of one level take turns."""


def _duration(value: object) -> float:
    seconds = parse_time(str(value))
    if not 0.001 <= seconds <= 3600:
        raise ValueError(f"{value!r} is beyond the limits of 1ms to 3600s")
    return seconds


Duration = Annotated[float, BeforeValidator(_duration)]


class FlowInfo(NamedTuple):
    """One connection, as the simulator describes it."""

    position: int | None = None
    """The connection's place in the order in which connections first carried bulk data. None until learnt."""
    flows: int = 0
    """The number of connections that the port has learnt."""
    job: int = 0
    """The connection's job, counted from 0. Background flows follow the training jobs, and count as jobs."""
    jobs: int = 1
    mark: int | None = None
    """The level that the application hinted, if any."""
    sent_bytes: float = 0.0
    """The scenario bytes sent since the connection was last idle for `idle_s`."""
    now_s: float = 0.0
    """The scenario time since the timed iterations began."""


class Placement(NamedTuple):
    """The class that a queue gives a connection."""

    level: int
    group: int | None = None
    """Connections with the same level and group share one class, as a FIFO. None is a class of its own."""
    weight: float = 1.0
    """The weight of the connection's class, against the other classes of its level."""


UNRANKED = Placement(level=0, group=0)
"""The default class. It is on top, since starving ACKs and gloo's "ready" messages would stall the ring."""


class Queue(Record):
    """A queue discipline. Its fields are its settings in a policy file."""

    at: Literal["both", "hosts", "switches"] = "both"
    """The ports that run the queue. The other ports are FIFOs."""

    knows: ClassVar[tuple[str, ...]] = ()
    """The hints about the model that the queue needs. A queue that needs none is model-blind."""
    watches: ClassVar[bool] = True
    """Whether the queue finds the flows on its port, and gives each a class."""
    hint: ClassVar[Literal["layer", "size"] | None] = None
    """The property by which the ranks must mark their lanes."""
    needs: ClassVar[str | None] = None
    """The kernel feature that the queue needs beyond HTB and u32, as its name in `tc.attachment.PROBES`."""
    nearest: ClassVar[str | None] = None
    """The HTB policy to name when that feature is missing."""
    idealised: ClassVar[str] = "each class gets its exact share at every instant"
    """The simplification that the simulator makes for this queue, in words."""
    drops_by_design: ClassVar[bool] = False
    """Whether the queue drops packets even with a deep buffer."""

    @property
    def thresholds_bytes(self) -> tuple[int, ...]:
        """The values of `FlowInfo.sent_bytes` at which a connection's place changes."""
        return ()

    @property
    def idle_s(self) -> float:
        """The silence after which `FlowInfo.sent_bytes` starts again."""
        return 0.0

    @property
    def period_s(self) -> float | None:
        """The period at each multiple of which the places change, if they change with time."""
        return None

    def place(self, flow: FlowInfo) -> Placement:
        """Give a connection its class. Both the simulator and the kernel's tree follow from this."""
        raise NotImplementedError

    def leaves(self, flows: Sequence[Flow], port: FlowInfo) -> list[Leaf]:
        """The kernel's classes, the default first, for the flows found so far. `port` gives jobs and time."""
        leaves = [Leaf(flow=None, level=UNRANKED.level)]
        for position, flow in enumerate(flows):
            place = self.place(port._replace(position=position, flows=len(flows)))
            leaves.append(Leaf(flow=flow, level=place.level, weight=place.weight))
        return leaves

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc | None:
        """The kernel's own qdisc that does the work under the shaper, if HTB does not."""
        return None


class Fifo(Queue):
    """One first-in, first-out queue for all traffic."""

    watches = False
    idealised = "connections share a FIFO equally"

    def place(self, flow: FlowInfo) -> Placement:
        return UNRANKED


def tos_of(level: int) -> int:
    """The IP_TOS byte for a hinted level: DSCP class selector 7 - level."""
    return (LEVELS - 1 - level) << 5
