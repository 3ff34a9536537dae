"""What capturing does to an all-reduce on the command's links. The command itself may not be run twice."""

from testbed.backends.base import Backend
from testbed.backends.trial import TrialJob
from testbed.results.format import Calibration
from testbed.runner.capturing import with_and_without
from testbed.runner.foreign.order import trial_of
from testbed.schedulers.base import Situation
from testbed.schedulers.serial import Serial
from testbed.spec.scenario import Choice, Scenario
from testbed.spec.workload import Layer

_ITERATIONS, _ITERATION_S, _MOST_BYTES = 7, 0.15, 2**26


def time_change(backend: Backend, scenario: Scenario, calibration: Calibration) -> float:
    """With no compute between the all-reduces, nothing hides a delay of the packets."""
    job = scenario.jobs[0]
    link_bytes_per_s = min(link.goodput_bytes_per_s for link in scenario.topology.links)
    sent_bytes = _ITERATION_S * min(link_bytes_per_s, calibration.capacity_bytes_per_s / len(job.hosts))
    size = min(max(4096, round(sent_bytes / (2 - 2 / len(job.hosts)))), _MOST_BYTES)
    situation = Situation(
        layers=(Layer(name="stand-in", bytes=size, forward_ms=0, backward_ms=0),),
        bucket_rule="layer",
        roles=("worker",) * len(job.hosts),
        seconds_per_byte=0,
        alone_s=lambda _: 0,
    )
    fields = {
        "jobs": (TrialJob(plan=Serial.plan(situation, None), hosts=job.hosts, rail=job.rail),),
        "queue": Choice(name="fifo"),
        "iterations": _ITERATIONS,
        "stall_s": 60 + len(job.hosts),
    }
    return with_and_without(backend, trial_of(scenario).model_copy(update=fields), lambda _: None, steady=True)[1]
