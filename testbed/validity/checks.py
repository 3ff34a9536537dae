"""Check a run on evidence from the machine, the kernel and the tensors. No check looks at the prediction."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from testbed.queues import make_queue
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.result import Calibration, Evidence
from testbed.schema.scenario import Clock, Scenario
from testbed.schema.topology import Topology
from testbed.topology.packets import may_drop
from testbed.validity.evidence import gather
from testbed.validity.overhead import Bursts, Load

MAX_SATURATED = 0.15
MAX_STEAL = 0.03
MAX_CAPACITY_USED = 0.5
MAX_VIRTUAL_CAPACITY_USED = 0.1
"""A guest's one processor holds up its links, which lose a third to a half of the share that they use."""
MAX_LATE = 0.02
MAX_COMPUTE_DRIFT = 0.1
MAX_COLLECTIVE_COST = 0.05
MAX_COLLECTIVES_BUSY = 0.4
MAX_PACKET_GRAIN = 0.05
MAX_BURSTS = 0.05
MAX_HEADERS = 0.02
MAX_PING_COST = 0.05
MIN_REAL_ITERATION_S = 0.05
MIN_BYTES, MAX_BYTES = 0.99, 1.05
MAX_UNRANKED = 0.1
MAX_STALL, MIN_STALL_S = 0.05, 0.02
MAX_RELAY_LATE, MIN_RELAY_LATE_S = 0.05, 0.001
MAX_CHANGE_LATE = 0.25
MAX_CAPTURE_CHANGE = 0.03


class Doubt(NamedTuple):
    text: str
    cause: Literal["steal", "load", "slow", "thin", "fault"]
    """Steal and load may pass, and any more scaling helps against load. Then come more `slow`, and less `thin`."""


def check(
    scenario: Scenario, trial: Trial, report: TrialReport, load: Load, calibration: Calibration, clock: Clock
) -> tuple[Evidence, list[Doubt]]:
    seen = gather(scenario, trial, report, load, calibration)
    unpaced = load.trains and trial.scaling.slow == 1
    doubts = [
        *(_real_clock_doubts(seen, unpaced) if clock == "real" else ()),
        *pause_doubts(report),
        *_machine_doubts(seen, clock),
        *_training_doubts(seen, report, load, unpaced),
        *_counter_doubts(seen, scenario.topology, trial),
        *port_doubts(scenario.topology, trial, report),
        *_link_doubts(seen, scenario.topology, trial, report),
        *rank_doubts(trial, report),
    ]
    if report.capture and abs(change := report.capture.time_change or 0) > MAX_CAPTURE_CHANGE:
        text = f"iteration time with capture differed by {change:+.1%} from the same run without"
        # Where iterations differ by design, no scaling makes two runs agree.
        doubts.append(Doubt(text, "load" if scenario.steady else "fault"))
    for job, ranks in zip(scenario.jobs, report.jobs, strict=True):
        free = Bursts(scenario.topology, job, ranks[0].timeline).share(trial.scaling, trial.largest_packet_bytes)
        if free > MAX_BURSTS:
            doubts.append(Doubt(f"the shaper's bursts may shorten an iteration by {free:.0%}", "slow"))
    if load.why_not_thin and trial.scaling.thin > 1:
        doubts.append(Doubt(f"thinning changes the physics of {load.why_not_thin}: use --thin 1", "fault"))
    if scenario.cannot_be_slowed and trial.scaling.slow != 1:
        text = f"{trial.tcp.congestion_control} recovers from drops by a clock that --slow does not stretch"
        doubts.append(Doubt(f"{text}: use reno, or rates that run with --slow 1", "fault"))
    return seen, doubts


def _real_clock_doubts(seen: Evidence, unpaced: bool) -> Iterator[Doubt]:
    """What else the machine does cannot reach a virtual clock, whose shapers also need next to no burst."""
    if seen.cpu_saturated > MAX_SATURATED and not unpaced:  # real compute is meant to fill its cores
        yield Doubt(f"the CPU was saturated for {seen.cpu_saturated:.0%} of the time", "load")
    if seen.cpu_steal > MAX_STEAL:
        yield Doubt(f"other virtual machines stole {seen.cpu_steal:.0%} of the CPU", "steal")
    if seen.real_iteration_s < MIN_REAL_ITERATION_S:
        text = f"an iteration really took {1000 * seen.real_iteration_s:.0f} ms, too short for the shaper's bursts"
        yield Doubt(text, "slow")


def pause_doubts(report: TrialReport) -> Iterator[Doubt]:
    if report.paused_s:
        yield Doubt(f"the whole run was paused for {report.paused_s:.0f} s", "steal")


def _machine_doubts(seen: Evidence, clock: Clock) -> Iterator[Doubt]:
    if seen.timers_late > MAX_LATE:
        yield Doubt(f"compute timers were late by {seen.timers_late:.1%} of an iteration", "load")
    if seen.capacity_used > (MAX_CAPACITY_USED if clock == "real" else MAX_VIRTUAL_CAPACITY_USED):
        yield Doubt(f"the links ask for {seen.capacity_used:.0%} of what this CPU can carry", "slow")
    if seen.collective_cost > MAX_COLLECTIVE_COST:
        yield Doubt(f"up to {seen.collective_cost:.0%} of the time is the emulator's cost per collective", "slow")
    if seen.collectives_busy > MAX_COLLECTIVES_BUSY:
        yield Doubt(
            f"handling the collectives may take the machine {seen.collectives_busy:.0%} of the time", "slow"
        )
    if seen.packet_grain > MAX_PACKET_GRAIN:
        text = f"thinned this far, whole packets may delay a lane by {seen.packet_grain:.0%} of an iteration"
        yield Doubt(text, "thin")
    if seen.headers > MAX_HEADERS:
        yield Doubt(f"thinned this far, headers and control messages take {seen.headers:.0%} of the time", "thin")
    if seen.ping_cost > MAX_PING_COST:
        yield Doubt(f"the machine may add {seen.ping_cost:.0%} to a ping's round trip", "slow")


