"""Whether the machine carried a foreign command's traffic. What it should have sent is unknown."""

import itertools
import math
from collections.abc import Iterator

from testbed.collectives.routes import Routes
from testbed.core.units import format_duration
from testbed.experiments.exec.order import Report, trial_of
from testbed.queues import make_queue
from testbed.runtime.trial import SATURATED
from testbed.schema.exec import ExecEvidence
from testbed.schema.result import Calibration
from testbed.schema.scenario import Scenario
from testbed.topology.packets import may_drop
from testbed.validity import checks

_EASY_CAPACITY_USED = 0.12
_OUTER_BYTES = 0.01
_MIN_TRAFFIC_S = 0.5
_MAX_RELAY_LATE = 0.1
_MAX_STALL_S = 0.05
_MAX_CHANGE_LATE_S = 0.1


def carried_rates_bps(scenario: Scenario, calibration: Calibration) -> tuple[float, float]:
    """The highest trusted rate of the ranks' links, and an easy one, with all other links in proportion."""
    job = scenario.jobs[0]
    rate_bps = max(scenario.topology.ports_of(host)[job.rail].link.rate_bps for host in job.hosts)
    full_bps = rate_bps / _ring_share(scenario, calibration)
    return _round_down(full_bps * checks.MAX_CAPACITY_USED), _round_down(full_bps * _EASY_CAPACITY_USED)


def capacity_doubt(scenario: Scenario, calibration: Calibration) -> str | None:
    if (used := _ring_share(scenario, calibration)) <= checks.MAX_CAPACITY_USED:
        return None
    easy = f"--rate {carried_rates_bps(scenario, calibration)[1] / 1e6:g}mbit"
    return f"this machine cannot carry the rate, as the links ask for {used:.0%} of its capacity. Try {easy}"


def check(scenario: Scenario, report: Report, calibration: Calibration) -> tuple[ExecEvidence, list[str]]:
    traffic_s, saturated = _while_sending(report)
    peak_share = report.traffic.hosts_peak_bps / 8 / calibration.capacity_bytes_per_s
    seen = ExecEvidence(
        traffic_s=traffic_s,
        cpu_saturated=saturated,
        cpu_steal=report.links.cpu.steal,
        capacity_used=max(_ring_share(scenario, calibration), peak_share),
        unranked=_unranked(scenario, report),
    )
    doubts = [
        *_machine_doubts(scenario, seen, report, calibration),
        *_queue_doubts(scenario, seen, report),
        *_link_doubts(scenario, report),
    ]
    return seen, doubts if report.ending.cause == "done" else ["the command did not finish", *doubts]


def _ring_share(scenario: Scenario, calibration: Calibration) -> float:
    """What an all-reduce at the links' speed asks of the machine."""
    job = scenario.jobs[0]
    rings = [Routes(phase, job.hosts, job.rail).ring() for _, phase in scenario.topology.phases]
    bytes_per_s = max(len(job.hosts) * ring.payload / ring.seconds_per_byte for ring in rings)
    return bytes_per_s / calibration.capacity_bytes_per_s


def _round_down(value: float) -> float:
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return value // step * step


def _while_sending(report: Report) -> tuple[float, float]:
    """How long the traffic lasted, and for how much of it the CPU was saturated. Imports do not count."""
    windows = report.traffic.windows
    totals = list(itertools.accumulate(sent for _, sent in windows))
    low, high = _OUTER_BYTES * totals[-1], (1 - _OUTER_BYTES) * totals[-1]
    inner = [
        (seconds, sent, busy > SATURATED)
        for (seconds, sent), total, busy in zip(windows, totals, report.links.cpu.busy, strict=False)
        if total > low and total - sent < high
    ]
    if not inner:
        return 0.0, 0.0
    traffic_s = sum(seconds for seconds, _, _ in inner)
    # By time, ranks that wait for a core to compute on show. By bytes, so do bursts between long pauses.
    by_time = sum(seconds for seconds, _, full in inner if full) / traffic_s
    by_bytes = sum(sent for _, sent, full in inner if full) / totals[-1]
    return traffic_s, max(by_time, by_bytes)


