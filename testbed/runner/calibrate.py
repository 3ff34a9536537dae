"""Measure what this machine costs, with the scenario's own ranks on links too fast to matter."""

import statistics

from testbed.results.format import Calibration
from testbed.runner.lab import Lab
from testbed.runner.trial import Trial
from testbed.schedulers.base import Situation
from testbed.schedulers.serial import Serial
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Choice, Scenario
from testbed.spec.workload import Layer

_UNLIMITED_BPS = 1e12
_SMALL_BYTES = 4096
_LARGE_BYTES_IN_ALL = 64 * 2**20


def calibrate(lab: Lab, scenario: Scenario) -> Calibration:
    hosts = tuple(rank.host for rank in scenario.jobs[0].ranks)
    large = max(_LARGE_BYTES_IN_ALL // len(hosts), 2**22)
    sizes = [large] + [_SMALL_BYTES] * max(2, 64 // len(hosts))
    layers = tuple(Layer(name="probe", bytes=size, forward_ms=0, backward_ms=0) for size in sizes)
    situation = Situation(
        layers=layers, bucket_rule="layer", roles=("worker",) * len(hosts), seconds_per_byte=0, startup_s=0
    )
    trial = Trial(
        plan=Serial.plan(situation, None),
        hosts=hosts,
        queue=Choice(name="fifo"),
        tcp=scenario.tcp,
        scaling=Scaling(),
        warmup=1,
        iterations=4,
        seed=0,
        stall_s=30 + len(hosts),
        rate_bps=_UNLIMITED_BPS,
    )
    timeline = lab.run(trial).ranks[0].timeline
    timed = [span for span in timeline.transfers if span.start_s >= timeline.marks_s[0]]
    small_s = statistics.median(span.end_s - span.start_s for span in timed if span.bytes != large)
    large_s = statistics.median(span.end_s - span.start_s for span in timed if span.bytes == large)
    sent = 2 * (len(hosts) - 1) * large
    # With many ranks, most of the large all-reduce's time is its messages too.
    return Calibration(collective_s=small_s, capacity_bytes_per_s=sent / max(large_s - small_s, large_s / 2))
