"""How far a sweep's trusted measurements lie from their predictions."""

from collections.abc import Mapping, Sequence

from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from testbed.report import words
from testbed.report.plots.gain import RATIO, ratio_axis
from testbed.report.plots.looks import Look, key
from testbed.report.plots.sheet import FAINT, MUTED, Entry, Sheet

_CLOSE = 0.05


def draw_accuracy(
    sheet: Sheet, errors: Mapping[str, Sequence[tuple[float, float]]], looks: Mapping[str, Look]
) -> None:
    """`errors` holds each policy's ratios, and its measured over its predicted time there, less 1."""
    (axes,) = sheet.panels(2.4)
    axes.axhspan(-_CLOSE, _CLOSE, color=FAINT, alpha=0.6, linewidth=0)
    axes.axhline(0, color=MUTED, linewidth=0.7)
    entries: list[Entry] = []
    for name, points in errors.items():
        axes.plot(*zip(*points, strict=True), **looks[name].point(scale=0.9))
        entries.append((key(looks[name].point()), sheet.label(name)))
    ratio_axis(axes, [ratio for points in errors.values() for ratio, _ in points], ticks=9)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: words.error(value)))
    axes.set(xlabel=RATIO, ylabel="Measured against predicted time")
    sheet.legend([*entries, (Patch(facecolor=FAINT), f"within {_CLOSE:.0%}")])
