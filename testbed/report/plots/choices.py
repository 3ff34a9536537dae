"""What a compressing scheduler sensed and chose over time, and the trade-off that it chose its ratio from."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from testbed.core.timeline import Front, StepChoice
from testbed.report.plots.looks import key
from testbed.report.plots.sheet import ALARM, FAINT, INK, MUTED, Entry, Sheet
from testbed.schedulers.topk.exchanges import EXCHANGES

_OWN: dict[str, Any] = {"color": "#00508f", "marker": "o", "markersize": 2.4, "linestyle": ""}
_LINKS: dict[str, Any] = {"color": MUTED, "linewidth": 1.0, "drawstyle": "steps-post"}
_FRONT: dict[str, Any] = {"color": "#00508f", "marker": "o", "markersize": 3.5, "linewidth": 0.8}
_BEATEN: dict[str, Any] = {"color": MUTED, "marker": "x", "markersize": 3.5, "linestyle": ""}
_CHOSEN: dict[str, Any] = {
    "marker": "o",
    "markersize": 10,
    "markerfacecolor": "none",
    "color": "#d55e00",
    "linestyle": "",
}


class Links(NamedTuple):
    """As the scenario has them, from this time on."""

    at_s: float
    latency_s: float
    goodput_bps: float


def draw_choices(sheet: Sheet, choices: Sequence[StepChoice], links: Sequence[Links], trusted: bool) -> None:
    latency, goodput, exchange, ratio = panels = sheet.panels(4.4, 4, sharex=True)
    times_s = [choice.at_s for choice in choices]
    shown = [each for each in links if each.at_s < times_s[-1]]
    edges_s, shown = [*(each.at_s for each in shown), times_s[-1]], [*shown, shown[-1]]
    for axes, field, unit, label in (
        (latency, "latency_s", 1e-3, "Latency (ms)"),
        (goodput, "goodput_bps", 1e9, "Goodput (Gbit/s)"),
    ):
        axes.plot(edges_s, [getattr(each, field) / unit or math.nan for each in shown], **_LINKS)
        axes.plot(times_s, [(getattr(choice, field) or math.nan) / unit for choice in choices], **_OWN)
        axes.set_ylabel(label)
        _logarithmic(axes)
    exchange.plot(times_s, [EXCHANGES.index(choice.exchange) for choice in choices], **_OWN)
    exchange.set(yticks=range(len(EXCHANGES)), yticklabels=EXCHANGES, ylim=(-0.5, len(EXCHANGES) - 0.5))
    ratio.plot(times_s, [choice.ratio for choice in choices], **_OWN)
    ratio.set(ylabel="Ratio", xlabel="Time in the scenario (s)")
    _logarithmic(ratio)
    entries: list[Entry] = [(key(_LINKS), "the links"), (key(_OWN), "sensed or chosen, in each step")]
    explored = [(a.at_s, b.at_s) for a, b in itertools.pairwise(choices) if b.exploring]
    for axes in panels:
        axes.grid(axis="y")
        for start_s, end_s in explored:
            axes.axvspan(start_s, end_s, color=FAINT, linewidth=0, zorder=0, antialiased=False)
    if not trusted:
        latency.set_title("UNTRUSTED", color=ALARM)
    sheet.legend([*entries, *[(Patch(color=FAINT), "explored and undone")] * bool(explored)])


def draw_front(sheet: Sheet, front: Front) -> None:
    panels = sheet.panels(2.4, 1, 2, sharey=True)
    chosen = next(point for point in front.points if point.ratio == front.chosen)
    for axes, field, label in zip(
        panels, ("exchange_s", "compression_s"), ("Exchange", "Compression"), strict=True
    ):
        for style, points in (
            (_FRONT, [point for point in front.points if point.on_front]),
            (_BEATEN, [point for point in front.points if not point.on_front]),
            (_CHOSEN, [chosen]),
        ):
            axes.plot([1000 * getattr(point, field) for point in points], [point.gain for point in points], **style)
        axes.set_xlabel(f"{label} time (ms)")
        axes.set_xlim(0, 1150 * max(getattr(point, field) for point in front.points) or 1)
        axes.grid(axis="y")
    for point in dict.fromkeys((front.points[0], chosen, front.points[-1])):
        at = 1000 * point.exchange_s, point.gain
        panels[0].annotate(f"c = {point.ratio:g}", at, xytext=(7, -7), textcoords="offset points", color=INK)
    panels[0].set(ylabel="Gain", ylim=(-0.05, 1))
    sheet.legend([(key(_FRONT), "on the front"), (key(_BEATEN), "beaten"), (key(_CHOSEN), "chosen")])


def _logarithmic(axes: Axes) -> None:
    if not any(value > 0 for line in axes.lines for value in line.get_ydata()):  # type: ignore[union-attr, operator]
        return
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high < 15 * low:  # so that two powers of ten are named
        middle = math.sqrt(low * high)
        axes.set_ylim(middle / 12, middle * 12)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
