"""The page of one collective, measured at several sizes."""

from collections.abc import Iterator
from functools import partial

from testbed.analysis.split import row_name
from testbed.core.units import format_duration
from testbed.report import words
from testbed.report.page import Block, Cell, Chart, Page, Paragraph, Section, Table
from testbed.report.plots.bench import draw_bench
from testbed.report.sections import method
from testbed.report.sections.trust import Checked, trust
from testbed.report.sections.verdict import ending, untrusted
from testbed.schema.result import BenchResult, BenchRow


def bench_page(result: BenchResult, where: str) -> Page:
    checked = [Checked(row_name(row), row.trusted, row.doubts, row.runs) for row in result.rows]
    discarded = [run for row in result.rows for run in row.discarded]
    job = result.scenario.jobs[0]
    return Page(
        kind=f"Measured collective, on the {result.clock} clock",
        title=f"{f'Traffic of {job.workload.name}' if job.parallel else result.collective} on {job.cast}",
        subtitle=f"{method.network(result.scenario.topology)}.",
        sections=[
            Section("Costs", [*_costs(result)]),
            Section("Times", [*_times(result)] if result.rows else []),
            Section("Trust", [*trust(checked, "Size", discarded, result.clock)]),
            Section("Reproduce", [*method.reproduce(result, where)]),
            Section("Setup", [*method.method(result)]),
        ],
    )


def _costs(result: BenchResult) -> Iterator[Block]:
    yield from ending(result.status, result.error)
    yield from untrusted([row_name(row) for row in result.rows if not row.trusted])
    if fit := result.fit:
        costs = f"{format_duration(fit.latency_s)} + {1e9 * fit.seconds_per_byte:.4g} ns per byte"
        yield Paragraph(f"One {result.collective} takes {costs}.", "answer")
        yield Paragraph(f"That fit of {fit.sizes} trusted sizes misses by at most {fit.worst_error:.1%}.")
    elif result.scenario.jobs[0].parallel:
        yield Paragraph("Each row is one kind of traffic, in all of its groups at once.", "answer")
    else:
        yield Paragraph("There is no fit, which needs two trusted sizes.", "answer")


def _times(result: BenchResult) -> Iterator[Block]:
    caption = "Medians with 95% intervals, in the scenario's own time. Bus bandwidth is as nccl-tests defines it."
    if not result.scenario.jobs[0].parallel:
        yield Chart("bench", caption, partial(draw_bench, result=result))
    headers = ["Size", "Time (ms)", "95% interval", "algbw (Gbit/s)", "busbw (Gbit/s)", "Predicted (ms)", "Scaling"]
    yield Table(headers, [_row(row) for row in result.rows], numeric=range(1, 6))
    if any(row.interval_ms.over == "iterations" for row in result.rows):
        yield Paragraph("With one repeat, intervals are over iterations, and too narrow to publish.", "notice")


def _row(row: BenchRow) -> list[Cell]:
    figures = words.ms(row.ms), words.interval(row.interval_ms), f"{row.algbw_gbit:.4g}", f"{row.busbw_gbit:.4g}"
    marked = [words.figure(text, row.trusted) for text in figures]
    return [row_name(row), *marked, words.ms(row.predicted_ms), str(row.scaling)]
