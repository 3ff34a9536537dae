"""Turn what a trial left into the figures that the trust checks judge."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from testbed.collectives.routes import connections, payload_share
from testbed.queues import make_queue
from testbed.runtime.trial import SATURATED, RankReport, Trial, TrialJob, TrialReport
from testbed.schema.result import Calibration, Evidence
from testbed.schema.scenario import Scenario
from testbed.schema.topology import Topology
from testbed.simulator.predict import iteration_times_s
from testbed.validity import overhead
from testbed.workloads.split.plan import with_pairs

# A step of a ring: gloo's header and "ready" messages, their own headers, and ACKs.
_STEP_BYTES = 1200
_CONNECTION_BYTES = 2000
_PING_BYTES = 200
_ACK_BYTES = 100


class _Timing(NamedTuple):
    late: float
    compute_drift: float
    collective_cost: float
    collectives_busy: float
    packet_grain: float
    real_iteration_s: float


class _Bytes(NamedTuple):
    """The worst port's counters, against what the ranks' transfers should have put there."""

    low: float
    high: float
    unranked: float
    """The share of timed data that no class of its own carried."""
    extra_s: float
    """The real time that it spent, in the whole run, on anything but full packets of data."""


def gather(
    scenario: Scenario, trial: Trial, report: TrialReport, load: overhead.Load, calibration: Calibration
) -> Evidence:
    """With several jobs, each figure is the worst job's, but their collectives add up."""
    jobs = [
        _timing(scenario, trial, job, ranks, calibration)
        for job, ranks in zip(trial.jobs, report.jobs, strict=True)
    ]
    ranks = [rank for job in report.jobs for rank in job]
    busy = report.cpu.busy or [0.0]
    counted = _count_bytes(scenario.topology, trial, report)
    real_run_s = max(step.end_s for step in ranks[0].timeline.computes) * trial.scaling.slow
    return Evidence(
        cpu_busy=statistics.mean(busy),
        cpu_saturated=statistics.mean(share > SATURATED for share in busy),
        cpu_steal=report.cpu.steal,
        capacity_used=load.capacity_used(trial.scaling, calibration),
        timers_late=max(job.late for job in jobs),
        collective_cost=max(job.collective_cost for job in jobs),
        collectives_busy=sum(job.collectives_busy for job in jobs),
        packet_grain=max(job.packet_grain for job in jobs),
        # Unthinned, a real network would carry these headers too.
        headers=counted.extra_s * (1 - 1 / trial.scaling.thin) / real_run_s,
        real_iteration_s=min(job.real_iteration_s for job in jobs),
        ping_cost=load.ping_cost(trial.scaling, calibration),
        compute_drift=max((job.compute_drift for job in jobs), key=abs),
        bytes_low=counted.low,
        bytes_high=counted.high,
        unranked=counted.unranked,
        drops=sum(port.final.drops for port in report.ports.values()),
        updates_checked=sum(rank.updates_checked for rank in ranks),
        rank_private_bytes=max(rank.private_bytes for rank in ranks),
    )


def _timing(
    scenario: Scenario, trial: Trial, job: TrialJob, ranks: Sequence[RankReport], calibration: Calibration
) -> _Timing:
    workers = [ranks[rank] for rank in job.plan.workers]
    iteration_s = statistics.median(iteration_times_s([worker.timeline for worker in workers]))
    first = trial.warmup + job.plan.lead_in
    timed = range(first, first + trial.iterations)
    late_s = statistics.median(max(worker.late_s.get(iteration, 0.0) for worker in workers) for iteration in timed)
    return _Timing(
        late=late_s / iteration_s,
        compute_drift=_compute_drift_s(job, workers, timed) / iteration_s if job.training else 0.0,
        collective_cost=overhead.collective_cost(workers[0].timeline, trial.scaling, calibration, job.plan),
        collectives_busy=overhead.collectives_busy(workers[0].timeline, job.plan, trial.scaling, calibration),
        packet_grain=overhead.packet_grain(
            scenario, trial.scaling, trial.largest_packet_bytes, job.plan, iteration_s
        ),
        real_iteration_s=iteration_s * trial.scaling.slow,
    )


