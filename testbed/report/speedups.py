"""The figures of speed-up or time against an axis: measured points over predicted curves, under the bounds."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from testbed.analysis.sweep.axes import RATIO, Against
from testbed.analysis.sweep.gains import is_coarse
from testbed.report.looks import Look, Style, nested
from testbed.report.sheet import CROSS, FAINT, MUTED, Sheet, explain_points, key, tick_where_room
from testbed.schema.result import PolicyResult
from testbed.schema.sweep import PointPolicy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BOUND: Style = {"color": MUTED, "linewidth": 0.5, "zorder": 2.2}
_BEYOND: Style = {"label": "beyond the bound", "color": "#f0f2f4", "linewidth": 0, "zorder": 0.4}
_DASH: Style = {"marker": "_", "markersize": 9, "linestyle": ""}
_LONE_BOUND: Style = {"label": "the bound", **_BOUND, **_DASH, "markersize": 16, "markeredgewidth": 0.5}
_LIMIT: Style = {"color": MUTED, "linewidth": 0.7, "linestyle": (0, (6, 2, 1, 2)), "zorder": 1.8}
_LIMITS = {2: "all-reduce's bound", 3: "servers' bound"}
_LOGARITHMIC_FROM = 8
"""The ratio of an axis's largest value to its smallest from which it may be logarithmic."""
_MARKERS_APART, _ALL_MARKED = 0.3, 12
"""How far apart a curve's markers are, as a share of the panel's diagonal, if it has more than so many points."""


class Dot(NamedTuple):
    """One measured speed-up or time."""

    place: float
    value: float
    low: float
    high: float
    """A speed-up's `low` and `high` are from the opposite ends of both times' intervals, or else equal it."""
    trusted: bool


@dataclass(frozen=True, kw_only=True)
class Trend:
    """The predicted and measured speed-ups, or times, of one panel."""

    title: str = ""
    variant: str = ""
    against: Against = RATIO
    places: Sequence[float]
    """Where on the axis the predictions lie, in rising order."""
    predicted_ms: Mapping[str, Sequence[float]]
    """Each policy's time at each place, or NaN where it does not take part."""
    bound_ms: Sequence[float] = ()
    """The least time at each place, or nothing if the closed forms do not bind a measurement."""
    samples: Sequence[tuple[float, Sequence[PolicyResult | PointPolicy]]]
    """The place and the policies of each measured comparison."""
    looks: Mapping[str, Look]
    """The policies that the figure may draw, in the order of its legend."""
    over: str | None
    """The policy that speed-ups are counted from. Without one, the panel is of times."""
    limit: int | None = None
    """The most that any workload can gain at any ratio, if the speed-ups are over serial."""
    own_ratio: float | None = None
    """The scenario's own ratio, if the panel is of a single comparison."""

    @property
    def policies(self) -> list[str]:
        return [name for name in self.looks if name in self.predicted_ms and name != self.over]

    @property
    def joined(self) -> bool:
        """Whether lines join its predictions. Along the rate they must lie close, or they would hide a peak."""
        coarse = self.against.sets_rate and is_coarse(self.places)
        return len(self.places) > 1 and not (self.against.categories or coarse)

    @property
    def logarithmic(self) -> bool:
        """Whether it is of times that lie so far apart that the short ones would be flattened."""
        least, most = self.extent()
        return self.over is None and most >= _LOGARITHMIC_FROM * least

    @property
    def kept_limit(self) -> int | None:
        """The limit leaves delay out, so it is drawn only where the predictions keep it."""
        gains = (gain for name in self.policies for gain in self.predicted(name))
        return self.limit if self.limit and not any(gain > 1.01 * self.limit for gain in gains) else None

    @property
    def bound(self) -> list[float]:
        """The most that this workload can gain."""
        return self._values(self.bound_ms) if self.bound_ms and self.over else []

    def predicted(self, policy: str) -> list[float]:
        return self._values(self.predicted_ms[policy])

    def measured(self, policy: str) -> list[Dot]:
        """The policy's measured points. A speed-up is trusted only if both of its times are."""
        dots = []
        for place, policies in self.samples:
            times = {each.name: each.iteration_ms for each in policies}
            trusted = {policy, self.over or policy} <= {each.name for each in policies if each.trusted}
            if not (own := times.get(policy)):
                continue
            if self.over is None:
                dots.append(Dot(place, own.median, own.low or own.median, own.high or own.median, trusted))
            elif over := times.get(self.over):
                low = high = speedup = over.median / own.median
                if own.low and own.high and over.low is not None and over.high:
                    low, high = over.low / own.high, over.high / own.low
                dots.append(Dot(place, speedup, low, high, trusted))
        return dots

    def extent(self) -> tuple[float, float]:
        """The lowest and the highest value that its panel must show."""
        values = [value for name in self.policies for value in self.predicted(name) if not math.isnan(value)]
        values += [dot.value for name in self.policies for dot in self.measured(name)]
        if self.over is None:
            return min(0.98 * max(values), *values), max(values)
        # The bound leaves delay out, and with much of that it would flatten the curves.
        bound = min(max(self.bound, default=1), 1.5 * max(1.0, *values))
        return min(1.0, *values), max(1.1, *values, bound, self.limit or 0)

    def _values(self, times_ms: Sequence[float]) -> list[float]:
        if self.over is None:
            return list(times_ms)
        return [over / own for over, own in zip(self.predicted_ms[self.over], times_ms, strict=True)]


