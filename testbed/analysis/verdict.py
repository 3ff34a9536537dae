"""Judge each network policy against the rival. docs/verdict.md gives the rules.

The verdict in plain sentences.

`narrate` tells each network policy's share of the rival's gain. Two kinds of scenario need other sentences: a split
model, whose traffic no rival orders as a whole, and several jobs that share a network.
"""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from testbed.analysis.statistics import TIE, Estimate, Saving, fairness, saving, share, share_interval, ties
from testbed.core.units import format_size
from testbed.schedulers import scheduler_named
from testbed.schedulers.base import Scheduler
from testbed.schema.result import Outcome, PolicyPrediction, PolicyVerdict, Verdict
from testbed.schema.scenario import Choice, Policy, Scenario, Tcp
from testbed.workloads import workload_of

_BOUNDS_PACED_SOCKETS = (6, 16)
"""Earlier kernels do not apply tcp_limit_output_bytes to a socket that paces itself, as one under BBR does."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    baseline: str | None
    rival: str | None
    gain: Saving | None
    gap: str | None
    verdicts: dict[str, PolicyVerdict]
    handoffs: dict[str, str | None]
    """For each policy, the policy that has the same scheduler over FIFO."""
    on_lanes: set[str]
    queue_alone: Sequence[Saving]
    """What each trusted queue under the baseline's scheduler saves."""
    buckets: str
    like_ddp: bool
    """Whether the workload can be cut into DDP's buckets."""
    tcp: Tcp
    repeats: int | None
    """The number of repeats, or None if every time is predicted."""
    kernel: str | None


def narrate(findings: Findings) -> tuple[str, ...]:
    return tuple(_sentences(findings))


def describe_tcp(tcp: Tcp, kernel: str | None) -> str:
    """Describe the TCP settings that were in force, given the release of the kernel that carried the packets."""
    name, backlog = tcp.congestion_control, f"backlog of {format_size(tcp.backlog_bytes)}"
    release = re.match(r"(\d+)\.(\d+)", kernel or "")
    if name != "bbr" or (release and (int(release[1]), int(release[2])) >= _BOUNDS_PACED_SOCKETS):
        return f"{name}, with a {backlog} for each connection"
    if release:
        return f"{name}, to which Linux {release[0]} does not apply the scenario's {backlog}: that takes Linux 6.16"
    return f"{name}, whose {backlog} for each connection is in force only from Linux 6.16 on"


def _sentences(findings: Findings) -> Iterator[str]:
    if (gain := findings.gain) is None:
        yield f"No verdict: {findings.gap}."
        return
    networks = {name: verdict for name, verdict in findings.verdicts.items() if verdict.outcome}
    rival = f"{'In the model, the' if findings.repeats is None else 'The'} rival, {findings.rival},"
    if gain.negligible:
        yield (
            f"Nothing to gain. {rival} saves under {TIE:.0%} of {findings.baseline}'s iteration time "
            f"({gain.value:z.1%}), so there is no gain for the network to share."
        )
    elif gain.negligible is None:
        most = f"a rival may save up to {gain.high:.1%}" if math.isfinite(gain.high) else "that has no interval"
        yield (
            f"Whether there is anything to gain is inconclusive. {rival} saves {gain.value:z.1%} of "
            f"{findings.baseline}'s iteration time, but {most}. More repeats would tell."
        )
    else:
        doubt = f", but its interval reaches below {TIE:.0%}, so there may be nothing to gain" * (gain.low < TIE)
        yield f"{rival} saves {gain.value:.1%} of {findings.baseline}'s iteration time{doubt}."
        for name, verdict in networks.items():
            yield _outcome(name, verdict, findings)
        controls = [
            f"{name} gets {_percent(verdict.share)}"
            for name, verdict in findings.verdicts.items()
            if not verdict.outcome and verdict.share is not None
        ]
        if controls:
            yield f"Of the controls, {' and '.join(controls)}."
        if any(each.value >= TIE and each.low > 0 for each in findings.queue_alone):
            yield "A queue alone gains something here, without any change to the application."
        elif findings.on_lanes & networks.keys():
            yield (
                f"{_queue_alone(findings.queue_alone)} the application must give each bucket its own connection "
                "(a lane), and wait layer by layer in place of a barrier."
            )
    if findings.repeats is None and findings.on_lanes & networks.keys() and not gain.negligible:
        yield "Only a measurement can tell how much of a gain is the queue's, and how much TCP's own sharing."
    if networks:
        yield f"This is with {findings.buckets}." + f" {_with_ddp_buckets(networks)}" * findings.like_ddp
    if findings.repeats == 1:
        yield "With one repeat, the intervals cover only one set of connections, and are too narrow to publish."
    tcp = f" ({describe_tcp(findings.tcp, findings.kernel)})"
    yield f"This covers gloo over TCP{tcp if findings.repeats else ''}. RDMA bypasses tc."


