"""The evidence that runs leave, as the checks read it.

Every run has the evidence of `AnyRun`. A trial adds that of its ranks, and an emulated trial that of the emulator.
A check names the class that it needs, and so runs wherever that evidence is.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from testbed.collectives import algorithm_of
from testbed.collectives.routes import payload_share
from testbed.queues import make_queue
from testbed.queues.base import Queue
from testbed.runtime.trial import RankReport, TrainingReport, Trial, TrialReport
from testbed.schedulers.base import Plan
from testbed.schema.result import Calibration, Evidence
from testbed.schema.scenario import Clock, Scenario
from testbed.schema.topology import WireReport
from testbed.simulator.predict import iteration_times_s
from testbed.validity.load import Emulation, JobTraffic, Load

# These are allowances for what a port carries beside the payload, from the sizes of gloo's and TCP's messages.
_STEP_BYTES = 1200  # a step of a ring: gloo's header and "ready" messages, their own headers, and ACKs
_CONNECTION_BYTES = 2000
_PING_BYTES = 200
_ACK_BYTES = 100


@dataclass(frozen=True, kw_only=True)
class AnyRun:
    """The evidence of the cores, the ports and the links."""

    scenario: Scenario
    trial: Trial
    report: TrialReport
    calibration: Calibration
    clock: Clock = "real"

    cpu_name: ClassVar[str] = "the CPU"
    """How a doubt speaks of the CPU that was measured."""
    timed_name: ClassVar[str] = "iteration time"
    """How a doubt speaks of the time that was taken with and without a capture."""

    @cached_property
    def queue(self) -> Queue:
        return make_queue(self.trial.queue)

    @cached_property
    def queued_ports(self) -> set[str]:
        """The ports that have the policy's queue. The others are FIFOs."""
        topology = self.scenario.topology
        sides = {port.name: "hosts" if port.node in topology.hosts else "switches" for port in topology.ports}
        return {name for name, side in sides.items() if self.queue.at in ("both", side)}

    def shaped(self, port: str) -> bool:
        """Whether the testbed shaped this port, so that the report must have its counters."""
        return True

    @property
    def expects_drops(self) -> bool:
        return self.scenario.topology.may_drop or self.queue.drops_by_design

    @property
    def real_iteration_s(self) -> float | None:
        """The real time of the fastest job's median iteration, if the iterations are known."""
        return None

    @property
    def relay(self) -> WireReport | None:
        """The relay's report, if a relay made the delay. netem does not tell how late it is."""
        return wire if (wire := self.report.wire) and wire.method == "relay" else None

    @property
    def real_delay_s(self) -> float:
        """The delay that the relay's lateness is held to. A long one at one time does not excuse it at another."""
        longest_s = [max(link.delay_s for link in phase.links) for _, phase in self.scenario.topology.phases]
        return min(filter(None, longest_s), default=0.0) * self.trial.scaling.slow


class JobReport(NamedTuple):
    """What one job's ranks reported."""

    plan: Plan
    ranks: Sequence[RankReport]
    workers: Sequence[RankReport]
    timed: range
    """The numbers of the timed iterations."""
    iteration_s: float
    """The median iteration, in the scenario's time."""

    @property
    def trainers(self) -> list[TrainingReport]:
        """The reports of real training. A replayed job has none."""
        return [rank.training for rank in self.ranks if rank.training]


class Counted(NamedTuple):
    """The worst port's counters, against what the ranks' transfers should have put there."""

    low: float
    """The lowest ratio of a port's bytes to the payload."""
    high: float
    """The highest ratio of a port's bytes to the payload with an allowance for messages."""
    unranked: float
    """The share of timed data that no class of its own carried."""
    extra_s: float
    """The real time that a port spent, in the whole run, on anything but full packets of data."""


@dataclass(frozen=True, kw_only=True)
class TrialRun(AnyRun):
    """A run of the testbed's own ranks, which report their timelines and their sums."""

    load: Load

    @cached_property
    def jobs(self) -> list[JobReport]:
        found = []
        for job, ranks in zip(self.trial.jobs, self.report.jobs, strict=True):
            workers, first = [ranks[rank] for rank in job.plan.workers], self.trial.warmup + job.plan.lead_in
            iteration_s = statistics.median(iteration_times_s([worker.timeline for worker in workers]))
            found.append(
                JobReport(job.plan, ranks, workers, range(first, first + self.trial.iterations), iteration_s)
            )
        return found

    @property
    def ranks(self) -> list[RankReport]:
        return [rank for job in self.jobs for rank in job.ranks]

    @property
    def real_iteration_s(self) -> float:
        return min(job.iteration_s for job in self.jobs) * self.trial.scaling.slow

    @property
    def unpaced(self) -> bool:
        """Whether real training ran as fast as the cores allowed."""
        return self.load.trains and self.trial.scaling.slow == 1

    @cached_property
    def counted(self) -> Counted | None:
        """What the ports counted, or None if none was shaped."""
        return _count(self) if self.report.ports else None

    @property
    def unjudged_figures(self) -> dict[str, float]:
        """The figures that are stored under `evidence` and belong to no check."""
        return {
            "cpu_busy": statistics.mean(self.report.cpu.busy or [0.0]),
            "updates_checked": sum(rank.updates_checked for rank in self.ranks),
            "rank_private_bytes": max(rank.private_bytes for rank in self.ranks),
        }