def draw_trends(sheet: Sheet, trends: Sequence[Trend], columns: int, *, alike: bool) -> None:
    """A panel for each trend. Panels that are `alike` show the same measure, and speed-ups share their axis."""
    against, shared = trends[0].against, alike and trends[0].over is not None
    if sheet.narrow:
        columns = 2 if len(trends) > 3 and not against.categories[2:] else 1
    if len(against.categories) * len(drawn(trends)) > sheet.letters(columns):
        columns = 1
    rows, small = math.ceil(len(trends) / columns), sheet.letters(columns) < 25
    height_in = 1.4 if small else 1.75 if rows > 1 or sheet.narrow else min(2.7, 6.1 / columns)
    panels = sheet.panels(0.45 + rows * height_in, len(trends), columns, grid="y", sharey=shared)
    looks = drawn(trends) if against.categories else nested(drawn(trends), _curves(trends))
    bottoms, tops = zip(*(trend.extent() for trend in trends), strict=True)
    for number, (axes, trend) in enumerate(zip(panels, trends, strict=True)):
        bottom, top = (min(bottoms), max(tops)) if shared else (bottoms[number], tops[number])
        if trend.logarithmic:
            axes.set(yscale="log", ylim=(bottom / 1.2, top * 1.2))
        else:
            axes.set_ylim(bottom - 0.07 * (top - bottom), top + 0.07 * (top - bottom))
        _panel(axes, trend, looks, scale=0.75 if small else 0.9 if sheet.narrow else 1.0)
        if not alike or len(trends) == 1:
            axes.set_ylabel(_measure(sheet, [trend], stacked=True))
        places = [*trend.places, *(place for place, _ in trend.samples)]
        place_axis(sheet, axes, against, places, columns, margin=0.0 if len(places) > _ALL_MARKED else 0.06)
    _titles(sheet, panels, trends, columns)
    if len(trends) == 1:
        panels[0].set_xlabel(sheet.label(against.title, sheet.letters()))
    else:
        sheet.figure.supxlabel(sheet.label(against.title, sheet.letters()))
        if alike:
            sheet.figure.supylabel(_measure(sheet, trends))
    _legend(sheet, trends, looks)


def draw_pooled(sheet: Sheet, trends: Sequence[Trend]) -> None:
    """A panel for each policy, with the points of all series."""
    looks, measured = drawn(trends), any(trend.samples for trend in trends)
    columns, against = min(2 if sheet.narrow else 4, len(looks)), trends[0].against
    height_in = 0.4 + (1.6 if sheet.narrow else 2.0) * math.ceil(len(looks) / columns)
    panels = sheet.panels(height_in, len(looks), columns, grid="y", sharey=True)
    explain_points(panels[0], measured)
    for axes, name in zip(panels, looks, strict=True):
        own = [trend for trend in trends if name in trend.policies]
        if measured:
            _plot_dots(axes, [dot for trend in own for dot in trend.measured(name)], looks[name], 0.7)
        else:
            xs = [place for trend in own for place in trend.places]
            ys = [value for trend in own for value in trend.predicted(name)]
            axes.plot(xs, ys, **looks[name].point(filled=False, scale=0.55))
        axes.set_title(sheet.label(name, sheet.letters(columns)), weight="bold")
        _value_axis(axes, own)
        place_axis(sheet, axes, against, [place for trend in trends for place in trend.places], columns)
    sheet.figure.supxlabel(sheet.label(against.title, sheet.letters()))
    sheet.figure.supylabel(_measure(sheet, trends))
    sheet.legend()