def _compute_drift_s(job: TrialJob, workers: Sequence[RankReport], timed: range) -> float:
    """How much longer than in its profile the slowest rank computed, in the median iteration."""
    spent_s: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * len(workers))
    for number, worker in enumerate(workers):
        for step in worker.timeline.computes:
            if step.phase != "compress":
                spent_s[step.iteration - (step.phase == "forward")][number] += step.end_s - step.start_s
    profiled_s = sum(bucket.forward_s + bucket.backward_s for bucket in job.plan.buckets)
    return statistics.median(max(spent_s[iteration]) for iteration in timed) - profiled_s


class _Sent(NamedTuple):
    source: str
    target: str
    rail: int
    payload_bytes: float
    message_bytes: float


def _sent(trial: Trial, report: TrialReport) -> Iterator[_Sent]:
    for job, ranks in zip(trial.jobs, report.jobs, strict=True):
        totals: defaultdict[tuple[str, tuple[int, ...], int], list[int]] = defaultdict(list)
        for number, rank in enumerate(ranks):
            for span in with_pairs(job.plan, number, rank.timeline.transfers):
                if span.members[0] == number:
                    totals[span.kind, span.members, job.plan.rails.get(span.lane, job.rail)].append(span.bytes)
        if trained := ranks[0].training:
            count, size_bytes = trained.broadcasts
            totals["broadcast", job.plan.workers, job.rail] += [size_bytes, *[0] * count]
        for (kind, members, rail), sizes in totals.items():
            messages = len(sizes) * 4 * len(members) * _STEP_BYTES
            messages += len(job.plan.lanes) * len(job.hosts) * _CONNECTION_BYTES
            for source, target, payload in connections(kind, members):
                size = sum(sizes) * payload / trial.scaling.thin
                yield _Sent(job.hosts[source], job.hosts[target], rail, size, messages)
    for flow, seen in zip(trial.background, report.flows, strict=True):
        size, pings = (0, seen.total_bytes) if flow.kind == "ping" else (seen.total_bytes, 0)
        small_segments = size * _ACK_BYTES / flow.segment_bytes if flow.segment_bytes else 0
        yield _Sent(flow.source, flow.target, flow.rail, size, pings * _PING_BYTES + small_segments)


def _count_bytes(topology: Topology, trial: Trial, report: TrialReport) -> _Bytes:
    least: defaultdict[str, float] = defaultdict(float)
    allowance: defaultdict[str, float] = defaultdict(float)
    packet_bytes = min(int(settings["gso_max_size"]) for settings in report.tcp.values())
    for sent in _sent(trial, report):
        shares = [payload_share(phase.path(*sent[:3])) for _, phase in topology.phases]
        for hop in topology.path(*sent[:3]):
            least[hop.name] += sent.payload_bytes / max(shares)
            allowance[hop.name] += sent.message_bytes + sent.payload_bytes * (1 / min(shares) - 1 / max(shares))
        for hop in topology.path(sent.target, sent.source, sent.rail):
            allowance[hop.name] += sent.message_bytes / 2 + sent.payload_bytes / packet_bytes * _ACK_BYTES
    low, high, unranked, extra_s = [], [], [0.0], [0.0]
    for name, expected in least.items():
        if report.on_real_hosts and name not in report.ports:
            continue
        port = report.ports[name]
        if expected:
            low.append(port.final.sent_bytes / expected)
            high.append(port.final.sent_bytes / (expected + allowance[name]))
            extra_s.append((port.final.sent_bytes - expected) * 8 / port.final.rate_bps)
        queue = make_queue(trial.queue)
        if queue.watches and queue.at in (
            "both",
            "hosts" if name.rpartition("/")[0] in topology.hosts else "switches",
        ):
            stray = port.final.unranked_bytes - port.settled.unranked_bytes - allowance[name]
            unranked.append(stray / max(1, port.final.sent_bytes - port.settled.sent_bytes))
    return _Bytes(min(low, default=1.0), max(high, default=1.0), max(unranked), max(extra_s))
