"""Sum runs up into each policy's figures and the verdict."""

import statistics
from collections.abc import Sequence

from testbed.results.format import JobResult, PolicyPrediction, PolicyResult, Prediction, Run, Verdict
from testbed.results.statistics import estimate, interval
from testbed.results.verdict import Cast, judge


def summarise(prediction: Prediction, runs: Sequence[Run]) -> tuple[str, tuple[PolicyResult, ...], Verdict]:
    """The policy that speed-ups are counted from, every policy's figures, and the verdict."""
    scenario = prediction.scenario
    base = Cast(scenario.policies).baseline or scenario.policies[0].name
    own = {policy.name: [run for run in runs if run.policy == policy.name] for policy in scenario.policies}
    base_ms = estimate(_repeats(own[base])).value if own[base] else None
    policies = tuple(
        _policy(policy, own[policy.name], scenario.jobs[0].name, scenario.run.repeats, base_ms)
        for policy in prediction.policies
    )
    times = {policy.name: estimate(_repeats(policy.runs)) for policy in policies if policy.trusted}
    buckets = prediction.workload.buckets
    return base, policies, judge(scenario, policies, times, buckets=buckets, repeats=scenario.run.repeats)


def _policy(
    predicted: PolicyPrediction, runs: Sequence[Run], job: str, repeats: int, base_ms: float | None
) -> PolicyResult:
    doubts = [f"repeat {run.repeat}: {doubt}" for run in runs for doubt in run.doubts]
    if len(runs) < repeats:
        doubts.append(f"only {len(runs)} of its {repeats} repeats finished" if runs else "it did not run")
    iteration_ms = interval(_repeats(runs)) if runs else None
    updates_per_s = statistics.median(run.jobs[0].updates_per_s for run in runs) if runs else None
    first = JobResult(
        name=job, predicted_ms=predicted.predicted_ms, iteration_ms=iteration_ms, updates_per_s=updates_per_s
    )
    return PolicyResult(
        **dict(predicted),
        iteration_ms=iteration_ms,
        updates_per_s=updates_per_s,
        speedup=base_ms / iteration_ms.median if base_ms and iteration_ms else None,
        trusted=not doubts,
        doubts=tuple(doubts),
        jobs=(first,),
        runs=tuple(runs),
    )


def _repeats(runs: Sequence[Run]) -> list[tuple[float, ...]]:
    return [run.jobs[0].iterations_ms for run in runs]
