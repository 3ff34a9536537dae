"""Measure what this machine costs, with the ranks of the largest job on links too fast to matter.

Measure what all-reduces cost on the emulated links, for the schedulers that plan from that.
"""

import math
import statistics

from testbed.backends.base import Backend
from testbed.runtime.trial import Trial, TrialJob
from testbed.schedulers import links_to_probe
from testbed.schedulers.base import PlanContext
from testbed.schedulers.baselines import Serial
from testbed.schedulers.measuring import PASSES, Probe, fit_curves
from testbed.schema.costs import CostCurve, probe_sizes
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Choice, Scenario
from testbed.schema.workload import Layer
from testbed.simulator.predict import Simulator
from testbed.topology.packets import largest_packet_bytes, may_drop
from testbed.validity.load import timed_transfers

_SMALL_BYTES = 4096
_LARGE_BYTES_IN_ALL = 64 * 2**20


def calibrate(backend: Backend, scenario: Scenario) -> Calibration:
    job = max(scenario.jobs, key=lambda job: len(job.ranks))
    hosts = tuple(rank.host for rank in job.ranks)
    # Where packets are small, each byte takes many times as long.
    large = max(_LARGE_BYTES_IN_ALL // len(hosts), 2**22) // (8 if may_drop(scenario.topology) else 1)
    count, iterations = max(1, 64 // len(hosts)), 4 if len(hosts) <= 16 else 2
    if backend.clock == "virtual":  # which has no noise to average out
        large, count, iterations = large // 8, 1, 1
    sizes = [large] + [_SMALL_BYTES] * count
    layers = tuple(Layer(name="probe", bytes=size, forward_ms=0, backward_ms=0) for size in sizes)
    context = PlanContext(
        layers=layers, bucket_rule="layer", roles=("worker",) * len(hosts), seconds_per_byte=0, alone_s=lambda _: 0
    )
    trial = Trial(
        jobs=(TrialJob(plan=Serial.plan(context, None), hosts=hosts, rail=job.rail),),
        queue=Choice(name="fifo"),
        tcp=scenario.tcp,
        scaling=Scaling(),
        largest_packet_bytes=largest_packet_bytes(scenario.topology, Scaling(), math.inf),
        iterations=iterations,
        work_s=60 + len(hosts) ** 2 / 100,
        stall_s=60 + len(hosts),
        unshaped=True,
    )
    timed = timed_transfers(backend.run(trial).jobs[0][0].timeline)
    small_s = statistics.median(span.end_s - span.start_s for span in timed if span.bytes != large)
    large_s = statistics.median(span.end_s - span.start_s for span in timed if span.bytes == large)
    sent = 2 * (len(hosts) - 1) * large
    # With many ranks, most of the large all-reduce's time is its messages too.
    capacity = sent / max(large_s - small_s, large_s / 2)
    return Calibration(
        collective_s=small_s, capacity_bytes_per_s=capacity, round_trip_s=small_s / (2 * len(hosts) - 2)
    )


def jobs_to_probe(scenario: Scenario) -> list[int]:
    """Costs that the user gave stand. Parameter servers carry no all-reduce to measure."""
    wanted = scenario.costs is None and any(links_to_probe(policy.scheduler) for policy in scenario.policies)
    return [number for number, job in enumerate(scenario.jobs) if wanted and not job.servers]


def probe(
    backend: Backend, scenario: Scenario, number: int, scaling: Scaling, packet_bytes: int
) -> tuple[CostCurve, ...]:
    """The job is alone, and the links are as they begin: all passes are warm-up, which no schedule reaches."""
    job, links = scenario.jobs[number], max(links_to_probe(policy.scheduler) for policy in scenario.policies)
    modelled, sizes = Simulator(scenario).contexts[number].curves[:links], probe_sizes(job.workload.bytes)
    plan = Probe.of(job.workers, sizes, [curve.rail for curve in modelled])
    trial = Trial(
        jobs=(TrialJob(plan=plan, hosts=job.hosts, rail=job.rail),),
        queue=Choice(name="fifo"),
        tcp=scenario.tcp,
        scaling=scaling,
        largest_packet_bytes=packet_bytes,
        warmup=PASSES,
        iterations=0,
        stall_s=60 + job.workers + 100 * scaling.slow * max(curve.pair(sizes[-1]) for curve in modelled),
    )
    return fit_curves(plan, backend.run(trial).jobs[0][0].timeline)