def _queue_alone(savings: Sequence[Saving]) -> str:
    if not savings:
        return "No queue was timed alone. For these shares"
    if all(each.negligible for each in savings):
        return "A queue alone is not enough:"
    return "The noise hides whether a queue alone gains anything. For these shares"


def _outcome(name: str, verdict: PolicyVerdict, findings: Findings) -> str:
    if verdict.share is None:
        return f"{name}: inconclusive, as {verdict.reason}."
    notes = []
    if findings.repeats and verdict.share_low is not None:
        notes.append(f"{_percent(verdict.share_low)} to {_percent(verdict.share_high)}")
    if verdict.share_from_serial is not None:
        notes.append(f"{_percent(verdict.share_from_serial)} counted from serial")
    text = f"{name}: {verdict.outcome}{f', as {verdict.reason}' if verdict.reason else ''}. "
    text += (
        "Without knowing the model it gets "
        if verdict.model_blind
        else "It is not model-blind. With hints it gets "
    )
    text += f"{_percent(verdict.share)} of that gain" + (f" ({'; '.join(notes)})" if notes else "")
    text += ", a tie with the rival." if verdict.ties_with_rival else "."
    if verdict.handoff_ms is not None and verdict.queue_ms is not None:
        text += f" The hand-off ({findings.handoffs[name]}) {_saves(verdict.handoff_ms)}"
        text += f" and the queue {_saves(verdict.queue_ms)}"
        text += ", so the queue adds nothing to TCP's own sharing." if verdict.queue_adds_nothing else "."
    return text


def _with_ddp_buckets(networks: dict[str, PolicyVerdict]) -> str:
    shares = [
        f"{_percent(verdict.predicted_share_25mib)} for {name}"
        for name, verdict in networks.items()
        if verdict.predicted_share_25mib is not None
    ]
    predicted = f"a share of {' and '.join(shares)}" if shares else "nothing to gain"
    return f"With DDP's 25 MiB buckets the model predicts {predicted}."


def _percent(share: float | None) -> str:
    return f"{share:z.0%}"


def _saves(saved_ms: float) -> str:
    return f"{'saves' if saved_ms > -0.05 else 'costs'} {abs(saved_ms):.1f} ms"


NO_CLAIMS = "The study's four claims are about plain data parallelism, so they are not judged on split models."


def narrate_parallel(
    times: Mapping[str, Estimate], baseline: str | None, handoffs: Mapping[str, str | None], *, predicted: bool
) -> Iterator[str]:
    """Compare each network policy directly with the baseline and with its own scheduler over FIFO.

    `times` has the trusted policies, and `handoffs` names each network policy's scheduler over FIFO.
    """
    for name, handoff in handoffs.items():
        others = [other for other in dict.fromkeys((baseline, handoff)) if other and other in times]
        if name in times and others:
            against = " and ".join(_against(times[name], other, times[other]) for other in others)
            yield f"{'In the model, ' * predicted}{name} {against}."


def _against(own: Estimate, name: str, other: Estimate) -> str:
    saved, tied = saving(own, other), ties(own, other)
    if tied:
        return f"ties with {name}"
    noise = " (which may be noise)" * (saved.low <= 0 <= saved.high)
    return f"takes {abs(saved.value):.1%} {'more' if saved.value < 0 else 'less'} time than {name}{noise}"


def narrate_jobs(slowdowns: Mapping[str, Sequence[Estimate]], baseline: str | None) -> Iterator[str]:
    """Tell how the jobs fare under each trusted policy. A slowdown is a job's time over its time alone."""
    means = {name: _mean(values) for name, values in slowdowns.items()}
    for name, mean in means.items():
        text = f"Under {name} the jobs take on average {mean.value:.2f} times their predicted time alone, "
        text += f"with a fairness of {fairness([each.value for each in slowdowns[name]]):.3f}"
        if baseline and baseline in means and name != baseline:
            text += f". {_slowdown_against(mean, means[baseline], baseline)}"
        yield text + "."


