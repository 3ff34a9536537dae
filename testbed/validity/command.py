"""The evidence and the checks of a user's command under `exec`.

Nothing is scaled, and what the command should have sent is unknown. So these checks ask only whether the machine
carried the traffic that there was. The checks of `network` on ports and links apply as well.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from testbed.collectives.routes import Routes
from testbed.core.units import format_duration
from testbed.runtime.trial import SATURATED
from testbed.schema.exec import ExecEvidence
from testbed.schema.result import Calibration
from testbed.schema.scenario import Scenario
from testbed.validity.check import Check, FaultCheck, Remedy
from testbed.validity.evidence import AnyRun
from testbed.validity.machine import Saturated
from testbed.validity.network import Unranked
from testbed.validity.overhead import CapacityUsed

_OUTER_BYTES = 0.01
"""The share of the bytes at each end that does not count as traffic, since ranks send a little as they start."""


@dataclass(frozen=True, kw_only=True)
class CommandRun(AnyRun):
    finished: bool
    run_s: float
    windows: Sequence[tuple[float, int]]
    """The length of each of the CPU meter's windows, and the bytes that the hosts sent in it."""
    peak_bps: float
    """The peak rate of all hosts together."""

    timed_name = "an all-reduce's time on these links"

    @cached_property
    def traffic(self) -> list[tuple[float, float, bool]]:
        """Each window from the first traffic to the last: its length, its share of bytes, and its saturation."""
        totals = list(itertools.accumulate(sent for _, sent in self.windows))
        low, high = _OUTER_BYTES * totals[-1], (1 - _OUTER_BYTES) * totals[-1]
        return [
            (seconds, sent / totals[-1], busy > SATURATED)
            for (seconds, sent), total, busy in zip(self.windows, totals, self.report.cpu.busy, strict=False)
            if total > low and total - sent < high
        ]

    @property
    def traffic_s(self) -> float:
        return sum(seconds for seconds, _, _ in self.traffic)

    def record(self, figures: Mapping[str, float]) -> ExecEvidence:
        return ExecEvidence.model_validate({key: figures[key] for key in ExecEvidence.model_fields})


class Unfinished(FaultCheck[CommandRun]):
    id, title = "unfinished", "Command not finished"

    def faults(self, run: CommandRun) -> Iterator[str]:
        if not run.finished:
            yield "the command did not finish"


class CommandCapacityUsed(Check[CommandRun]):
    """What a ring at the links' rate asks of the machine, or what the hosts really sent if that was more."""

    id, title = CapacityUsed.id, CapacityUsed.title
    limit, remedy = CapacityUsed.limit, Remedy.NONE
    doubt = "the hosts sent at up to {value:.0%} of this machine's capacity"

    def measure(self, run: CommandRun) -> float:
        peak = run.peak_bps / 8 / run.calibration.capacity_bytes_per_s
        return max(_ring_share(run.scenario, run.calibration), peak)

    def doubts(self, run: CommandRun, value: float) -> Iterable[str]:
        doubt = capacity_doubt(run.scenario, run.calibration)
        return [doubt] if doubt else super().doubts(run, value)


class BriefTraffic(Check[CommandRun]):
    id, title, unit = "traffic_s", "Length of the traffic", "s"
    limit, at_least, remedy = 0.5, True, Remedy.NONE

    def measure(self, run: CommandRun) -> float:
        return run.traffic_s

    def doubts(self, run: CommandRun, value: float) -> Iterable[str]:
        if not any(sent for _, sent in run.windows):
            return ["no traffic crossed the links"]
        return [f"traffic crossed the links for under {format_duration(self.limit)}, too briefly to judge"]


class SaturatedWhileSending(Check[CommandRun]):
    """Only the time of the traffic counts, since a command may fill the cores while it imports."""

    id, title = Saturated.id, Saturated.title
    limit, remedy = Saturated.limit, Saturated.remedy

    def measure(self, run: CommandRun) -> float:
        # By time, ranks that wait for a core to compute on show. By bytes, so do bursts between long pauses.
        by_time = sum(seconds / run.traffic_s for seconds, _, saturated in run.traffic if saturated)
        return max(by_time, sum(share for _, share, saturated in run.traffic if saturated))

    def applies(self, run: CommandRun) -> bool:
        return run.traffic_s >= BriefTraffic.limit

    def doubts(self, run: CommandRun, value: float) -> Iterable[str]:
        ranks, cores = len(run.scenario.jobs[0].hosts), run.report.cpu.cores
        return [
            f"the CPU was saturated during {value:.0%} of the traffic, "
            f"with {ranks} ranks and their links on {cores} core{'s' * (cores != 1)}"
        ]


