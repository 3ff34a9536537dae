"""Measure what this machine costs, with the ranks of the largest job on links too fast to matter."""

import math
import statistics

from testbed.backends.base import Backend
from testbed.backends.trial import Trial, TrialJob
from testbed.results.format import Calibration
from testbed.runner.strain import timed_transfers
from testbed.schedulers.base import Situation
from testbed.schedulers.serial import Serial
from testbed.spec.packets import largest_packet_bytes, may_drop
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Choice, Scenario
from testbed.spec.workload import Layer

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
    situation = Situation(
        layers=layers, bucket_rule="layer", roles=("worker",) * len(hosts), seconds_per_byte=0, alone_s=lambda _: 0
    )
    trial = Trial(
        jobs=(TrialJob(plan=Serial.plan(situation, None), hosts=hosts, rail=job.rail),),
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
