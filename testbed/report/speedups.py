"""The figures of speed-up against ratio: measured points over predicted curves, under the bounds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from testbed.analysis.sweep.gains import is_coarse
from testbed.report.sheet import (
    CROSS,
    FAINT,
    INK,
    MUTED,
    WIDTH_IN,
    Look,
    Sheet,
    Style,
    beside,
    explain_points,
    key,
    name_rows,
)
from testbed.schema.result import PolicyResult
from testbed.schema.sweep import Curve, PointPolicy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RATIO = "Compute time / communication time"
_BOUND: Style = {"color": MUTED, "linewidth": 0.5, "zorder": 2.2}
_BEYOND: Style = {"label": "beyond the bound", "color": "#f0f2f4", "linewidth": 0, "zorder": 0.4}
_DASH: Style = {"marker": "_", "markersize": 9, "linestyle": ""}
_LONE_BOUND: Style = {"label": "the bound", **_BOUND, **_DASH, "markersize": 16, "markeredgewidth": 0.5}
_LIMIT: Style = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (6, 2, 1, 2)), "zorder": 1.8}
_LIMITS = {2: "2×: all-reduce's bound", 3: "3×: servers' bound"}
_ROW_PREDICTED: Style = {"label": "predicted", "marker": "|", "ms": 7, "color": INK, "ls": "", "zorder": 2.9}
_ROW_BOUND: Style = {"label": "this workload's bound", "color": MUTED, "linewidth": 1.6}


class Dot(NamedTuple):
    """One measured speed-up."""

    ratio: float
    speedup: float
    low: float
    high: float
    """`low` and `high` are from the opposite ends of both times' intervals, or else equal the speed-up."""
    trusted: bool


@dataclass(frozen=True, kw_only=True)
class Trend:
    """The predicted and measured speed-ups of one panel."""

    title: str = ""
    variant: str = ""
    curve: Curve
    samples: Sequence[tuple[float, Sequence[PolicyResult | PointPolicy]]]
    """The ratio and the policies of each measured comparison."""
    looks: Mapping[str, Look]
    """The policies that the figure may draw, in the order of its legend."""
    over: str
    """The policy that speed-ups are counted from."""
    limit: int | None
    """The most that any workload can gain at any ratio, if the speed-ups are over serial."""
    bounded: bool = True
    """False if the closed forms do not bind a measurement."""
    own_ratio: float | None = None
    """The scenario's own ratio, if the panel is of a single comparison."""

    @property
    def policies(self) -> list[str]:
        return [name for name in self.looks if name in self.curve.predicted_ms and name != self.over]

    @property
    def joined(self) -> bool:
        """Whether its predictions lie close enough together for lines to join them."""
        return len(self.curve.ratios) > 1 and not is_coarse(self.curve.ratios)

    @property
    def bound(self) -> list[float]:
        """The most that this workload can gain."""
        return self._speedups(self.curve.optimal_by_layer_ms) if self.bounded else []

    def predicted(self, policy: str) -> list[float]:
        return self._speedups(self.curve.predicted_ms[policy])

    def measured(self, policy: str) -> list[Dot]:
        """The policy's measured speed-ups. Each is trusted only if both of its times are."""
        dots = []
        for ratio, policies in self.samples:
            times = {each.name: each.iteration_ms for each in policies}
            trusted = {each.name for each in policies if each.trusted}
            if (own := times.get(policy)) and (over := times.get(self.over)):
                low = high = speedup = over.median / own.median
                if own.low and own.high and over.low is not None and over.high:
                    low, high = over.low / own.high, over.high / own.low
                dots.append(Dot(ratio, speedup, low, high, {policy, self.over} <= trusted))
        return dots

    def extent(self) -> tuple[float, float]:
        """The lowest and the highest speed-up that its panel must show."""
        values = [1.0, *(value for name in self.policies for value in self.predicted(name))]
        values += [dot.speedup for name in self.policies for dot in self.measured(name)]
        # The bound leaves delay out, and with much of that it would flatten the curves.
        bound = min(max(self.bound, default=1), 1.5 * max(values))
        return min(values), max(1.1, *values, bound, self.limit or 0)

    def _speedups(self, times_ms: Sequence[float]) -> list[float]:
        return [over / own for over, own in zip(self.curve.predicted_ms[self.over], times_ms, strict=True)]


