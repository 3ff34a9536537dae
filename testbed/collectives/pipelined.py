"""A ring all-reduce in the pattern of NCCL's sockets, over gloo's connections.

The ring has two channels, each a connection of its own. A step's part goes in slices, each passed on as soon as it
has arrived, and receives are posted two steps ahead. So no sender waits for a "ready", and a link stays busy for as
long as half a step outlasts its delay.
"""

import itertools
import statistics
from collections import deque
from collections.abc import Sequence

from testbed.collectives.base import AllReduce, Edge, Tensor, Timing, Transport, Wait, cut, wait_for_all

_CHANNELS = 2
SLICES = 2
"""The slices of each step on each channel."""
_STEPS_AHEAD = 2
"""That hides any delay. More "ready" messages at once could fill a frame that a queue takes for bulk data."""


class PipelinedRing(AllReduce):
    channels = channels_of_edge = _CHANNELS
    at_once = 1
    spare_share = 1.0

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return self.run_among(range(transport.members), transport, tensor)

    def run_among(self, ring: Sequence[int], transport: Transport, tensor: Tensor) -> Wait:
        return go_round(transport, ring, tensor, transport.spare(tensor), range(self.round_trips(len(ring))))

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return ring_edges(members, self.bus_factor(len(members)))

    def round_trips(self, members: int) -> int:
        return 2 * (members - 1)

    def typical_trip_s(self, trips_s: Sequence[float]) -> float:
        """A slice makes up on the short connections for what it loses on the long ones."""
        return statistics.fmean(trips_s)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        return waits(self.round_trips(members), size * link_s_per_byte / members, round_trip_s)

    def least_segments(self, members: int) -> int:
        return self.round_trips(members) * _CHANNELS * SLICES


def ring_edges(ring: Sequence[int], payload: float) -> list[Edge]:
    return [Edge(ring[at - 1], ring[at], payload) for at in range(len(ring))] if len(ring) > 1 else []


def waits(steps: int, step_s: float, round_trip_s: float) -> Timing:
    """The time that delay adds to these steps of a ring, each of which takes `step_s` on a link.

    The first "ready" and the last slice each travel one way. Between steps, the other slices hide the delay.
    """
    hidden_s = step_s * (1 - 1 / SLICES)
    return Timing(round_trip_s + (steps - 1) * max(0.0, round_trip_s / 2 - hidden_s) if step_s else 0.0)


def go_round(
    transport: Transport,
    ring: Sequence[int],
    tensor: Tensor,
    spare: Tensor,
    steps: range,
    channels: int = _CHANNELS,
) -> Wait:
    """Post the first receives of these steps of a ring's all-reduce, and return the rest of their work.

    The first n − 1 steps leave each member with the sum of its own part, and the next n − 1 pass the sums round. A
    sum may arrive straight in its place, since it cannot exist before this member's share of it has left.
    """
    size, at = len(ring), ring.index(transport.position)
    before, after = ring[at - 1], ring[(at + 1) % size]

    def slices(whole: Tensor, step: int) -> list[tuple[int, Tensor]]:
        """The slices that arrive in a step, each with its channel. They are the ones that leave in the next."""
        parts = cut(cut(whole, size)[(at - 2 - step) % size], channels * SLICES)
        return [(number % channels, part) for number, part in enumerate(parts) if len(part)]

    posts = (
        (step, channel, own, room, transport.receive(room, before, step, channel))
        for step in steps
        for (channel, own), (_, room) in zip(
            slices(tensor, step), slices(spare if step < size - 1 else tensor, step), strict=True
        )
    )
    arrivals = deque(itertools.islice(posts, _STEPS_AHEAD * SLICES * channels))

    def pass_on() -> None:
        first = slices(tensor, steps.start - 1) if steps else []
        sends = [transport.send(own, after, steps.start, channel) for channel, own in first]
        while arrivals:
            step, channel, own, room, arrive = arrivals.popleft()
            arrive()
            arrivals.extend(itertools.islice(posts, 1))
            if step < size - 1:
                own.add_(room)
            if step + 1 < steps.stop:
                sends.append(transport.send(own, after, step + 1, channel))
        wait_for_all(sends)()

    return pass_on
