"""What real training achieved: whether the policies computed the same, and how soon each reached its targets."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from testbed.schedulers import traits_of
from testbed.schema.result import Convergence, JobRun, Numerics, Run
from testbed.schema.scenario import Scenario

SMOOTHED_STEPS = 5
ACCURACY_MARGIN = 0.015


def reference_policy(scenario: Scenario) -> str:
    """Name the policy that the others are compared with: stock DDP, or else the first that is lossless."""
    stock = [policy for policy in scenario.policies if traits_of(policy.scheduler).stock_ddp]
    return min(stock or scenario.policies, key=lambda policy: not policy.lossless).name


def numerics(scenario: Scenario, runs: Mapping[str, Sequence[Run]], policy: str) -> Numerics | None:
    """Compare the first job's losses with the reference's, trusted or not. All policies share a repeat's seed."""
    own = {run.repeat: run.jobs[0] for run in runs[policy] if run.jobs[0].losses}
    if not own:
        return None
    reference = reference_policy(scenario)
    pairs = [(own[run.repeat], run.jobs[0]) for run in runs[reference] if run.repeat in own]
    differences = [
        _difference(mine, theirs) for a, b in pairs for mine, theirs in zip(a.losses, b.losses, strict=False)
    ]
    alike = [a.digest == b.digest for a, b in pairs if len(a.losses) == len(b.losses)]
    first = own[min(own)]
    return Numerics(
        first_loss=first.losses[0],
        last_loss=first.losses[-1],
        steps=len(first.losses) - 1,
        reference=reference,
        loss_difference=max(differences) if differences and math.inf not in differences else None,
        same_parameters=all(alike) if alike else None,
    )


def _difference(first: float | None, second: float | None) -> float:
    if first is None or second is None:
        return math.inf
    return abs(first - second) / max(abs(first), abs(second)) if first != second else 0.0


class Point(NamedTuple):
    step: int
    """The number of steps before this point that were not undone."""
    at_s: float
    value: float


def losses(run: JobRun) -> list[Point]:
    """Return the run's loss curve, with NaN for a loss that is not finite."""
    return _kept(run, ((step, math.nan if loss is None else loss) for step, loss in enumerate(run.losses)))


def accuracies(run: JobRun) -> list[Point]:
    return _kept(run, run.accuracies)


def typical_s(times_s: Sequence[float | None]) -> float | None:
    """Return the median time to a target, counting a repeat that never got there as the slowest."""
    median = statistics.median([math.inf if at_s is None else at_s for at_s in times_s] or [math.inf])
    return median if median < math.inf else None


def convergence(scenario: Scenario, runs: Mapping[str, Sequence[Run]], policy: str) -> Convergence | None:
    """Time the first job to its targets. Where the user has set none, it is one that the reference reaches."""
    own = [run.jobs[0] for run in runs[policy] if run.jobs[0].losses]
    if not own:
        return None
    reference = [run.jobs[0] for run in runs[reference_policy(scenario)]]
    loss, accuracy = scenario.run.target_loss, scenario.run.target_accuracy
    if loss is None:
        halfway = (curve[len(curve) // 2].value for curve in map(_smoothed, reference))
        loss = max(filter(math.isfinite, halfway), default=None)
    if accuracy is None:
        finals = (run.accuracies[-1][1] - ACCURACY_MARGIN for run in reference if run.accuracies)
        accuracy = min(finals, default=None)
    common = min(losses(run.jobs[0])[-1].step for each in runs.values() for run in each)
    judged = [run for run in own if run.accuracies]
    return Convergence(
        target_loss=loss,
        loss_reached_s=tuple(
            next((at_s for _, at_s, value in _smoothed(run) if value <= loss), None)
            for run in own
            if loss is not None
        ),
        target_accuracy=accuracy,
        accuracy_reached_s=tuple(
            next((at_s for _, at_s, value in accuracies(run) if value >= accuracy), None)
            for run in judged
            if accuracy is not None
        ),
        last_accuracies=tuple(run.accuracies[-1][1] for run in judged),
        steps=tuple(losses(run)[-1].step for run in own),
        common_steps=common,
        common_accuracies=tuple(
            [value for step, _, value in accuracies(run) if step <= common][-1] for run in judged
        ),
    )


def _kept(run: JobRun, values: Iterable[tuple[int, float]]) -> list[Point]:
    """Steps that were explored and undone are left out, but their time is not."""
    undone = {choice.iteration for choice in run.choices if choice.exploring}
    return [
        Point(step - sum(each < step for each in undone), run.losses_at_s[step], value)
        for step, value in values
        if step not in undone and step < len(run.losses_at_s)
    ]


def _smoothed(run: JobRun) -> list[Point]:
    points = losses(run)
    windows = (points[max(0, end - SMOOTHED_STEPS) : end] for end in range(1, len(points) + 1))
    return [window[-1]._replace(value=sum(point.value for point in window) / len(window)) for window in windows]
