"""Sound evidence that is made without a network, and ways to read and spoil it."""

import functools
from dataclasses import replace

from testbed.runtime.trial import CpuUse, PortReport, RankReport, TrainingReport, Trial, TrialJob, TrialReport
from testbed.schema.queue_tree import Counters, LeafState, TreeState
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.simulator.predict import Simulator
from testbed.validity import judge
from testbed.validity.emulation import EmulatedRun, Load
from tests.support import layers_of, scenario_of

MACHINE = Calibration(collective_s=1e-4, capacity_bytes_per_s=3e9, round_trip_s=5e-5)
LAYERS = layers_of([2_000_000] * 4, forward_ms=5, backward_ms=10)
NOISE = {
    *("cpu_saturated", "cpu_steal", "paused_s", "timers_late"),
    *("capacity_used", "collective_cost", "collectives_busy"),  # the calibration meets the same noise
    *("unranked", "bytes_high"),  # a watcher is late, or TCP takes a stall for a loss
}
"""The checks that a busy machine can fail on the real clock, however right the testbed is."""


def failed(run):
    """The ids of the checks that a judgement, a stored run or the result of `exec` failed."""
    return {check.id for check in run.checks if not check.passed}


def passed(run):
    return {check.id for check in run.checks if check.passed}


def assert_sound_but_for_noise(run, *also_excused):
    assert failed(run) <= NOISE | set(also_excused), run.doubts
    assert bool(run.doubts) == bool(failed(run))
    assert {"wrong_sums", "other_congestion_control"} <= passed(run)


def assert_only_it_fails(check_id, words, sound, spoilt):
    """The check passes in one run. In the other it alone fails, and tells the user these words."""
    before, after = judge(sound), judge(spoilt)
    assert before.doubts == (), before.doubts
    assert check_id in passed(before)
    assert failed(after) == {check_id}, after.doubts
    assert words in after.doubts[0], after.doubts


def port_report(sent_bytes, rate_bps, levels=(0,)):
    """A port whose bytes all went through classes of these levels, and none through the default class."""
    shares = [(0, 0), *((level, sent_bytes // len(levels)) for level in levels)]
    leaves = [LeafState(flow=None, level=level, buffer_bytes=1, sent_bytes=sent, drops=0) for level, sent in shares]
    sizes = {"burst_bytes": 2**17, "quantum_bytes": 2**16, "sent_bytes": sent_bytes, "sent_packets": 1}
    return PortReport(
        settled=Counters(sent_bytes=0, unranked_bytes=0),
        final=TreeState(rate_bps=rate_bps, drops=0, leaves=leaves, **sizes),
        as_asked=True,
        watcher_failure=None,
        peak_backlog_bytes=0,
        mean_backlog_bytes=0,
    )


def links_report(scenario, sent_bytes, rate_bps, levels=(0,), **fields):
    calm = {"jobs": [], "cpu": CpuUse(cores=2, busy=[0.3] * 10, steal=0), "timed_s": 60}
    return TrialReport(
        flows=[],
        ports={port.name: port_report(sent_bytes, rate_bps, levels) for port in scenario.topology.ports},
        wire=None,
        tcp={host: {"gso_max_size": "65536"} for host in scenario.topology.hosts},
        changes_late_s=0,
        **calm | fields,
    )


@functools.cache
def emulated(policy="net-fair", slow=1.0, thin=1.0, **options):
    """A run of two workers that went exactly as simulated. Each port then carries the gradients once."""
    options = {"workers": 2, "rate": "500mbit", **options}
    scenario, scaling = scenario_of(LAYERS, policies=[policy], **options), Scaling(slow=slow, thin=thin)
    (forecast,) = Simulator(scenario).forecast(scenario.policies[0])
    rank = RankReport(
        timeline=forecast.timeline,
        late_s={},
        updates_checked=4,
        congestion_controls=[scenario.tcp.congestion_control],
        lane_order=[0],
        private_bytes=0,
    )
    wire_bytes = round(sum(span.bytes for span in forecast.timeline.transfers) / thin * 1514 / 1448)
    trial = Trial(
        jobs=(TrialJob(plan=forecast.plan, hosts=scenario.jobs[0].hosts),),
        queue=scenario.policies[0].queue,
        tcp=scenario.tcp,
        scaling=scaling,
        warmup=0,
        iterations=len(forecast.timeline.marks_s) - 1,
        stall_s=1,
    )
    report = links_report(scenario, wire_bytes, scaling.rate_bps(500e6), jobs=[[rank, rank]])
    load = Load(scenario, [forecast.plan])
    return EmulatedRun(scenario=scenario, trial=trial, report=report, calibration=MACHINE, load=load)


def trained(run):
    """The same run, as if its ranks had really trained."""
    training = TrainingReport(
        losses=[], losses_at_s=[], digest="same", device="cpu", yielded=True, broadcasts=(0, 0), accuracies=[]
    )
    return changed(changed(run, "report.jobs.0.0.training", training), "report.jobs.0.1.training", training)


def sending(run, factor, port="report.ports.s0/eth1"):
    """The same run, with this many times the bytes through one port."""
    run = changed(run, f"{port}.final.sent_bytes", lambda sent: round(factor * sent))
    return changed(run, f"{port}.final.leaves.1.sent_bytes", lambda sent: round(factor * sent))


def changed(whole, path, value):
    """A copy with another value at this dotted path. A function is applied to the value that was there."""
    if not path:
        return value(whole) if callable(value) else value
    key, _, rest = path.partition(".")
    if isinstance(whole, dict):
        return {**whole, key: changed(whole[key], rest, value)}
    if isinstance(whole, list | tuple):
        return [changed(each, rest, value) if index == int(key) else each for index, each in enumerate(whole)]
    update = {key: changed(getattr(whole, key), rest, value)}
    return whole.model_copy(update=update) if hasattr(whole, "model_copy") else replace(whole, **update)
