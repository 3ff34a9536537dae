"""Check a run on real hosts as far as the hosts can see, and say what lies beyond that."""

from collections.abc import Iterator, Sequence

from testbed.backends.hosts.survey import Survey, share_a_host
from testbed.core.units import format_rate
from testbed.experiments.calibration import jobs_to_probe
from testbed.queues import make_queue
from testbed.runtime.trial import Trial, TrialReport
from testbed.schedulers import links_to_probe
from testbed.schema.machine import HostsEvidence
from testbed.schema.result import Calibration, Evidence
from testbed.schema.scenario import Policy, Scenario
from testbed.validity import checks
from testbed.validity.checks import Doubt
from testbed.validity.evidence import gather
from testbed.validity.overhead import Load

MAX_RATE_ERROR = 0.2
"""A scheduler that misjudges the link by 10% loses about 5%, and one all-reduce measures it only roughly."""


class Judge:
    def __init__(self, scenario: Scenario, surveys: Sequence[Survey], calibration: Calibration) -> None:
        self._scenario = scenario
        self._surveys = surveys
        self._calibration = calibration
        self._shaped = surveys[0].shaping
        links = [scenario.topology.ports_of(host)[0].link for host in scenario.jobs[0].hosts]
        self._stated_bps = min(link.rate_bps for link in links)
        self.carried_bps = 8 * calibration.capacity_bytes_per_s / len(surveys) / links[0].payload_share

    def check(
        self, policy: Policy, trial: Trial, report: TrialReport, load: Load
    ) -> tuple[HostsEvidence, list[Doubt]]:
        seen, shaped = gather(self._scenario, trial, report, load, self._calibration), self._shaped
        evidence = HostsEvidence(
            **seen.model_dump(include={"cpu_busy", "cpu_saturated", "cpu_steal", "timers_late", "updates_checked"}),
            bytes_low=seen.bytes_low if shaped else None,
            bytes_high=seen.bytes_high if shaped else None,
            unranked=seen.unranked if shaped else None,
            drops=seen.drops if shaped else None,
        )
        return evidence, [
            *_machine_doubts(seen, load.trains),
            *(self._shaped_doubts(seen, trial) if shaped else ()),
            *checks.port_doubts(self._scenario.topology, trial, report),
            *checks.pause_doubts(report),
            *checks.rank_doubts(trial, report),
            *(Doubt(text, "fault") for text in self._faults(policy, trial, report)),
        ]

    def limits(self) -> Iterator[str]:
        surveys, stated = self._surveys, format_rate(self._stated_bps)
        yield f"This ran on {len(surveys)} real hosts. Nothing was emulated or scaled, and TCP was left as it was."
        if self._shaped:
            yield (
                f"Each policy's queue was on the hosts' outgoing interfaces, limited to {stated}, and on no switch."
            )
        else:
            kinds = ", ".join(dict.fromkeys(kind for each in surveys for kind in each.host.qdiscs))
            yield (
                f"Nothing was shaped: the interfaces kept their own qdiscs ({kinds}), and no byte or drop was "
                f"counted. {stated} is only what was stated, and every prediction and bound rests on it."
            )
        yield (
            "Not checked: the switches, their drops and other traffic on them. The scenario's topology and delay "
            "were not imposed, and serve only the plans and predictions."
        )
        yield f"Without the testbed's queues, one large all-reduce ran at {_rough(self.carried_bps)} on each link."
        if len({each.boot for each in surveys}) < len(surveys):
            yield "Some of these hosts are one machine, and shared its cores."
        if not all(each.host.machine.is_like(surveys[0].host.machine) for each in surveys):
            yield "The hosts are unlike each other, and the slowest sets the pace."

    def _shaped_doubts(self, seen: Evidence, trial: Trial) -> Iterator[Doubt]:
        queue = make_queue(trial.queue)
        if seen.bytes_low < checks.MIN_BYTES:
            text = f"an interface counted only {seen.bytes_low:.0%} of the expected bytes"
            yield Doubt(f"{text}: does the route to the other hosts leave by it?", "fault")
        if seen.bytes_high > checks.MAX_BYTES and not (queue.drops_by_design or queue.thresholds_bytes):
            text = f"an interface counted {seen.bytes_high:.0%} of the expected bytes"
            yield Doubt(f"{text}, so it had other traffic or sent much again", "load")
        if seen.unranked > checks.MAX_UNRANKED:
            yield Doubt(f"{seen.unranked:.0%} of an interface's data bypassed its flow classes", "load")
        if seen.drops and not queue.drops_by_design:
            yield Doubt(f"the hosts' queues dropped {seen.drops} packets", "load")

    def _faults(self, policy: Policy, trial: Trial, report: TrialReport) -> Iterator[str]:
        if share_a_host(self._surveys):
            yield "some ranks share a host, so their traffic crossed no link"
        if len({rank.training.digest for rank in report.jobs[0] if rank.training}) > 1:
            yield "the ranks ended with different parameters"
        sorting = [each.host for each in self._surveys if not each.is_fifo]
        if sorting and not self._shaped and len(trial.jobs[0].plan.lanes) > 1:
            kinds = ", ".join(sorting[0].qdiscs)
            yield f"its lanes met {kinds} on {sorting[0].name}, where the policy means a FIFO: use --shape"
        error = self.carried_bps / self._stated_bps - 1
        rates = f"{format_rate(self._stated_bps)}, and the links carried {_rough(self.carried_bps)}"
        if self._shaped and error < -MAX_RATE_ERROR and policy.queue.name != "fifo":
            yield f"its queue is not the bottleneck: it allows {rates}. Lower --rate"
        misjudged = error < -MAX_RATE_ERROR or (error > MAX_RATE_ERROR and not self._shaped)
        measured_costs = self._scenario.costs or (
            jobs_to_probe(self._scenario) and links_to_probe(policy.scheduler)
        )
        if misjudged and policy.role == "application" and not measured_costs:
            yield f"it was planned for {rates}: correct --rate"


def _machine_doubts(seen: Evidence, trains: bool) -> Iterator[Doubt]:
    if seen.cpu_saturated > checks.MAX_SATURATED and not trains:
        yield Doubt(f"a host's CPU was saturated for {seen.cpu_saturated:.0%} of the time", "load")
    if seen.cpu_steal > checks.MAX_STEAL:
        yield Doubt(f"other virtual machines stole {seen.cpu_steal:.0%} of a host's CPU", "steal")
    if seen.timers_late > checks.MAX_LATE:
        yield Doubt(f"a host's compute timers were late by {seen.timers_late:.1%} of an iteration", "load")


def _rough(rate_bps: float) -> str:
    return format_rate(float(f"{rate_bps:.2g}"))
