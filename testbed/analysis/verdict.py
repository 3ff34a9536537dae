"""Judge each network policy against the rival. docs/verdict.md gives the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from testbed.analysis.sentences import Findings, narrate, narrate_jobs, narrate_parallel
from testbed.analysis.statistics import Estimate, Saving, saving, share, share_interval, ties
from testbed.schedulers import scheduler_named
from testbed.schedulers.base import Scheduler
from testbed.schema.result import Outcome, PolicyPrediction, PolicyVerdict, Verdict
from testbed.schema.scenario import Choice, Policy, Scenario
from testbed.workloads import workload_of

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