def draw_gain(sheet: Sheet, trends: Sequence[Trend], columns: int, *, alike: bool) -> None:
    """A panel for each trend. Panels that are `alike` share their vertical axis."""
    rows = math.ceil(len(trends) / columns)
    height_in = min(2.7, max(1.75 if rows < 4 else 1.45, 0.85 * WIDTH_IN / columns))
    panels = sheet.panels(0.3 + rows * height_in, len(trends), columns, grid="y", sharey=alike)
    bottoms, tops = zip(*(trend.extent() for trend in trends), strict=True)
    for number, (axes, trend) in enumerate(zip(panels, trends, strict=True)):
        bottom, top = (min(bottoms), max(tops)) if alike else (bottoms[number], tops[number])
        axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.06 * (top - bottom))
        _panel(axes, trend, scale=1.0 if columns < 4 else 0.8)
        if not alike:
            axes.set_ylabel(_measure(sheet, [trend]))
        ratios = [*trend.curve.ratios, *(ratio for ratio, _ in trend.samples)]
        ratio_axis(axes, ratios, ticks={1: 9, 2: 9, 3: 7}.get(columns, 4), margin=0.0 if trend.joined else 0.06)
    _titles(sheet, panels, trends, columns)
    sheet.figure.supxlabel(RATIO)
    if alike:
        sheet.figure.supylabel(_measure(sheet, trends))
    _legend(sheet, trends)


