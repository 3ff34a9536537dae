"""A sweep's points one by one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from testbed.core.errors import InputError
from testbed.core.units import format_rate
from testbed.report import words
from testbed.report.page import Badge, Block, Cell, Paragraph, Table
from testbed.report.read import read
from testbed.report.sections import times as one_point
from testbed.report.sections.sweep_shares import point_times_ms
from testbed.report.sections.timelines import timelines
from testbed.schema.result import Result
from testbed.schema.sweep import Point, PointPolicy, SweepResult

_ROWS_UNFOLDED = 15


def closer_look(sweep: SweepResult, points: Sequence[Point]) -> Iterator[Block]:
    """At the trusted point where the rival gains most."""
    gains = [
        (times_ms[point.baseline] / times_ms[point.rival], point.folder, point.name)
        for point in points
        if point.trusted and point.folder and point.baseline and point.rival
        if {point.baseline, point.rival} <= (times_ms := point_times_ms(point, measured=True)).keys()
    ]
    if not gains:
        return
    speedup, folder, name = max(gains)
    yield Paragraph(
        f"Of the wholly trusted points, the rival's speed-up is largest at {name}, with {speedup:.2f}×."
    )
    root = Path(sweep.folder)
    try:
        if not (root / folder).resolve().is_relative_to(root.resolve()):
            raise InputError(f"{folder} lies outside the sweep's folder")
        result = read(root / folder)
    except InputError as error:
        yield Paragraph(f"Its own result cannot be shown: {error}.", "notice")
        return
    if isinstance(result, Result):
        yield one_point.chart(result)
        yield from timelines(result)


def times(sweep: SweepResult) -> Iterator[Block]:
    measured, several = sweep.basis == "measured", sweep.several_machines
    names = list(dict.fromkeys(policy.name for point in sweep.points for policy in point.policies))
    rows = []
    for point in sweep.points:
        own = {policy.name: policy for policy in point.policies}
        machine = [words.NONE if point.machine is None else str(point.machine + 1)] * several
        row: list[Cell] = [point.id, point.series, f"{point.ratio:.3g}", format_rate(point.rate_bps), *machine]
        row += [_time(own.get(name), measured) for name in names]
        rows.append([*row, _state(point)])
    if measured:
        yield Paragraph("Median iteration times in ms, ± half of the 95% interval. points.csv has every figure.")
    else:
        yield Paragraph("Predicted iteration times in ms. points.csv has every figure.")
    headers = ["Point", "Series", "Ratio", "Rate", *["Machine"] * several, *names, "State"]
    folded = f"All {len(rows):,} points" if len(rows) > _ROWS_UNFOLDED else None
    yield Table(headers, rows, numeric=range(2, len(headers) - 1), folded=folded)


def _time(policy: PointPolicy | None, measured: bool) -> Cell:
    if policy and not measured:
        return words.ms(policy.predicted_ms)
    if not (policy and (own := policy.iteration_ms)):
        return words.NONE
    margin = "" if own.high is None else f" ± {own.high - own.median:.{1 if own.median >= 10 else 3}f}"
    return words.figure(words.ms(own.median) + margin, policy.trusted)


def _state(point: Point) -> Cell:
    if point.status == "measured":
        return Badge("trusted" if point.trusted else "untrusted")
    return Badge("failed") if point.status == "failed" else point.status
