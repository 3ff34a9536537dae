"""testbed bench"""

from dataclasses import dataclass
from typing import Annotated

import typer

import testbed
from testbed.analysis.split import row_name
from testbed.analysis.store import to_json
from testbed.api import BENCH_SIZES
from testbed.cli import render, shared_links
from testbed.cli.console import say, show, show_table
from testbed.cli.options import PARALLEL, UNTRUSTED, NetworkArguments, flag, with_arguments
from testbed.core.units import format_duration
from testbed.report.words import clock_of


@dataclass(frozen=True, kw_only=True)
class BenchArguments(NetworkArguments):
    collective: Annotated[
        str | None, flag("--collective", "NAME", "all-reduce, all-gather or broadcast (all-reduce).")
    ] = None
    sizes: Annotated[
        list[str] | None, flag("--size", "SIZE", f"Give it once for each size ({', '.join(BENCH_SIZES)}).")
    ] = None
    workload: Annotated[str | None, flag("--workload", "NAME|FILE", "Whose traffic to time, with --parallel.")] = (
        None
    )
    parallel: Annotated[str | None, PARALLEL] = None


@with_arguments
def bench(arguments: BenchArguments) -> None:
    """Time a collective over emulated links, and fit its latency and cost per byte."""
    scenario = arguments.resolve()
    job, sizes = scenario.jobs[0], arguments.sizes or None
    if job.parallel and arguments.collective is None and not sizes:
        subject = f"The traffic of {job.workload.name} on {job.cast}"
    else:
        subject = f"{arguments.collective or 'all-reduce'} on {len(job.ranks)} workers"
    say(f"{subject}, {render.network(scenario.topology)}.")
    result = testbed.bench(scenario, collective=arguments.collective, sizes=sizes, out=arguments.out, progress=say)
    if arguments.json:
        print(to_json(result))
        say(f"Stored in {result.folder}")
    else:
        _show(result)
    if arguments.strict and not all(row.trusted for row in result.rows):
        raise typer.Exit(UNTRUSTED)


def _show(result: testbed.BenchResult) -> None:
    rows = [
        [
            row_name(row),
            f"{row.ms:.4g}",
            render.interval(row.interval_ms),
            f"{row.predicted_ms:.4g}",
            f"{row.algbw_gbit:.4g}",
            f"{row.busbw_gbit:.4g}",
            "yes" if row.trusted else "NO",
        ]
        for row in result.rows
    ]
    show()
    headers = ["size", "ms", "95% interval", "predicted", "algbw Gbit/s", "busbw Gbit/s", "trusted"]
    show_table(headers, rows, numeric=range(6))
    show()
    show(f"Measured on {clock_of(result)}.")
    for row in result.rows:
        if row.doubts:
            show(f"Do not quote {row_name(row)}: {row.doubts[0]}.")
    shared_links.show_drops({row_name(row): row.runs for row in result.rows})
    if fit := result.fit:
        show(
            f"Fit: {format_duration(fit.latency_s)} + {1e9 * fit.seconds_per_byte:.4g} ns per byte, "
            f"which misses by at most {fit.worst_error:.1%}."
            + (
                " To plan and predict from these times, give this folder as --costs."
                if result.collective == "all-reduce"
                else ""
            )
        )
    if result.rows[0].traffic:
        show("To put these bandwidths into the formulas, give this folder to `predict` or `compare` as --costs.")
    show(f"Stored in {result.folder}")
