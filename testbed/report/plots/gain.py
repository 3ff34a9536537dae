"""Speed-up against ratio: measured points over predicted curves, under the bounds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from testbed.report.plots.looks import CROSS, Look, key
from testbed.report.plots.sheet import MUTED, WIDTH_IN, Entry, Sheet
from testbed.report.trends import Dot, Trend

RATIO = "Compute time / communication time"
_BOUND: dict[str, Any] = {"color": MUTED, "linewidth": 0.5, "zorder": 2.2}
_DASH: dict[str, Any] = {"marker": "_", "markersize": 9, "linestyle": ""}
_LONE_BOUND: dict[str, Any] = {**_BOUND, **_DASH, "markersize": 16, "markeredgewidth": 0.5}
_BEYOND = "#f0f2f4"
LIMIT: dict[str, Any] = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (6, 2, 1, 2)), "zorder": 1.8}
_POINT: dict[str, Any] = {"marker": "o", "markersize": 4, "color": MUTED, "linestyle": ""}
_NO_KEY: dict[str, Any] = {"linestyle": ""}
LIMITS = {2: "2×: all-reduce's bound", 3: "3×: servers' bound"}


def draw_gain(
    sheet: Sheet, trends: Sequence[Trend], looks: Mapping[str, Look], columns: int, *, alike: bool
) -> None:
    """Panels that are `alike` share their vertical axis."""
    rows = math.ceil(len(trends) / columns)
    height_in = min(2.7, max(1.75 if rows < 4 else 1.45, 0.85 * WIDTH_IN / columns))
    panels = sheet.panels(0.3 + rows * height_in, rows, columns, sharey=alike)
    tops = [_top(trend, looks) for trend in trends]
    bottoms = [min(1.0, *_values(trend, looks)) for trend in trends]
    for number, (axes, trend) in enumerate(zip(panels, trends, strict=False)):
        bottom, top = (min(bottoms), max(tops)) if alike else (bottoms[number], tops[number])
        axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.06 * (top - bottom))
        _panel(axes, trend, looks, scale=1.0 if columns < 4 else 0.8)
        if not alike:
            axes.set_ylabel(measure(sheet, [trend]))
        ratios = [*trend.curve.ratios, *(sample.ratio for sample in trend.samples)]
        ratio_axis(axes, ratios, ticks={1: 9, 2: 9, 3: 7}.get(columns, 4), margin=0.0 if trend.joined else 0.06)
    for axes in panels[len(trends) :]:
        axes.remove()
    _titles(sheet, panels, trends, columns)
    sheet.figure.supxlabel(RATIO)
    if alike:
        sheet.figure.supylabel(measure(sheet, trends))
    _legend(sheet, trends, looks)


def draw_pooled(sheet: Sheet, trends: Sequence[Trend], looks: Mapping[str, Look]) -> None:
    """A panel for each policy, with the points of all series."""
    names = drawn(trends, looks)
    columns = min(4, len(names))
    rows = math.ceil(len(names) / columns)
    panels = sheet.panels(0.3 + 2.0 * rows, rows, columns, sharex=True, sharey=True)
    measured, ratios, doubted = any(trend.samples for trend in trends), [], False
    for number, (axes, name) in enumerate(zip(panels, names, strict=False)):
        own = [trend for trend in trends if name in trend.policies]
        dots = [dot for trend in own for dot in trend.measured(name)]
        doubted |= not all(dot.trusted for dot in dots)
        ratios += (xs := [ratio for trend in own for ratio in trend.curve.ratios])
        if measured:
            plot_dots(axes, dots, looks[name], 0.7)
        else:
            ys = [speedup for trend in own for speedup in trend.predicted(name)]
            axes.plot(xs, ys, **looks[name].point(filled=False, scale=0.55))
        for limit in limits(own):
            axes.axhline(limit, **LIMIT)
        axes.set_title(sheet.label(name, 88 // columns), weight="bold")
        axes.tick_params(labelbottom=number + columns >= len(names))
        _speedup_axis(axes)
    for axes in panels[len(names) :]:
        axes.remove()
    ratio_axis(panels[0], ratios, ticks=4)
    sheet.figure.supxlabel(RATIO)
    sheet.figure.supylabel(measure(sheet, trends))
    entries = [(key(_POINT), "measured") if measured else (key({**_POINT, "mfc": "white"}), "predicted")]
    entries += [(key(CROSS), "untrusted")] * doubted
    sheet.legend(entries + [(key(LIMIT), LIMITS[limit]) for limit in limits(trends)])


def ratio_axis(axes: Axes, ratios: Sequence[float], ticks: int, margin: float = 0.04) -> None:
    low, high = math.log2(min(ratios)), math.log2(max(ratios))
    beyond = max(margin * (high - low), (2.2 - high + low) / 2)  # wide enough for two ticks
    low, high = low - beyond, high + beyond
    step = math.ceil((high - low) / ticks)
    powers = [power for power in range(math.ceil(low), math.floor(high) + 1) if power % step == 0]
    axes.set_xscale("log")
    axes.set_xlim(2**low, 2**high)
    axes.set_xticks([2.0**power for power in powers], [f"1/{2**-p}" if p < 0 else str(2**p) for p in powers])
    axes.xaxis.set_minor_locator(NullLocator())


def plot_dots(axes: Axes, dots: Sequence[Dot], look: Look, scale: float) -> None:
    if trusted := [dot for dot in dots if dot.trusted]:
        xs, ys, lows, highs, _ = zip(*trusted, strict=True)
        axes.vlines(xs, lows, highs, color=look.colour, linewidth=0.7, zorder=2.8)
        axes.plot(xs, ys, **look.point(scale=scale))
    if doubted := [dot for dot in dots if not dot.trusted]:
        xs, ys, *_ = zip(*doubted, strict=True)
        axes.plot(xs, ys, **look.point(filled=False, scale=scale))
        axes.plot(xs, ys, zorder=4, **CROSS)


def _panel(axes: Axes, trend: Trend, looks: Mapping[str, Look], scale: float) -> None:
    ratios = trend.curve.ratios
    if (bound := trend.bound) and trend.joined:
        axes.fill_between(ratios, bound, max(*bound, axes.get_ylim()[1]), color=_BEYOND, linewidth=0, zorder=0.4)
        axes.plot(ratios, bound, **_BOUND)
    elif bound:
        axes.plot(ratios, bound, **_LONE_BOUND)
    if trend.own_ratio:
        axes.axvline(trend.own_ratio, color=MUTED, linewidth=0.5, zorder=1.6)
        where = axes.get_xaxis_transform()
        axes.text(trend.own_ratio, 1.01, "this scenario", transform=where, ha="center", va="bottom", color=MUTED)
    for limit in limits([trend]):
        axes.axhline(limit, **LIMIT)
    for name in drawn([trend], looks):
        axes.plot(ratios, trend.predicted(name), **_predicted(trend, looks[name]))
        plot_dots(axes, trend.measured(name), looks[name], scale)
    _speedup_axis(axes)


def _predicted(trend: Trend, look: Look) -> dict[str, Any]:
    if trend.joined:
        return look.line
    # Beside measurements, a hollow marker is an untrusted one.
    return {**_DASH, "color": look.colour} if trend.samples else look.point(filled=False)


def _speedup_axis(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.grid(axis="y")


def _titles(sheet: Sheet, panels: Sequence[Axes], trends: Sequence[Trend], columns: int) -> None:
    """Where columns are workloads and rows are settings, each is named once."""
    gridded = len(trends) > columns and all(
        (trend.title, trend.variant) == (trends[number % columns].title, trends[number - number % columns].variant)
        and len(trend.variant) < 26
        for number, trend in enumerate(trends)
    )
    for number, (axes, trend) in enumerate(zip(panels, trends, strict=False)):
        beneath = trend.variant and not gridded
        if trend.title and (number < columns or not gridded):
            axes.set_title(sheet.label(trend.title, 88 // columns), weight="bold", pad=13 if beneath else 4)
        if beneath:
            text = sheet.label(trend.variant, 116 // columns)
            axes.annotate(text, (0, 1), (0, 4), "axes fraction", "offset points", color=MUTED, size=7)
        elif gridded and number % columns == columns - 1:
            text = sheet.label(trend.variant)
            axes.annotate(text, (1, 0.5), (5, 0), "axes fraction", "offset points", rotation=-90, va="center")


def _legend(sheet: Sheet, trends: Sequence[Trend], looks: Mapping[str, Look]) -> None:
    names = drawn(trends, looks)
    dots = [dot for trend in trends for name in names for dot in trend.measured(name)]
    joined, apart = ([trend for trend in trends if trend.joined is wanted] for wanted in (True, False))
    policies: list[Entry] = []
    for name in names:
        marks = [looks[name].point(filled=bool(dots))] if dots or apart else []
        line = [looks[name].line] if joined else []
        policies.append((key(*line, *marks), sheet.label(name, 24) + looks[name].remark))
    entries: list[Entry] = [(key(_NO_KEY), "Lines are predicted")] * bool(joined)
    entries += [(key(_NO_KEY), f"{'Dashes' if dots else 'Hollow marks'} are predicted")] * bool(apart)
    if dots:
        entries.append((key(_NO_KEY), "Points are measured"))
    if any(trend.bounded for trend in joined):
        entries.append((Patch(facecolor=_BEYOND, edgecolor=MUTED, linewidth=0.5), "beyond the bound"))
    if any(trend.bounded for trend in apart):
        entries.append((key(_LONE_BOUND), "the bound"))
    entries += [(key(LIMIT), LIMITS[limit]) for limit in limits(trends)]
    if not all(dot.trusted for dot in dots):
        entries.append((key(CROSS), "untrusted"))
    sheet.legend(policies, entries)


def drawn(trends: Sequence[Trend], looks: Mapping[str, Look]) -> list[str]:
    found = {name for trend in trends for name in trend.policies}
    return [name for name in looks if name in found]


def limits(trends: Sequence[Trend]) -> list[int]:
    return sorted({trend.limit for trend in trends if trend.limit})


def _values(trend: Trend, looks: Mapping[str, Look]) -> list[float]:
    names = drawn([trend], looks)
    measured = [dot.speedup for name in names for dot in trend.measured(name)]
    return [1.0, *measured, *(speedup for name in names for speedup in trend.predicted(name))]


def _top(trend: Trend, looks: Mapping[str, Look]) -> float:
    # The bound leaves delay out, and with much of that it would flatten the curves.
    highest = max(_values(trend, looks))
    return max(1.1, highest, min(max(trend.bound, default=1), 1.5 * highest), *limits([trend]))


def measure(sheet: Sheet, trends: Sequence[Trend]) -> str:
    over = " or ".join(sheet.label(name, 20) for name in dict.fromkeys(trend.over for trend in trends))
    return f"{'Speed-up' if any(trend.samples for trend in trends) else 'Predicted speed-up'} over {over}"
