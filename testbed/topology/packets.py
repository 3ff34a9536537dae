"""What a topology means for its packets, over its whole schedule: their size, and the links that impair them."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence

from testbed.schema.scaling import MAX_PACKET_BYTES, Scaling
from testbed.schema.topology import Topology

_PACKETS_PER_BUFFER = 8
_PACKETS_PER_ITERATION = 400
_HEADROOM_BYTES = 400  # the kernel keeps this much of a GSO packet's size for headers


def largest_packet_bytes(topology: Topology, scaling: Scaling, iteration_s: float, most: float = math.inf) -> int:
    """Return the largest GSO packet that keeps an emulation true to the links.

    A GSO packet is sent, lost, dropped and marked whole, where a real link would take it segment by segment. So it
    must be brief beside the fastest iteration, a buffer and a threshold for marking must hold several, and loss
    needs single segments. `most` is a further limit, in the scenario's bytes.
    """
    links = topology.link_states
    segment = min(link.mtu for link in links) + _HEADROOM_BYTES
    if any(link.loss for link in links):
        return segment
    limits = [size / _PACKETS_PER_BUFFER for link in links for size in (link.buffer_bytes, link.ecn_bytes) if size]
    limits.append(min(link.rate_bps for link in links) / 8 * iteration_s / _PACKETS_PER_ITERATION)
    return max(segment, round(min(MAX_PACKET_BYTES, min(most, *limits) / scaling.thin)))


def iteration_at_slowest_s(topology: Topology, marks_s: Sequence[float], usual_s: float) -> float:
    """Return the iteration time for `largest_packet_bytes` that keeps packets brief at each scheduled rate."""
    rates = [min(link.rate_bps for link in phase.links) for _, phase in topology.phases]
    if len(set(rates)) == 1:
        return usual_s
    starts_s = [marks_s[0] + at_s for at_s, _ in topology.phases]
    times_s: dict[float, list[float]] = {rate: [] for rate in rates}
    for start_s, end_s in itertools.pairwise(marks_s):
        times_s[rates[bisect.bisect(starts_s, (start_s + end_s) / 2) - 1]].append(end_s - start_s)
    return min(rate / min(rates) * statistics.fmean(own or [usual_s]) for rate, own in times_s.items())


def impaired_links(topology: Topology) -> list[int]:
    """Return the positions of the links that have delay, jitter or loss at any time."""
    states = ((position, link) for _, phase in topology.phases for position, link in enumerate(phase.links))
    return sorted({position for position, link in states if link.delay_s or link.jitter_s or link.loss})
