"""Check a run on evidence from the machine, the kernel and the tensors. No check looks at the prediction."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from testbed.model.predict import iteration_times_s
from testbed.model.routes import Routes, connections
from testbed.queues import QUEUES
from testbed.results.format import Calibration, Evidence
from testbed.runner import strain
from testbed.runner.trial import Trial, TrialReport
from testbed.spec.scenario import Scenario

SATURATED = 0.9
MAX_SATURATED = 0.15
MAX_STEAL = 0.03
MAX_CAPACITY_USED = 0.5
MAX_LATE = 0.02
MAX_COLLECTIVE_COST = 0.05
MAX_PACKET_GRAIN = 0.05
MAX_HEADERS = 0.02
MIN_REAL_ITERATION_S = 0.05
MIN_BYTES, MAX_BYTES = 0.99, 1.05
MAX_UNRANKED = 0.1
# A step of a ring: gloo's header and "ready" messages, their own headers, and ACKs.
_STEP_BYTES = 1200
_CONNECTION_BYTES = 2000


class Doubt(NamedTuple):
    text: str
    cause: Literal["load", "scaling", "fault"]
    """Load may pass, and more scaling helps against it. Scaling stays until it changes. A fault is neither."""


def check(
    scenario: Scenario, trial: Trial, report: TrialReport, calibration: Calibration
) -> tuple[Evidence, list[Doubt]]:
    evidence = _gather(scenario, trial, report, calibration)
    return evidence, [*_machine_doubts(evidence), *_network_doubts(evidence, trial, report), *_sum_doubts(report)]


def _gather(scenario: Scenario, trial: Trial, report: TrialReport, calibration: Calibration) -> Evidence:
    workers = [report.ranks[rank] for rank in trial.plan.workers]
    iteration_s = statistics.median(iteration_times_s([worker.timeline for worker in workers]))
    timed = sorted(workers[0].late_s)[-trial.iterations :]
    late_s = statistics.median(max(worker.late_s[iteration] for worker in workers) for iteration in timed)
    busy = report.cpu.busy or [0.0]
    counted = _count_bytes(scenario, trial, report)
    real_iteration_s = iteration_s * trial.scaling.slow
    return Evidence(
        cpu_busy=statistics.mean(busy),
        cpu_saturated=statistics.mean(share > SATURATED for share in busy),
        cpu_steal=report.cpu.steal,
        capacity_used=strain.capacity_used(scenario, trial.scaling, calibration),
        timers_late=late_s / iteration_s,
        collective_cost=strain.collective_cost(workers[0].timeline, trial.scaling, calibration),
        packet_grain=strain.packet_grain(scenario, trial.scaling, trial.plan, iteration_s),
        # Unthinned, a real network would carry these headers too.
        headers=counted.extra_s * (1 - 1 / trial.scaling.thin) / len(workers[0].late_s) / real_iteration_s,
        real_iteration_s=real_iteration_s,
        bytes_low=counted.low,
        bytes_high=counted.high,
        unranked=counted.unranked,
        drops=sum(port.final.drops for port in report.ports.values()),
        updates_checked=sum(rank.updates_checked for rank in report.ranks),
        rank_private_bytes=max(rank.private_bytes for rank in report.ranks),
    )


class _Bytes(NamedTuple):
    """The worst port's counters, against what the ranks' transfers should have put there."""

    low: float
    high: float
    unranked: float
    """The share of timed data that no class of its own carried."""
    extra_s: float
    """The real time that it spent, in the whole run, on anything but full packets of data."""


def _count_bytes(scenario: Scenario, trial: Trial, report: TrialReport) -> _Bytes:
    routes = Routes(scenario.topology, trial.hosts)
    totals: defaultdict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for number, rank in enumerate(report.ranks):
        for span in rank.timeline.transfers:
            if span.members[0] == number:
                totals[span.kind, span.members].append(span.bytes)
    data: defaultdict[str, float] = defaultdict(float)
    messages: defaultdict[str, float] = defaultdict(float)
    for (kind, members), sizes in totals.items():
        for source, target, payload in connections(kind, members):
            for hop in routes.path(source, target):
                data[hop.name] += sum(sizes) * payload / trial.scaling.thin / hop.link.payload_share
                messages[hop.name] += len(sizes) * 4 * len(members) * _STEP_BYTES
    handshakes = len(trial.plan.lanes) * len(trial.hosts) * _CONNECTION_BYTES
    low, high, unranked, extra_s = [], [], [0.0], [0.0]
    for name, expected in data.items():
        port = report.ports[name]
        low.append(port.final.sent_bytes / expected)
        high.append(port.final.sent_bytes / (expected + messages[name] + handshakes))
        extra_s.append((port.final.sent_bytes - expected) * 8 / port.final.rate_bps)
        if QUEUES[trial.queue.name].watches:
            stray = port.final.leaves[0].sent_bytes - port.settled.unranked_bytes - messages[name]
            unranked.append(stray / max(1, port.final.sent_bytes - port.settled.sent_bytes))
    return _Bytes(min(low, default=1.0), max(high, default=1.0), max(unranked), max(extra_s))


def _machine_doubts(seen: Evidence) -> Iterator[Doubt]:
    if seen.cpu_saturated > MAX_SATURATED:
        yield Doubt(f"the CPU was saturated for {seen.cpu_saturated:.0%} of the time", "load")
    if seen.cpu_steal > MAX_STEAL:
        yield Doubt(f"other virtual machines stole {seen.cpu_steal:.0%} of the CPU", "load")
    if seen.timers_late > MAX_LATE:
        yield Doubt(f"compute timers were late by {seen.timers_late:.1%} of an iteration", "load")
    if seen.capacity_used > MAX_CAPACITY_USED:
        yield Doubt(f"the links ask for {seen.capacity_used:.0%} of what this CPU can carry", "scaling")
    if seen.collective_cost > MAX_COLLECTIVE_COST:
        yield Doubt(
            f"up to {seen.collective_cost:.0%} of the time is the emulator's cost per collective", "scaling"
        )
    if seen.packet_grain > MAX_PACKET_GRAIN:
        text = f"thinned this far, whole packets may delay a lane by {seen.packet_grain:.0%} of an iteration"
        yield Doubt(text, "fault")
    if seen.headers > MAX_HEADERS:
        yield Doubt(f"thinned this far, headers and control messages take {seen.headers:.0%} of the time", "fault")
    if seen.real_iteration_s < MIN_REAL_ITERATION_S:
        text = f"an iteration really took {1000 * seen.real_iteration_s:.0f} ms, too short for the shaper's bursts"
        yield Doubt(text, "scaling")


def _network_doubts(seen: Evidence, trial: Trial, report: TrialReport) -> Iterator[Doubt]:
    if seen.bytes_low < MIN_BYTES:
        yield Doubt(f"a port counted only {seen.bytes_low:.0%} of the expected bytes", "fault")
    if seen.bytes_high > MAX_BYTES:
        yield Doubt(f"a port counted {seen.bytes_high:.0%} of the expected bytes", "load")
    if seen.drops:
        yield Doubt(f"the queues dropped {seen.drops} packets", "load")
    if seen.unranked > MAX_UNRANKED:
        yield Doubt(f"{seen.unranked:.0%} of a port's data bypassed its flow classes", "load")
    faults: defaultdict[str, list[str]] = defaultdict(list)
    for name, port in report.ports.items():
        tree = port.final
        allowed = tree.rate_bps / 8 * report.timed_s * 1.02 + tree.burst_bytes + 2 * tree.quantum_bytes
        if port.watcher_failure:
            faults[f"the flow watcher failed ({port.watcher_failure})"].append(name)
        if not port.as_asked:
            faults["the queue that was read back is not the one that was set"].append(name)
        if tree.sent_bytes - port.settled.sent_bytes > allowed:
            faults["traffic left faster than the link's rate"].append(name)
        if sum(leaf.sent_bytes for leaf in tree.leaves) < 0.999 * tree.sent_bytes:
            faults["traffic left outside every class"].append(name)
    for fault, ports in faults.items():
        yield Doubt(f"{fault} at {', '.join(ports[:4])}{' and more' if len(ports) > 4 else ''}", "fault")
    used = {name for rank in report.ranks for name in rank.congestion_controls}
    if used != {trial.tcp.congestion_control}:
        yield Doubt(f"the connections used {sorted(used)}, not {trial.tcp.congestion_control}", "fault")


def _sum_doubts(report: TrialReport) -> Iterator[Doubt]:
    for number, rank in enumerate(report.ranks):
        if rank.wrong_sums:
            yield Doubt(f"rank {number} had a wrong sum for {rank.wrong_sums[0]}", "fault")
        elif rank.timeline.computes and not rank.updates_checked:
            yield Doubt(f"rank {number} applied no update, so no sum was checked", "fault")
