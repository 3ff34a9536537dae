"""Open a stored result, and refuse one whose parts contradict each other."""

from collections.abc import Iterator
from pathlib import Path

from testbed.analysis.store import RESULT, load
from testbed.core.errors import InputError
from testbed.schema.exec import ExecResult
from testbed.schema.result import BenchResult, PolicyResult, Prediction, Result
from testbed.schema.sweep import SweepResult

Reported = Result | Prediction | BenchResult | SweepResult
"""The kinds of result that have a page."""


def read(path: Path) -> Reported:
    try:
        stored = load(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if isinstance(stored, ExecResult):
        raise InputError(f"{path} is a run of `testbed exec`, which has logs and no report")
    conditions = _sweep(stored) if isinstance(stored, SweepResult) else _single(stored)
    if fault := next((fault for sound, fault in conditions if not sound), None):
        raise InputError(f"{path / RESULT if path.is_dir() else path} is damaged: {fault}")
    return stored


def _single(stored: Result | Prediction | BenchResult) -> Iterator[tuple[bool, str]]:
    """Whether each condition holds, and the fault if it does not. A condition may rely on those before it."""
    yield bool(stored.scenario.topology.links), "its topology has no links"
    if isinstance(stored, BenchResult):
        yield all(min(row.bytes, row.ms, row.predicted_ms) > 0 for row in stored.rows), "a size has no time"
        return
    names, jobs = [policy.name for policy in stored.scenario.policies], len(stored.scenario.jobs)
    yield [policy.name for policy in stored.policies] == names, "its policies are not those of its scenario"
    named = {*stored.verdict.policies, stored.verdict.rival, getattr(stored, "speedup_over", None)}
    yield named <= {*names, None}, "it names a policy that it does not hold"
    times_ms = stored.workload.transfer_ms, stored.closed_forms.optimal_by_layer_ms
    yield min(times_ms) > 0, "its workload takes no time"
    for policy in stored.policies:
        yield policy.predicted_ms > 0, f"{policy.name} is predicted to take no time"
        if isinstance(policy, PolicyResult):
            yield not policy.iteration_ms or policy.iteration_ms.median > 0, f"{policy.name} took no time"
            whole = all(len(run.jobs) == jobs and all(job.iterations_ms for job in run.jobs) for run in policy.runs)
            yield whole and len(policy.jobs) == jobs, f"{policy.name} lacks the times of a job"


def _sweep(sweep: SweepResult) -> Iterator[tuple[bool, str]]:
    held: dict[str, set[str]] = {}
    for point in sweep.points:
        if names := {policy.name for policy in point.policies}:
            named = {point.serial, point.baseline, point.rival} - {None}
            yield named <= names == held.setdefault(point.series, names), f"point {point.id} lacks a policy"
            times_ms = [policy.iteration_ms.median for policy in point.policies if policy.iteration_ms]
            times_ms += [point.bounds.optimal_by_layer_ms, *(policy.predicted_ms for policy in point.policies)]
            times_ms += [job.predicted_ms for policy in point.policies for job in policy.jobs]
            yield min(times_ms) > 0, f"a policy of point {point.id} takes no time"
    jobs = {len(policy.jobs) for point in sweep.points for policy in point.policies}
    yield len(jobs) < 2, "a policy lacks the times of a job"
    yield held.keys() <= {series.name for series in sweep.series}, "a point belongs to no series"
    machines = {None, *range(len(sweep.machines))}
    used = {*(point.machine for point in sweep.points), *(study.machine for study in sweep.studies)}
    yield used <= machines, "it names a machine that it does not hold"
    for series in sweep.series:
        if (curve := series.curve) and series.name in held:
            lists = [curve.ratios, curve.serial_ms, curve.optimal_by_layer_ms, *curve.predicted_ms.values()]
            whole = all(len(each) == len(curve.ratios) and min(each, default=0) > 0 for each in lists)
            yield whole and curve.predicted_ms.keys() == held[series.name], f"the curve of {series.name} has gaps"
