"""How far a scaling strains this machine. The choice of scaling aims below what the trust checks allow."""

from collections.abc import Sequence

from testbed.results.format import Calibration
from testbed.schedulers.base import Plan
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Scenario
from testbed.spec.timeline import Timeline, TransferSpan

_LANES_AHEAD = 3


def capacity_used(scenario: Scenario, scaling: Scaling, calibration: Calibration) -> float:
    """What all hosts send at their full scaled rates, as a share of what the machine carried at most."""
    topology = scenario.topology
    demand = sum(port.link.goodput_bytes_per_s for port in topology.ports if port.node in topology.hosts)
    return scaling.rate_bps(demand) / calibration.capacity_bytes_per_s


def collective_cost(timeline: Timeline, scaling: Scaling, calibration: Calibration) -> float:
    """The share of the timed iterations that is the emulator's own cost per collective, at most.

    The cost leaves the link idle unless another transfer is in flight, and matters only while compute waits.
    """
    start_s, end_s = timeline.marks_s[0], timeline.marks_s[-1]
    computing_s = sum(step.end_s - step.start_s for step in timeline.computes if step.start_s >= start_s)
    exposed_s = _alone(timed_transfers(timeline)) * calibration.collective_s / scaling.slow
    return max(0.0, min(exposed_s, end_s - start_s - computing_s)) / (end_s - start_s)


def packet_grain(scenario: Scenario, scaling: Scaling, plan: Plan, iteration_s: float) -> float:
    """The share of an iteration that a ring may wait behind other lanes only because packets cannot shrink.

    Each of its steps sends a "ready" message and then data, and each finds the backlogs of a few lanes ahead of it.
    """
    if len(plan.lanes) == 1:
        return 0.0
    packets, packet_bytes = scaling.backlog(scenario.tcp.backlog_bytes)
    excess_bytes = _LANES_AHEAD * max(0.0, packets * packet_bytes * scaling.thin - scenario.tcp.backlog_bytes)
    slowest = min(link.goodput_bytes_per_s for link in scenario.topology.links)
    return 4 * (len(plan.workers) - 1) * excess_bytes / slowest / iteration_s


def timed_transfers(timeline: Timeline) -> list[TransferSpan]:
    return sorted(span for span in timeline.transfers if span.start_s >= timeline.marks_s[0])


def _alone(spans: Sequence[TransferSpan]) -> int:
    """How many began with no other in flight."""
    count, busy_until_s = 0, 0.0
    for span in spans:
        count += span.start_s >= busy_until_s
        busy_until_s = max(busy_until_s, span.end_s)
    return count
