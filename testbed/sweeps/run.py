"""Run a sweep: store each point as it ends, go on after one that fails, and take up what was left."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import SupportsFloat

from testbed.errors import TestbedError
from testbed.kernel import cache
from testbed.results.format import Status
from testbed.results.statistics import import_scipy
from testbed.results.sweep_format import Point, SweepResult
from testbed.spec.units import format_duration
from testbed.spec.workload import Workload
from testbed.sweeps.ledger import name_clocks
from testbed.sweeps.plan import PathLike, Plan, make_plan
from testbed.sweeps.slurm.dispatch import Dispatcher
from testbed.sweeps.slurm.settings import read_settings

Say = Callable[[str], None]
Value = str | SupportsFloat | os.PathLike[str] | Workload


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
    alone answers, and that is stored only if `out` is given. With `slurm` each point is measured in a job of its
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
            plan.choose_clocks(say, try_here=not settings)
            if settings:
                settings.check(plan.clocks)
            if "virtual" in plan.clocks:
                cache.find()  # without a kernel, stop before anything is stored
            _measure_all(plan, dispatcher, say)
        result = _save(plan)
        _report(plan.folder.path, say)
    return result


def _measure_all(plan: Plan, dispatcher: Dispatcher | None, say: Say) -> None:
    from testbed.sweeps.local import Local  # a predicted sweep should not wait for the runner's imports

    ledger, left = plan.ledger, len(plan.expected)
    for problem in ledger.unreadable:
        say(problem)
    if not left:
        say("No point is left to measure.")
        return
    total, path = len(ledger.points), plan.folder.path
    runner = dispatcher or Local(plan, say)
    duration = format_duration(round(runner.left_s())) + " of all jobs together" * bool(dispatcher)
    say(
        f"{left} of {total} points to measure, in about {duration}, on {name_clocks(plan.clocks)}. "
        f"If it stops, resume it with --out {path}"
    )
    import_scipy()
    _save(plan, "unfinished")
    try:
        with closing(runner.measure()) as points:
            for count, (done, remark) in enumerate(points, total - left + 1):
                _save(plan, "unfinished")
                say(f"[{count:{len(str(total))}}/{total}] {done.name}: {_news(done)}{remark}")
    except KeyboardInterrupt:
        _save(plan, "interrupted")
        say(f"The points that finished are kept. Resume with the same command and --out {path}")
        raise


def _news(point: Point) -> str:
    if point.status == "failed":
        return f"FAILED: {point.error}"
    doubted = [policy for policy in point.policies if not policy.trusted]
    return f"untrusted ({doubted[0].name}, {doubted[0].doubts[0]})" if doubted else "trusted"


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