def draw_pooled(sheet: Sheet, trends: Sequence[Trend]) -> None:
    """A panel for each policy, with the points of all series."""
    looks, measured = _drawn(trends), any(trend.samples for trend in trends)
    columns = min(4, len(looks))
    height_in = 0.3 + 2.0 * math.ceil(len(looks) / columns)
    panels = sheet.panels(height_in, len(looks), columns, grid="y", sharex=True, sharey=True)
    explain_points(panels[0], measured)
    for number, (axes, name) in enumerate(zip(panels, looks, strict=True)):
        own = [trend for trend in trends if name in trend.policies]
        if measured:
            _plot_dots(axes, [dot for trend in own for dot in trend.measured(name)], looks[name], 0.7)
        else:
            xs = [ratio for trend in own for ratio in trend.curve.ratios]
            ys = [speedup for trend in own for speedup in trend.predicted(name)]
            axes.plot(xs, ys, **looks[name].point(filled=False, scale=0.55))
        axes.set_title(sheet.label(name, 88 // columns), weight="bold")
        axes.tick_params(labelbottom=number + columns >= len(looks))
        _speedup_axis(axes, own)
    ratio_axis(panels[0], [ratio for trend in trends for ratio in trend.curve.ratios], ticks=4)
    sheet.figure.supxlabel(RATIO)
    sheet.figure.supylabel(_measure(sheet, trends))
    sheet.legend()


def draw_listed(sheet: Sheet, trends: Sequence[Trend]) -> None:
    """A row for each series, where each has only one ratio and so no curve."""
    looks, measured = _drawn(trends), any(trend.samples for trend in trends)
    (axes,) = sheet.panels(0.6 + len(trends) * max(0.32, 0.11 * len(looks)))
    for row, trend in enumerate(trends):
        axes.axhline(row + 0.5, color=FAINT, linewidth=0.6)
        for bound in trend.bound:
            axes.plot([bound, bound], [row - 0.42, row + 0.42], **_ROW_BOUND)
        for name in trend.policies:
            look, at = looks[name], row - 0.4 + 0.8 * (list(looks).index(name) + 0.5) / len(looks)
            axes.plot(trend.predicted(name), at, **(_ROW_PREDICTED if measured else look.point(filled=False)))
            for dot in trend.measured(name):
                axes.plot(dot.speedup, at, **look.point(filled=dot.trusted))
                if dot.trusted:
                    axes.plot([dot.low, dot.high], [at, at], color=look.colour, linewidth=0.8)
                else:
                    axes.plot(dot.speedup, at, **CROSS)
        beside(axes, row, f"ratio {trend.curve.ratios[0]:.3g}", MUTED)
    axes.axvline(1, color=MUTED, linewidth=0.6)
    for limit in _limits(trends):
        axes.axvline(limit, label=_LIMITS[limit], **_LIMIT)
    names = (", ".join(filter(None, (trend.title, trend.variant))) for trend in trends)
    name_rows(axes, {row: sheet.label(name, 40) for row, name in enumerate(names)})
    axes.set(ylim=(len(trends) - 0.5, -0.5), xlabel=_measure(sheet, trends))
    axes.xaxis.set_major_formatter("{x:g}×")
    keys = {sheet.label(name, 24) + look.remark: key(look.point(filled=measured)) for name, look in looks.items()}
    sheet.legend(keys)


def ratio_axis(axes: "Axes", ratios: Sequence[float], ticks: int, margin: float = 0.04) -> None:
    low, high = math.log2(min(ratios)), math.log2(max(ratios))
    beyond = max(margin * (high - low), (2.2 - high + low) / 2)  # wide enough for two ticks
    low, high = low - beyond, high + beyond
    step = math.ceil((high - low) / ticks)
    powers = [power for power in range(math.ceil(low), math.floor(high) + 1) if power % step == 0]
    axes.set_xscale("log")
    axes.set_xlim(2**low, 2**high)
    axes.set_xticks([2.0**power for power in powers], [f"1/{2**-p}" if p < 0 else str(2**p) for p in powers])
    axes.set_xticks([], minor=True)


def _plot_dots(axes: "Axes", dots: Sequence[Dot], look: Look, scale: float) -> None:
    if trusted := [dot for dot in dots if dot.trusted]:
        xs, ys, lows, highs, _ = zip(*trusted, strict=True)
        axes.vlines(xs, lows, highs, color=look.colour, linewidth=0.7, zorder=2.8)
        axes.plot(xs, ys, **look.point(scale=scale))
    if doubted := [dot for dot in dots if not dot.trusted]:
        xs, ys, *_ = zip(*doubted, strict=True)
        axes.plot(xs, ys, **look.point(filled=False, scale=scale))
        axes.plot(xs, ys, **CROSS)


def _panel(axes: "Axes", trend: Trend, scale: float) -> None:
    ratios = trend.curve.ratios
    if (bound := trend.bound) and trend.joined:
        axes.fill_between(ratios, bound, max(*bound, axes.get_ylim()[1]), **_BEYOND)
        axes.plot(ratios, bound, **_BOUND)
    elif bound:
        axes.plot(ratios, bound, **_LONE_BOUND)
    if trend.own_ratio:
        axes.axvline(trend.own_ratio, color=MUTED, linewidth=0.5, zorder=1.6)
        where = axes.get_xaxis_transform()
        axes.text(trend.own_ratio, 1.01, "this scenario", transform=where, ha="center", va="bottom", color=MUTED)
    for name, look in _drawn([trend]).items():
        # Beside measurements, a hollow marker is an untrusted one.
        lone = {**_DASH, "color": look.colour} if trend.samples else look.point(filled=False)
        axes.plot(ratios, trend.predicted(name), **(look.line if trend.joined else lone))
        _plot_dots(axes, trend.measured(name), look, scale)
    _speedup_axis(axes, [trend])


def _speedup_axis(axes: "Axes", trends: Sequence[Trend]) -> None:
    for limit in _limits(trends):
        axes.axhline(limit, label=_LIMITS[limit], **_LIMIT)
    axes.locator_params(axis="y", nbins=5, steps=[1, 2, 2.5, 5, 10])
    axes.yaxis.set_major_formatter("{x:g}×")


def _titles(sheet: Sheet, panels: Sequence["Axes"], trends: Sequence[Trend], columns: int) -> None:
    """Name the panels. Where columns are workloads and rows are settings, each is named once."""
    gridded = len(trends) > columns and all(
        (trend.title, trend.variant) == (trends[number % columns].title, trends[number - number % columns].variant)
        and len(trend.variant) < 26
        for number, trend in enumerate(trends)
    )
    for number, (axes, trend) in enumerate(zip(panels, trends, strict=True)):
        beneath = trend.variant and not gridded
        if trend.title and (number < columns or not gridded):
            axes.set_title(sheet.label(trend.title, 88 // columns), weight="bold", pad=13 if beneath else 4)
        if beneath:
            text = sheet.label(trend.variant, 116 // columns)
            axes.annotate(text, (0, 1), (0, 4), "axes fraction", "offset points", color=MUTED, size=7)
        elif gridded and number % columns == columns - 1:
            text = sheet.label(trend.variant)
            axes.annotate(text, (1, 0.5), (5, 0), "axes fraction", "offset points", rotation=-90, va="center")


def _legend(sheet: Sheet, trends: Sequence[Trend]) -> None:
    measured = any(trend.measured(name) for trend in trends for name in trend.policies)
    joined, apart = any(trend.joined for trend in trends), not all(trend.joined for trend in trends)
    keys = {}
    for name, look in _drawn(trends).items():
        styles = [look.line] * joined + [look.point(filled=measured)] * (measured or apart)
        keys[sheet.label(name, 24) + look.remark] = key(*styles)
    notes = ["Lines are predicted"] * joined + [f"{'Dashes' if measured else 'Hollow marks'} are predicted"] * apart
    sheet.legend(keys, notes + ["Points are measured"] * measured)


def _drawn(trends: Sequence[Trend]) -> dict[str, Look]:
    found = {name for trend in trends for name in trend.policies}
    return {name: look for trend in trends for name, look in trend.looks.items() if name in found}


def _limits(trends: Sequence[Trend]) -> list[int]:
    return sorted({trend.limit for trend in trends if trend.limit})


def _measure(sheet: Sheet, trends: Sequence[Trend]) -> str:
    over = " or ".join(sheet.label(name, 20) for name in dict.fromkeys(trend.over for trend in trends))
    return f"{'Speed-up' if any(trend.samples for trend in trends) else 'Predicted speed-up'} over {over}"