def _mean(slowdowns: Sequence[Estimate]) -> Estimate:
    """Average the slowdowns. Jobs that share links do not vary independently, so their errors add up in full."""
    return Estimate(
        statistics.mean(each.value for each in slowdowns),
        statistics.fmean(math.sqrt(each.variance) for each in slowdowns) ** 2,
        min(each.freedom for each in slowdowns),
    )


def _slowdown_against(own: Estimate, other: Estimate, name: str) -> str:
    if tie := ties(own, other):
        return f"That is a tie with {name}"
    if tie is None:
        return f"The noise hides whether that differs from {name}"
    saved = saving(own, other)
    doubt = ", but the noise could account for it" * (saved.low <= 0 <= saved.high)
    return f"That is {abs(saved.value):.0%} {'less' if saved.value > 0 else 'more'} than under {name}{doubt}"


_FIFO = Choice(name="fifo")


@dataclass(frozen=True)
class PolicyRoles:
    """The policies that others are measured against, found by what they do and not by their names."""

    policies: Sequence[Policy]

    def over_fifo(self, scheduler: Choice) -> str | None:
        plain = (policy.name for policy in self.policies if (policy.scheduler, policy.queue) == (scheduler, _FIFO))
        return next(plain, None)

    @property
    def baseline(self) -> str | None:
        return self._yardstick("overlap")

    @property
    def serial(self) -> str | None:
        return self._yardstick("serial")

    @property
    def queue_alone(self) -> set[str]:
        """The policies that put a queue under the baseline's scheduler."""
        return {policy.name for policy in self.judged if _traits(policy).yardstick == "overlap"}

    @property
    def rivals(self) -> list[str]:
        return [policy.name for policy in self.policies if policy.role == "application" and policy.lossless]

    @property
    def judged(self) -> list[Policy]:
        return [policy for policy in self.policies if policy.role in ("network", "control") and policy.lossless]

    def _yardstick(self, which: str) -> str | None:
        schedulers = [policy.scheduler for policy in self.policies if _traits(policy).yardstick == which]
        return self.over_fifo(schedulers[0]) if schedulers else None


def _traits(policy: Policy) -> type[Scheduler]:
    return scheduler_named(policy.scheduler.name)


def cuts_like_ddp(scenario: Scenario) -> bool:
    """Tell whether every job's layers can be cut into about the buckets that DDP would fill with tensors."""
    return all(workload_of(job).like_ddp for job in scenario.jobs)


