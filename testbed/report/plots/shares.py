"""Each policy's share of the rival's gain, ordered by what it must know of the model."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MultipleLocator

from testbed.report import words
from testbed.report.plots.looks import Look, key
from testbed.report.plots.sheet import ALARM, FAINT, INK, MUTED, Sheet

_LOWEST, _HIGHEST = -0.5, 1.5
"""A share of a small gain can be any number, and would squeeze the others."""
_POINT: dict[str, Any] = {"marker": "o", "markersize": 4.4, "color": MUTED, "linestyle": ""}
_PREDICTED: dict[str, Any] = {"marker": "v", "markersize": 4.5, "mfc": "white", "mec": INK, "linestyle": ""}
_MEDIAN: dict[str, Any] = {"marker": "|", "markersize": 15, "mew": 1.2, "color": INK, "linestyle": ""}
_BEYOND: dict[str, Any] = {"markersize": 5, "color": INK, "linestyle": "", "clip_on": False}
_GOLDEN = 0.6180339887


class ShareRow(NamedTuple):
    policy: str
    knows: tuple[str, ...]
    shares: Sequence[float]
    """One for a comparison, and one for each point of a sweep. None of them is untrusted."""
    note: str
    interval: tuple[float, float] | None = None
    predicted: float | None = None
    """Beside a measurement."""
    variant: str = ""


def draw_shares(sheet: Sheet, rows: Sequence[ShareRow], looks: Mapping[str, Look], *, measured: bool) -> None:
    ordered = sorted(rows, key=lambda row: (len(row.knows), row.knows))
    groups = [(knows, list(own)) for knows, own in itertools.groupby(ordered, key=lambda row: row.knows)]
    (axes,) = sheet.panels(0.7 + 0.25 * (len(rows) + len(groups)))
    values = [value for row in rows for value in (*row.shares, *(row.interval or ()), row.predicted or 0.0)]
    limits = max(_LOWEST, min(values)) - 0.05, min(_HIGHEST, max(1.0, *values)) + 0.05
    where, at, ticks = axes.get_yaxis_transform(), 0, []
    for knows, own in groups:
        axes.axhspan(at - 0.4, at + 0.4, color=FAINT, linewidth=0, zorder=2.6)
        heading = f"Knows {sheet.label(words.knows(knows), 70)}{'' if knows else ' of the model'}"
        axes.text(0.008, at, heading, transform=where, va="center", weight="bold", size=7.5)
        for row in own:
            at += 1
            label = sheet.label(row.policy, 26) + (f", {sheet.label(row.variant, 20)}" if row.variant else "")
            ticks.append((at, label))
            _row(axes, at, row, looks[row.policy], limits, measured)
            colour = ALARM if "UNTRUSTED" in row.note else INK
            axes.text(1.015, at, row.note, transform=where, va="center", color=colour)
        at += 1
    for share, name, style in ((0, "no gain", "-"), (0.5, "half", "--"), (1, "the rival", "-")):
        axes.axvline(share, color=MUTED, linewidth=0.7, linestyle=style, zorder=1.8)
        axes.text(share, 1.01, name, transform=axes.get_xaxis_transform(), ha="center", va="bottom", color=MUTED)
    axes.set_yticks(*zip(*ticks, strict=True))
    axes.set_ylim(at - 0.4, -0.55)
    axes.set_xlim(*limits)
    axes.xaxis.set_major_locator(MultipleLocator(0.25))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: words.percent(value)))
    axes.set_xlabel(f"{'Share' if measured else 'Predicted share'} of the rival's gain")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)

    entries = [(key(_POINT), "measured") if measured else (key({**_POINT, "mfc": "white"}), "predicted")]
    if any(row.interval for row in rows):
        entries.append((key({"color": INK, "linewidth": 1.0}), "95% interval"))
    if any(row.predicted is not None for row in rows):
        entries.append((key(_PREDICTED), "predicted"))
    if any(len(row.shares) > 1 for row in rows):
        entries.append((key({**_MEDIAN, "markersize": 8}), "median"))
    if not all(limits[0] <= value <= limits[1] for value in values):
        entries.append((key({**_BEYOND, "marker": "4"}), "goes beyond the axis"))
    sheet.legend(entries, columns=5)


def _row(axes: Axes, at: int, row: ShareRow, look: Look, limits: tuple[float, float], measured: bool) -> None:
    if row.interval:
        axes.plot(row.interval, [at, at], color=INK, linewidth=1.0)
    if row.predicted is not None:
        axes.plot(row.predicted, at - 0.34, **_PREDICTED)
    if len(row.shares) > 1:
        spread = [at + 0.6 * (number * _GOLDEN % 1 - 0.5) for number in range(len(row.shares))]
        axes.plot(row.shares, spread, **look.point(filled=measured, scale=0.85 if len(spread) < 100 else 0.5))
        axes.plot(statistics.median(row.shares), at, zorder=5, **_MEDIAN)
    else:
        axes.plot(row.shares, [at] * len(row.shares), **look.point(filled=measured, scale=1.25))
    values = [*row.shares, *(row.interval or ()), row.predicted or 0.0]
    if min(values) < limits[0]:
        axes.plot(limits[0], at, marker="3", **_BEYOND)
    if max(values) > limits[1]:
        axes.plot(limits[1], at, marker="4", **_BEYOND)
