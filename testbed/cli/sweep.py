"""testbed sweep"""

from typing import Any

import typer

from testbed.cli.console import say
from testbed.cli.options import UNTRUSTED
from testbed.cli.sweep_options import SweepArguments, with_axes
from testbed.core.errors import RunError


@with_axes
def sweep(arguments: SweepArguments, axes: dict[str, Any]) -> None:
    """Compare the policies over a grid of settings, and judge the study's claims.

    Repeat a flag, or separate its values by commas, to make it an axis. All policies meet at every point.
    """
    from testbed.analysis.store import to_json
    from testbed.cli import sweep_render  # the other commands should not wait for these imports
    from testbed.experiments.sweep import run
    from testbed.experiments.sweep.plan import make_plan
    from testbed.experiments.sweep.slurm import read_settings

    how: Any = {"predict": arguments.predict, "out": arguments.out, "retry": arguments.retry}
    cluster: Any = {"slurm": arguments.slurm, "sbatch": arguments.sbatch or (), "slurm_jobs": arguments.slurm_jobs}
    if arguments.dry_run:
        settings = read_settings(predict=arguments.predict, **cluster)
        plan = make_plan(arguments.scenario, axes, **how)
        plan.take_up()
        if not arguments.predict:
            plan.choose_clocks(say, try_here=False)
        if settings:
            settings.check(plan.clocks)
        sweep_render.show_plan(plan, as_json=arguments.json)
        return
    result = run.sweep(arguments.scenario, progress=say, **how, **cluster, **axes)
    if arguments.json:
        print(to_json(result))
        if result.folder:
            say(f"Stored in {result.folder}")
    else:
        sweep_render.show_sweep(result)
    if failed := sum(point.status == "failed" for point in result.points):
        again = "" if arguments.predict else f". To try them again, give the same command and --out {result.folder}"
        raise RunError(f"{failed} of {len(result.points)} points failed{again}")
    if arguments.strict and any(point.trusted is False for point in result.points):
        raise typer.Exit(UNTRUSTED)