def _unranked(scenario: Scenario, report: Report) -> float:
    """Over all ports that sort by flow, since a single one may rightly carry nothing but ACKs."""
    queue, topology = make_queue(scenario.policies[0].queue), scenario.topology
    trees = [
        report.links.ports[port.name].final
        for port in topology.ports
        if queue.at in ("both", "hosts" if port.node in topology.hosts else "switches")
    ]
    return sum(tree.unranked_bytes for tree in trees) / max(1, sum(tree.sent_bytes for tree in trees))


def _machine_doubts(
    scenario: Scenario, seen: ExecEvidence, report: Report, calibration: Calibration
) -> Iterator[str]:
    if doubt := capacity_doubt(scenario, calibration):
        yield doubt
    elif seen.capacity_used > checks.MAX_CAPACITY_USED:
        yield f"the hosts sent at up to {seen.capacity_used:.0%} of this machine's capacity"
    if not any(sent for _, sent in report.traffic.windows):
        yield "no traffic crossed the links"
    elif seen.traffic_s < _MIN_TRAFFIC_S:
        yield f"traffic crossed the links for under {format_duration(_MIN_TRAFFIC_S)}, too briefly to judge"
    elif seen.cpu_saturated > checks.MAX_SATURATED:
        ranks, cores = len(report.ending.codes), report.links.cpu.cores
        yield (
            f"the CPU was saturated during {seen.cpu_saturated:.0%} of the traffic, "
            f"with {ranks} ranks and their links on {cores} core{'s' * (cores != 1)}"
        )
    if seen.cpu_steal > checks.MAX_STEAL:
        yield f"other virtual machines stole {seen.cpu_steal:.0%} of the CPU"
    if (capture := report.links.capture) and abs(change := capture.time_change or 0) > checks.MAX_CAPTURE_CHANGE:
        yield f"an all-reduce on these links took {change:+.1%} with capture, against the same without"


def _queue_doubts(scenario: Scenario, seen: ExecEvidence, report: Report) -> Iterator[str]:
    queue, trees = make_queue(scenario.policies[0].queue), [port.final for port in report.links.ports.values()]
    if seen.unranked > checks.MAX_UNRANKED:
        yield f"{seen.unranked:.0%} of the bytes bypassed the queue's classes, in small packets or on new flows"
    if queue.hint and len({leaf.level for tree in trees for leaf in tree.leaves[1:] if leaf.sent_bytes}) < 2:
        yield "no packets were marked apart, so the queue acted as a FIFO"
    drops = sum(tree.drops for tree in trees)
    if drops and not (may_drop(scenario.topology) or queue.drops_by_design):
        yield f"the queues dropped {drops} packets"
    yield from (doubt.text for doubt in checks.port_doubts(scenario.topology, trial_of(scenario), report.links))


def _link_doubts(scenario: Scenario, report: Report) -> Iterator[str]:
    if missed := [change for change in scenario.topology.schedule if change.at_s > report.ending.run_s]:
        yield f"the command ended before the links' change at {format_duration(missed[0].at_s)}"
    if report.links.changes_late_s > _MAX_CHANGE_LATE_S:
        yield f"a change of the links was {format_duration(report.links.changes_late_s)} late"
    if not (wire := report.links.wire):
        return
    if wire.failure:
        yield f"the {wire.method} failed: {wire.failure}"
    if wire.overflowed:
        yield f"the {wire.method} lost {wire.overflowed} packets that it should have carried"
    # No `slow` stretches a short delay here, so it is held to its own length.
    delay_s = checks.binding_delay_s(scenario.topology)
    if wire.late_mean_s > (_MAX_RELAY_LATE * delay_s or checks.MIN_RELAY_LATE_S):
        late = format_duration(wire.late_mean_s)
        yield f"the relay added {late} on average to a link's delay of {format_duration(delay_s)}"
    if wire.late_max_s > _MAX_STALL_S:
        yield f"the relay stalled for {format_duration(wire.late_max_s)}"