def judge(
    scenario: Scenario,
    predictions: Sequence[PolicyPrediction],
    times: Mapping[str, Estimate],
    slowdowns: Mapping[str, Sequence[Estimate]],
    *,
    buckets: str,
    repeats: int | None,
    kernel: str | None = None,
) -> Verdict:
    """Give the verdict. `times` is of the first job and `slowdowns` of all jobs, for the trusted policies only.

    `repeats` is None if they are predictions. `kernel` is the release of the Linux that carried the packets.
    """
    policies = scenario.policies
    roles = PolicyRoles(policies)
    gap = _gap(roles, times)
    timed = [name for name in roles.rivals if name in times] or roles.rivals
    rival = min(timed, key=lambda name: times.get(name, Estimate(0)).value, default=None)
    predicted = {policy.name: policy.predicted_ms for policy in predictions}
    like_ddp = cuts_like_ddp(scenario)
    predicted_25mib = {policy.name: policy.predicted_25mib_ms for policy in predictions}
    baseline = times.get(roles.baseline or "")
    savings = {name: saving(own, baseline) for name, own in times.items()} if baseline else {}
    gain = None if gap else _best([savings[name] for name in roles.rivals])
    verdicts = {}
    for policy in roles.judged:
        problem = gap or (None if policy.name in times else "its own run is untrusted or missing")
        if problem or not (gain and rival and baseline):
            verdict = PolicyVerdict(outcome="inconclusive", reason=problem)
        elif gain.negligible is None:
            verdict = PolicyVerdict(outcome="inconclusive", reason="there may be something to gain, or nothing")
        else:
            verdict = _judge(policy, roles, times, baseline, times[rival])
        changes: dict[str, object] = {
            "model_blind": not policy.knows,
            "predicted_share": _predicted_share(policy.name, roles, predicted),
            "predicted_share_25mib": _predicted_share(policy.name, roles, predicted_25mib) if like_ddp else None,
        }
        if repeats is None:  # the model cannot tell TCP's own sharing from a fair queue
            changes.update(handoff_ms=None, queue_ms=None, queue_adds_nothing=None)
        if policy.role == "control":
            changes.update(outcome=None, reason=None)
        verdicts[policy.name] = verdict.model_copy(update=changes)
    findings = Findings(
        baseline=roles.baseline,
        rival=rival,
        gain=gain,
        gap=gap,
        verdicts=verdicts,
        handoffs={policy.name: roles.over_fifo(policy.scheduler) for policy in roles.judged},
        on_lanes={policy.name for policy in policies if _traits(policy).lane_per_bucket},
        queue_alone=[savings[name] for name in roles.queue_alone if name in savings],
        buckets=buckets,
        like_ddp=like_ddp,
        tcp=scenario.tcp,
        repeats=repeats,
        kernel=kernel,
    )
    sentences = narrate(findings)
    if workload_of(scenario.jobs[0]).in_groups:
        queued = {name: handoff for name, handoff in findings.handoffs.items() if verdicts[name].outcome}
        direct = tuple(narrate_parallel(times, roles.baseline, queued, predicted=repeats is None))
        sentences = (*direct, *sentences) if roles.rivals or not direct else direct
    if len(scenario.jobs) > 1:
        first = f"The shares are those of the first job, {scenario.jobs[0].name}."
        about_jobs = tuple(narrate_jobs(slowdowns, roles.baseline))
        sentences = (
            (*about_jobs, first, *sentences)
            if roles.rivals
            else about_jobs or ("No verdict: no policy is trusted.",)
        )
    return Verdict(rival=rival, rival_gain=gain.value if gain else None, policies=verdicts, sentences=sentences)


def _best(savings: Sequence[Saving]) -> Saving:
    """Return the best saving. A rival that seems slower may still save more, if its time is less certain."""
    return max(savings)._replace(high=max(each.high for each in savings))


def _gap(roles: PolicyRoles, times: Mapping[str, Estimate]) -> str | None:
    """Name what keeps every policy from an outcome, if anything does."""
    if roles.baseline is None:
        return "the baseline, overlap, is not among the policies"
    if not roles.rivals:
        return "no rival, such as app-priority, is among the policies"
    # Without every rival's time, the fastest is not known.
    if absent := [name for name in (roles.baseline, *roles.rivals) if name not in times]:
        return f"{' and '.join(absent)} {'is' if len(absent) == 1 else 'are'} untrusted or missing"
    return None


def _judge(
    policy: Policy, roles: PolicyRoles, times: Mapping[str, Estimate], baseline: Estimate, rival: Estimate
) -> PolicyVerdict:
    own = times[policy.name]
    part = share(baseline.value, own.value, rival.value)
    if part is None:
        return PolicyVerdict(outcome="nothing-to-gain")
    low, high = share_interval(baseline, own, rival) or (None, None)
    outcome: Outcome = "supported" if part > 0.5 else "refuted"
    reason = None
    if low is None or high is None:
        outcome, reason = "inconclusive", "there are too few repeats to bound its share"
    elif low <= 0.5 <= high:
        outcome, reason = "inconclusive", "its interval spans one half"
    serial = times.get(roles.serial or "")
    handoff = times.get(roles.over_fifo(policy.scheduler) or "")
    return PolicyVerdict(
        outcome=outcome,
        reason=reason,
        share=part,
        share_low=low,
        share_high=high,
        share_from_serial=share(serial.value, own.value, rival.value) if serial else None,
        ties_with_rival=ties(own, rival),
        handoff_ms=baseline.value - handoff.value if handoff else None,
        queue_ms=handoff.value - own.value if handoff else None,
        queue_adds_nothing=saving(own, handoff).negligible if handoff else None,
    )


def _predicted_share(name: str, roles: PolicyRoles, predicted_ms: Mapping[str, float]) -> float | None:
    if roles.baseline is None or not roles.rivals:
        return None
    rival_ms = min(predicted_ms[rival] for rival in roles.rivals)
    return share(predicted_ms[roles.baseline], predicted_ms[name], rival_ms)
