"""Speed-ups with a row for each series, where each has only one ratio and so no curve."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import FuncFormatter

from testbed.report.plots.gain import LIMIT, LIMITS, drawn, limits, measure
from testbed.report.plots.looks import CROSS, Look, key
from testbed.report.plots.sheet import FAINT, INK, MUTED, Entry, Sheet
from testbed.report.trends import Trend

_PREDICTED: dict[str, Any] = {"marker": "|", "markersize": 7, "color": INK, "linestyle": "", "zorder": 2.9}
_BOUND: dict[str, Any] = {"color": MUTED, "linewidth": 1.6}


def draw_listed(sheet: Sheet, trends: Sequence[Trend], looks: Mapping[str, Look]) -> None:
    names, measured = drawn(trends, looks), any(trend.samples for trend in trends)
    (axes,) = sheet.panels(0.6 + len(trends) * max(0.32, 0.11 * len(names)))
    doubted = False
    for row, trend in enumerate(trends):
        axes.axhline(row + 0.5, color=FAINT, linewidth=0.6)
        for bound in trend.bound:
            axes.plot([bound, bound], [row - 0.42, row + 0.42], **_BOUND)
        for name in drawn([trend], looks):
            at = row - 0.4 + 0.8 * (names.index(name) + 0.5) / len(names)
            axes.plot(trend.predicted(name), at, **(_PREDICTED if measured else looks[name].point(filled=False)))
            for dot in trend.measured(name):
                axes.plot(dot.speedup, at, **looks[name].point(filled=dot.trusted))
                if dot.trusted:
                    axes.plot([dot.low, dot.high], [at, at], color=looks[name].colour, linewidth=0.8)
                else:
                    axes.plot(dot.speedup, at, zorder=4, **CROSS)
                    doubted = True
        text = f"ratio {trend.curve.ratios[0]:.3g}"
        axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", color=MUTED)
    axes.axvline(1, color=MUTED, linewidth=0.6)
    for limit in limits(trends):
        axes.axvline(limit, **LIMIT)
    labels = [sheet.label(", ".join(filter(None, (trend.title, trend.variant))), 40) for trend in trends]
    axes.set_yticks(range(len(trends)), labels)
    axes.set(ylim=(len(trends) - 0.5, -0.5), xlabel=measure(sheet, trends))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.tick_params(axis="y", length=0)

    policies = [
        (key(looks[name].point(filled=measured)), sheet.label(name, 24) + looks[name].remark) for name in names
    ]
    entries: list[Entry] = [(key(_PREDICTED), "predicted")] * measured
    entries += [(key(_BOUND), "this workload's bound")] * any(trend.bounded for trend in trends)
    entries += [(key(LIMIT), LIMITS[limit]) for limit in limits(trends)]
    sheet.legend(policies, entries + [(key(CROSS), "untrusted")] * doubted)