def _training_doubts(seen: Evidence, report: TrialReport, load: Load, unpaced: bool) -> Iterator[Doubt]:
    if unpaced and load.crowding > 1:
        yield Doubt(
            f"{load.crowding:.2g} ranks computed on each core or GPU, and --slow 1 does not pace them", "slow"
        )
    elif abs(seen.compute_drift) > MAX_COMPUTE_DRIFT:
        yield Doubt(f"compute differed from its profile by {seen.compute_drift:+.0%} of an iteration", "load")
    for ranks in report.jobs:
        if ranks[0].training and not ranks[0].training.yielded:
            yield Doubt("the machine was busy, so gloo had to wait for the cores behind compute", "load")
        if len({rank.training.digest for rank in ranks if rank.training}) > 1:
            yield Doubt("the ranks ended with different parameters", "fault")


def _counter_doubts(seen: Evidence, topology: Topology, trial: Trial) -> Iterator[Doubt]:
    if seen.bytes_low < MIN_BYTES:
        yield Doubt(f"a port counted only {seen.bytes_low:.0%} of the expected bytes", "fault")
    if seen.unranked > MAX_UNRANKED:
        yield Doubt(f"{seen.unranked:.0%} of a port's data bypassed its flow classes", "load")
    # Where drops are part of the scenario, so are the bytes that are sent again.
    queue = make_queue(trial.queue)
    if not (may_drop(topology) or queue.drops_by_design):
        # A flow that changes class overtakes its own packets, and TCP sends some again.
        if seen.bytes_high > MAX_BYTES and not (queue.period_s or queue.thresholds_bytes):
            yield Doubt(f"a port counted {seen.bytes_high:.0%} of the expected bytes", "load")
        if seen.drops:
            yield Doubt(f"the queues dropped {seen.drops} packets", "load")


def port_doubts(topology: Topology, trial: Trial, report: TrialReport) -> Iterator[Doubt]:
    faults: defaultdict[str, list[str]] = defaultdict(list)
    for position, name in enumerate(port.name for port in topology.ports):
        if report.on_real_hosts and name not in report.ports:
            continue
        port, fastest_bps = (
            report.ports[name],
            max(phase.ports[position].link.rate_bps for _, phase in topology.phases),
        )
        tree = port.final
        allowed = trial.scaling.rate_bps(fastest_bps) / 8 * report.timed_s * 1.02
        if port.watcher_failure:
            faults[f"the flow watcher failed ({port.watcher_failure})"].append(name)
        if not port.as_asked:
            faults["the queue that was read back is not the one that was set"].append(name)
        if tree.sent_bytes - port.settled.sent_bytes > allowed + tree.burst_bytes + 2 * tree.quantum_bytes:
            faults["traffic left faster than the link's rate"].append(name)
        if sum(leaf.sent_bytes for leaf in tree.leaves) < 0.999 * tree.sent_bytes - 2 * tree.quantum_bytes:
            faults["traffic left outside every class"].append(name)
    for fault, ports in faults.items():
        yield Doubt(f"{fault} at {', '.join(ports[:4])}{' and more' if len(ports) > 4 else ''}", "fault")


def _link_doubts(seen: Evidence, topology: Topology, trial: Trial, report: TrialReport) -> Iterator[Doubt]:
    if report.changes_late_s > MAX_CHANGE_LATE * seen.real_iteration_s:
        yield Doubt(f"a change of the links was {1000 * report.changes_late_s:.0f} ms late", "load")
    if not (wire := report.wire):
        return
    if wire.failure:
        yield Doubt(f"the {wire.method} failed: {wire.failure}", "fault")
    if wire.overflowed:
        yield Doubt(f"the {wire.method} lost {wire.overflowed} packets that it should have carried", "load")
    if wire.late_max_s > max(MAX_STALL * seen.real_iteration_s, MIN_STALL_S):
        yield Doubt(f"the relay stalled for {1000 * wire.late_max_s:.0f} ms", "load")
    delay_s = binding_delay_s(topology) * trial.scaling.slow
    if wire.late_mean_s > max(MAX_RELAY_LATE * delay_s, MIN_RELAY_LATE_S):
        yield Doubt(f"the relay was late by {1000 * wire.late_mean_s:.1f} ms on average", "load")


def binding_delay_s(topology: Topology) -> float:
    """The delay that the relay's lateness is held to. A long one at one time does not excuse it at another."""
    longest_s = [max(link.delay_s for link in phase.links) for _, phase in topology.phases]
    return min(filter(None, longest_s), default=0.0)


def rank_doubts(trial: Trial, report: TrialReport) -> Iterator[Doubt]:
    used = {name for ranks in report.jobs for rank in ranks for name in rank.congestion_controls}
    if used != {trial.tcp.congestion_control}:
        yield Doubt(f"the connections used {sorted(used)}, not {trial.tcp.congestion_control}", "fault")
    for job, ranks in enumerate(report.jobs, 1):
        for number, rank in enumerate(ranks):
            name = f"rank {number}{f' of job {job}' if len(report.jobs) > 1 else ''}"
            if rank.wrong_sums:
                yield Doubt(f"{name} had a wrong sum for {rank.wrong_sums[0]}", "fault")
            elif number in trial.jobs[job - 1].plan.workers and not rank.updates_checked:
                yield Doubt(f"{name} applied no update, so no sum was checked", "fault")