@dataclass(frozen=True, kw_only=True)
class EmulatedRun(TrialRun):
    """A trial on emulated links, on either clock."""

    @cached_property
    def emulation(self) -> Emulation:
        jobs = [
            JobTraffic(self.scenario.topology, workload, job.plan, job.workers[0].timeline, job.iteration_s)
            for workload, job in zip(self.load.workloads, self.jobs, strict=True)
        ]
        return Emulation(
            scenario=self.scenario,
            load=self.load,
            calibration=self.calibration,
            scaling=self.trial.scaling,
            packet_bytes=self.trial.largest_packet_bytes,
            jobs=jobs,
        )

    def record(self, figures: Mapping[str, float]) -> Evidence:
        known = {**figures, **self.unjudged_figures}
        return Evidence.model_validate({key: known[key] for key in Evidence.model_fields if key in known})


def _count(run: TrialRun) -> Counted:
    topology = run.scenario.topology
    least: defaultdict[str, float] = defaultdict(float)
    allowance: defaultdict[str, float] = defaultdict(float)
    packet_bytes = min(int(settings["gso_max_size"]) for settings in run.report.tcp.values())
    for sent in _sent(run.trial, run.report):
        shares = [payload_share(phase.path(*sent[:3])) for _, phase in topology.phases]
        for hop in topology.path(*sent[:3]):
            least[hop.name] += sent.payload_bytes / max(shares)
            allowance[hop.name] += sent.message_bytes + sent.payload_bytes * (1 / min(shares) - 1 / max(shares))
        for hop in topology.path(sent.target, sent.source, sent.rail):
            allowance[hop.name] += sent.message_bytes / 2 + sent.payload_bytes / packet_bytes * _ACK_BYTES
    low, high, unranked, extra_s = [], [], [0.0], [0.0]
    for name in filter(run.shaped, least):
        settled, final = run.report.ports[name].settled, run.report.ports[name].final
        if expected := least[name]:
            low.append(final.sent_bytes / expected)
            high.append(final.sent_bytes / (expected + allowance[name]))
            extra_s.append((final.sent_bytes - expected) * 8 / final.rate_bps)
        if run.queue.watches and name in run.queued_ports:
            stray = final.unranked_bytes - settled.unranked_bytes - allowance[name]
            unranked.append(stray / max(1, final.sent_bytes - settled.sent_bytes))
    return Counted(min(low, default=1.0), max(high, default=1.0), max(unranked), max(extra_s))


class _Sent(NamedTuple):
    """The real bytes that one host should have sent to another."""

    source: str
    target: str
    rail: int
    payload_bytes: float
    message_bytes: float


def _sent(trial: Trial, report: TrialReport) -> Iterator[_Sent]:
    for job, ranks in zip(trial.jobs, report.jobs, strict=True):
        totals: defaultdict[tuple[str, tuple[int, ...], int], list[int]] = defaultdict(list)
        for number, rank in enumerate(ranks):
            for span in job.plan.messages(number, rank.timeline.transfers):
                if span.members[0] == number:
                    totals[span.kind, span.members, job.plan.rails.get(span.lane, job.rail)].append(span.bytes)
        if trained := ranks[0].training:
            count, size_bytes = trained.broadcasts
            totals["broadcast", job.plan.workers, job.rail] += [size_bytes, *[0] * count]
        for (kind, members, rail), sizes in totals.items():
            messages = len(sizes) * 4 * len(members) * _STEP_BYTES
            messages += len(job.plan.lanes) * len(job.hosts) * _CONNECTION_BYTES
            for source, target, payload in algorithm_of(kind).edges(members):
                size = sum(sizes) * payload / trial.scaling.thin
                yield _Sent(job.hosts[source], job.hosts[target], rail, size, messages)
    for flow, seen in zip(trial.background, report.flows, strict=True):
        size, pings = (0, seen.total_bytes) if flow.kind == "ping" else (seen.total_bytes, 0)
        small_segments = size * _ACK_BYTES / flow.segment_bytes if flow.segment_bytes else 0
        yield _Sent(flow.source, flow.target, flow.rail, size, pings * _PING_BYTES + small_segments)