def place_axis(
    sheet: Sheet, axes: "Axes", against: Against, places: Sequence[float], columns: int = 1, margin: float = 0.04
) -> None:
    """Scale and tick the horizontal axis of a panel, which is one of so many in its row."""
    letters = sheet.letters(columns)
    if against.categories:
        names = [sheet.label(name, 20) for name in against.categories]
        apart = max((len(one) + len(other) for one, other in itertools.pairwise(names)), default=0) / 2
        upright = len(names) * (1.05 * apart + 1) > letters
        every = 1 + int(2.2 * len(names) / letters)
        axes.set_xticks(range(0, len(names), every), names[::every], rotation=90 if upright else 0)
        axes.set_xlim(-0.5, len(names) - 0.5)
        axes.tick_params(axis="x", length=0)
        for between in range(1, len(names)):
            axes.axvline(between - 0.5, color=FAINT, linewidth=0.6, zorder=0.5)
        if upright and (cell := axes.get_subplotspec()) and cell.is_first_col():
            sheet.figure.set_figheight(sheet.figure.get_figheight() + 0.06 * max(map(len, names)))
    elif against.places:
        _number_axis(axes, sorted(against.places.values()), places, margin, letters)
    else:
        _ratio_axis(axes, places, min(9, letters // 4), margin)


def _number_axis(
    axes: "Axes", swept: Sequence[float], places: Sequence[float], margin: float, letters: int
) -> None:
    least = min((value for value in swept if value > 0), default=1.0)
    even = len(swept) > 2 and math.isclose(swept[1] - swept[0], swept[-1] - swept[-2])
    if swept[-1] >= _LOGARITHMIC_FROM * least and not even:
        if swept[0] > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=least, linscale=0.5)
    scale = axes.xaxis.get_transform()
    low, high = scale.transform([min(swept[0], *places), max(swept[-1], *places)])
    beyond = max(0.02, margin) * (high - low) or 0.5
    axes.set_xlim(*scale.inverted().transform([low - beyond, high + beyond]))
    tick_where_room(axes, {value: f"{value:.0f}" if value >= 1000 else f"{value:.4g}" for value in swept}, letters)


def _ratio_axis(axes: "Axes", ratios: Sequence[float], ticks: int, margin: float) -> None:
    low, high = math.log2(min(ratios)), math.log2(max(ratios))
    beyond = max(margin * (high - low), (2.2 - high + low) / 2)  # wide enough for two ticks
    low, high = low - beyond, high + beyond
    step = math.ceil((high - low) / ticks)
    powers = [power for power in range(math.ceil(low), math.floor(high) + 1) if power % step == 0]
    axes.set_xscale("log")
    axes.set_xlim(2**low, 2**high)
    axes.set_xticks([2.0**power for power in powers], [f"1/{2**-p}" if p < 0 else str(2**p) for p in powers])
    axes.set_xticks([], minor=True)


def _curves(trends: Sequence[Trend]) -> Iterator[dict[str, list[float]]]:
    """What the policies draw in each panel: their predictions, and apart from those their measured points."""
    for trend in trends:
        scaled = math.log if trend.logarithmic else float
        yield {name: list(map(scaled, trend.predicted(name))) for name in trend.policies}
        dots = {name: {dot.place: dot.value for dot in trend.measured(name)} for name in trend.policies}
        yield {name: [scaled(own.get(place, math.nan)) for place, _ in trend.samples] for name, own in dots.items()}


def _plot_dots(axes: "Axes", dots: Sequence[Dot], look: Look, scale: float) -> None:
    if trusted := [dot for dot in dots if dot.trusted]:
        xs, ys, lows, highs, _ = zip(*trusted, strict=True)
        axes.vlines(xs, lows, highs, color=look.colour, linewidth=0.7, zorder=2.8)
        axes.plot(xs, ys, **look.point(scale=scale))
    if doubted := [dot for dot in dots if not dot.trusted]:
        xs, ys, *_ = zip(*doubted, strict=True)
        axes.plot(xs, ys, **look.point(filled=False, scale=scale))
        axes.plot(xs, ys, **CROSS)


def _panel(axes: "Axes", trend: Trend, looks: Mapping[str, Look], scale: float) -> None:
    places = trend.places
    if (bound := trend.bound) and trend.joined:
        axes.fill_between(places, bound, max(*bound, axes.get_ylim()[1]), **_BEYOND)
        axes.plot(places, bound, **_BOUND)
    elif bound and trend.against.categories:
        axes.hlines(bound, [at - 0.42 for at in places], [at + 0.42 for at in places], label="the bound", **_BOUND)
    elif bound:
        axes.plot(places, bound, **_LONE_BOUND)
    if trend.own_ratio:
        axes.axvline(trend.own_ratio, color=MUTED, linewidth=0.5, zorder=1.6)
        where = axes.get_xaxis_transform()
        axes.text(trend.own_ratio, 1.01, "this scenario", transform=where, ha="center", va="bottom", color=MUTED)
    for name in trend.policies:
        look, turn = looks[name], (list(looks).index(name) + 0.5) / len(looks)
        # Within a category the policies stand side by side, and along a long curve their markers take turns.
        shift = min(0.8, 0.16 * len(looks)) * (turn - 0.5) * bool(trend.against.categories)
        every = (turn * _MARKERS_APART, _MARKERS_APART) if trend.joined and len(places) > _ALL_MARKED else None
        xs, ys = [place + shift for place in places], trend.predicted(name)
        every = None if any(map(math.isnan, ys)) else every
        if trend.joined:
            axes.plot(xs, ys, **look.line)
        if not trend.samples:
            mark = look._replace(rim_pt=0.0) if every else look
            axes.plot(xs, ys, markevery=every, **mark.point(filled=False, scale=scale))
        elif not trend.joined:  # beside measurements, a hollow marker is an untrusted one
            axes.plot(xs, ys, color=look.colour, **{**_DASH, "markersize": 9 + 3 * look.rim_pt})
        _plot_dots(axes, [dot._replace(place=dot.place + shift) for dot in trend.measured(name)], look, scale)
    _value_axis(axes, [trend])


def _value_axis(axes: "Axes", trends: Sequence[Trend]) -> None:
    for limit in sorted({limit for trend in trends if (limit := trend.kept_limit)}):
        axes.axhline(limit, label=_LIMITS[limit], **_LIMIT)
    if axes.get_yscale() == "log":
        low, high = axes.get_ylim()
        axes.locator_params(axis="y", subs=(1, 2, 5) if high < 100 * low else (1,))
        axes.set_yticks([], minor=True)
    else:
        axes.locator_params(axis="y", nbins=5, steps=[1, 2, 2.5, 5, 10])
    axes.yaxis.set_major_formatter("{x:g}×" if trends[0].over else "{x:g}")


def _titles(sheet: Sheet, panels: Sequence["Axes"], trends: Sequence[Trend], columns: int) -> None:
    """Name the panels. Where columns are workloads and rows are settings, each is named once."""
    gridded = len(trends) > columns > 1 and all(
        (trend.title, trend.variant) == (trends[number % columns].title, trends[number - number % columns].variant)
        and len(trend.variant) < 20
        for number, trend in enumerate(trends)
    )
    letters = sheet.letters(columns)
    for number, (axes, trend) in enumerate(zip(panels, trends, strict=True)):
        variant = "" if gridded else trend.variant
        lines = variant.split(", ") if len(variant) > letters else [variant] * bool(variant)
        if trend.title and (number < columns or not gridded):
            axes.set_title(sheet.label(trend.title, int(0.85 * letters)), weight="bold", pad=4 + 9 * len(lines))
        if lines:
            text = "\n".join(sheet.label(line, letters) for line in lines)
            axes.annotate(text, (0, 1), (0, 3), "axes fraction", "offset points", va="bottom", color=MUTED, size=7)
        elif gridded and number % columns == columns - 1:
            text = sheet.label(trend.variant)
            axes.annotate(text, (1, 0.5), (5, 0), "axes fraction", "offset points", rotation=-90, va="center")


def _legend(sheet: Sheet, trends: Sequence[Trend], looks: Mapping[str, Look]) -> None:
    measured, joined = any(trend.samples for trend in trends), any(trend.joined for trend in trends)
    if measured:
        axes = sheet.figure.axes[0]
        explain_points(axes, measured=True)
        axes.plot([], [], color=MUTED, label="predicted", **({"linewidth": 1.1} if joined else _DASH))
    keys = {
        sheet.label(name) + look.remark: key(
            *[look.line] * joined, look.point(filled=measured, scale=1 / (1 + look.rim_pt / 9))
        )
        for name, look in looks.items()
    }
    sheet.legend(keys)


def drawn(trends: Sequence[Trend]) -> dict[str, Look]:
    """The looks of the policies that any of these trends has."""
    found = {name for trend in trends for name in trend.policies}
    return {name: look for trend in trends for name, look in trend.looks.items() if name in found}


def _measure(sheet: Sheet, trends: Sequence[Trend], *, stacked: bool = False) -> str:
    measured = any(trend.samples for trend in trends)
    if not (bases := dict.fromkeys(trend.over for trend in trends if trend.over)):
        return "Iteration time (ms)" if measured else "Predicted time (ms)"
    what = "Speed-up" if measured else "Predicted speed-up"
    over = "over " + " or ".join(sheet.label(name, 20) for name in bases)
    return sheet.stacked(what, over) if stacked and len(what + over) > 22 else f"{what} {over}"
