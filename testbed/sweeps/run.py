"""Run a sweep: store each point as it ends, go on after one that fails, and take up what was left."""

import os
import time
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import SupportsFloat

from testbed.errors import InputError, RunError, TestbedError
from testbed.results.format import Status
from testbed.results.sweep_format import Point, SweepResult
from testbed.spec.units import format_duration
from testbed.spec.workload import Workload
from testbed.sweeps.plan import PathLike, Plan, make_plan
from testbed.sweeps.slurm.dispatch import Dispatcher
from testbed.sweeps.slurm.settings import read_settings

Say = Callable[[str], None]
Value = str | SupportsFloat | os.PathLike[str] | Workload

_ALWAYS_SAID = ("Another emulation", "Starting again", "This machine refuses")


def sweep(
    scenario: PathLike | None = None,
    *,
    predict: bool = False,
    out: PathLike | None = None,
    retry: bool = False,
    slurm: bool = False,
    sbatch: Sequence[str] = (),
    slurm_jobs: int | None = None,
    progress: Say | None = None,
    **axes: Value | Collection[Value] | None,
) -> SweepResult:
    """Compare the policies at every point of a grid, and judge the study's claims.

    Each of `axes` is an option of `compare`, or `ratio`, with one value or several. `ratios` is a number of
    ratios to place around the peak. A measured sweep is stored in `out`, where an earlier run of it is resumed,
    or in a new folder of ./results. With `retry` its untrusted points are measured again. With `predict` the model
    alone answers, and that is stored only if `out` is given. With `slurm` each point is measured on a node of its
    own, in at most `slurm_jobs` jobs at once, and `sbatch` holds options such as "partition=cpu".

    Raises InputError, MachineError or RunError, but not for a point that fails: check `status` and each `trusted`.
    """
    say = progress or (lambda _: None)
    settings = read_settings(slurm=slurm, sbatch=sbatch, slurm_jobs=slurm_jobs, predict=predict)
    plan = make_plan(scenario, axes, predict=predict, out=out, retry=retry)
    if predict and out is None:
        return plan.ledger.result()
    if not predict:
        from testbed.runner.clocks import require_linux

        require_linux()
    with plan.folder:
        # Slurm is asked first: a job that ends in between is then found in one place or the other.
        dispatcher = Dispatcher(plan, settings, say) if settings else None
        plan.take_up()
        if not predict:
            _measure_all(plan, dispatcher, say)
        result = _save(plan)
        _report(plan.folder.path, say)
    return result


def _measure_all(plan: Plan, dispatcher: Dispatcher | None, say: Say) -> None:
    ledger, left = plan.ledger, len(plan.expected)
    for problem in ledger.unreadable:
        say(problem)
    if not left:
        say("No point is left to measure.")
        return
    total, path = len(ledger.points), plan.folder.path
    duration = _rough(sum(seconds for seconds, _ in plan.expected.values()))
    say(
        f"{left} of {total} points to measure, in about {duration}{' of node time' if dispatcher else ''}. "
        f"If it stops, resume it with --out {path}"
    )
    _save(plan, "unfinished")
    try:
        with closing(dispatcher.measure() if dispatcher else _measure_here(plan, say)) as points:
            for count, (done, remark) in enumerate(points, total - left + 1):
                _save(plan, "unfinished")
                say(f"[{count:{len(str(total))}}/{total}] {done.name}: {_news(done)}{remark}")
    except KeyboardInterrupt:
        _save(plan, "interrupted")
        say(f"The points that finished are kept. Resume with the same command and --out {path}")
        raise


def _measure_here(plan: Plan, say: Say) -> Generator[tuple[Point, str], None, None]:
    """Each point as it ends, with the time that is left."""
    from testbed.backends.machine import describe_machine

    if plan.ledger.is_new(describe_machine()):
        say("This machine is unlike the one that measured the earlier points, so its points will be judged apart.")
    left = {point: seconds for point, (seconds, _) in plan.expected.items()}
    # The estimates are for a usual machine, and are corrected by how this one has done so far.
    spent_s = expected_s = 1.0
    for point in list(left):
        began = time.monotonic()
        own_s, done = left.pop(point), _measure(plan, point, say)
        if done.status == "measured":
            spent_s, expected_s = spent_s + time.monotonic() - began, expected_s + own_s
        yield done, f"  {_rough(sum(left.values()) * spent_s / expected_s)} left" if left else ""


def _measure(plan: Plan, point: str, say: Say) -> Point:
    from testbed.sweeps.measure import measure

    overdue = time.monotonic() + 2 * plan.expected[point][0]

    def pass_on(line: str) -> None:
        """A point's own progress is too much, unless it explains a long wait."""
        if line.startswith(_ALWAYS_SAID) or time.monotonic() > overdue:
            say(f"  {line}")

    try:
        result = measure(plan.scenarios[point], plan.folder.next_attempt(point), pass_on)
        return plan.ledger.add(point, result, plan.folder.path)
    except (InputError, RunError) as error:
        return plan.ledger.fail(point, str(error))


def _news(point: Point) -> str:
    if point.status == "failed":
        return f"FAILED: {point.error}"
    doubted = [policy for policy in point.policies if not policy.trusted]
    return f"untrusted ({doubted[0].name}, {doubted[0].doubts[0]})" if doubted else "trusted"


def _rough(seconds: float) -> str:
    return format_duration(round(seconds))


def _save(plan: Plan, status: Status | None = None) -> SweepResult:
    result = plan.ledger.result(status, str(plan.folder.path))
    plan.folder.save_sweep(result)
    return result


def _report(folder: Path, say: Say) -> None:
    from testbed.report.write import write_report  # matplotlib is slow to import

    try:
        say(f"Report: {write_report(folder)}")
    except TestbedError as error:
        say(f"The sweep is stored, but its report is not: {error}")