class UnrankedOverall(Check[CommandRun]):
    """It is taken over all the queue's ports together, since a single one may rightly carry nothing but ACKs."""

    id, title = Unranked.id, Unranked.title
    limit, remedy = Unranked.limit, Remedy.NONE
    doubt = "{value:.0%} of the bytes bypassed the queue's classes, in small packets or on new flows"

    def measure(self, run: CommandRun) -> float:
        trees = [run.report.ports[name].final for name in run.queued_ports]
        return sum(tree.unranked_bytes for tree in trees) / max(1, sum(tree.sent_bytes for tree in trees))


class Unmarked(Check[CommandRun]):
    """In a trial the testbed marks the packets itself. A command has to, and may not."""

    id, title, unit = "marked_levels", "Levels that packets were marked with", "count"
    limit, at_least, remedy = 2, True, Remedy.NONE
    doubt = "no packets were marked apart, so the queue acted as a FIFO"

    def measure(self, run: CommandRun) -> float | None:
        leaves = (leaf for port in run.report.ports.values() for leaf in port.final.leaves[1:])
        return len({leaf.level for leaf in leaves if leaf.sent_bytes}) if run.queue.hint else None


class MissedChange(FaultCheck[CommandRun]):
    """A trial runs on until the schedule has ended. A command ends when it will."""

    id, title = "missed_change", "Command ended before a change"

    def faults(self, run: CommandRun) -> Iterator[str]:
        if missed := [change for change in run.scenario.topology.schedule if change.at_s > run.run_s]:
            yield f"the command ended before the links' change at {format_duration(missed[0].at_s)}"

    def applies(self, run: CommandRun) -> bool:
        return bool(run.scenario.topology.schedule)


class RelayAddsDelay(Check[CommandRun]):
    """No `slow` stretches a short delay here, so the relay's lateness is also held to the delay's own length."""

    id, title = "relay_added", "Relay late, against the delay"
    limit, remedy = 0.1, Remedy.NONE

    def measure(self, run: CommandRun) -> float | None:
        return run.relay.late_mean_s / run.real_delay_s if run.relay and run.real_delay_s else None

    def doubts(self, run: CommandRun, value: float) -> Iterable[str]:
        late, delay = format_duration(value * run.real_delay_s), format_duration(run.real_delay_s)
        return [f"the relay added {late} on average to a link's delay of {delay}"]


def capacity_doubt(scenario: Scenario, calibration: Calibration) -> str | None:
    """Why these links are too fast for this machine, which is known before the command starts."""
    if (used := _ring_share(scenario, calibration)) <= CapacityUsed.limit:
        return None
    easy = f"--rate {carried_rates_bps(scenario, calibration)[1] / 1e6:g}mbit"
    return f"this machine cannot carry the rate, as the links ask for {used:.0%} of its capacity. Try {easy}"


def carried_rates_bps(scenario: Scenario, calibration: Calibration) -> tuple[float, float]:
    """The highest trusted rate of the ranks' links, and an easy one, with all other links in proportion."""
    job = scenario.jobs[0]
    rate_bps = max(scenario.topology.ports_of(host)[job.rail].link.rate_bps for host in job.hosts)
    full_bps = rate_bps / _ring_share(scenario, calibration)
    return _round_down(full_bps * CapacityUsed.limit), _round_down(full_bps * CapacityUsed.aims["real"])


def _ring_share(scenario: Scenario, calibration: Calibration) -> float:
    """The share of the machine's capacity that an all-reduce at the links' speed asks for."""
    job = scenario.jobs[0]
    rings = [Routes(phase, job.hosts, job.rail).ring() for _, phase in scenario.topology.phases]
    bytes_per_s = max(len(job.hosts) * ring.payload / ring.seconds_per_byte for ring in rings)
    return bytes_per_s / calibration.capacity_bytes_per_s


def _round_down(value: float) -> float:
    """The value, cut to two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return value // step * step
