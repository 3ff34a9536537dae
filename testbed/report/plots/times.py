"""Iteration times as bars, with their intervals and predictions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.patches import Patch

from testbed.report import words
from testbed.report.plots.looks import key
from testbed.report.plots.sheet import ALARM, INK, MUTED, Entry, Sheet
from testbed.schema.result import Interval

_MEASURED: dict[str, Any] = {"facecolor": "#a9c4de", "edgecolor": "none"}
_UNTRUSTED: dict[str, Any] = {"facecolor": "white", "edgecolor": ALARM, "hatch": "xxxx", "linewidth": 0.6}
_MODELLED: dict[str, Any] = {"facecolor": "white", "edgecolor": MUTED, "linestyle": "--", "linewidth": 0.7}
_INTERVAL: dict[str, Any] = {"color": INK, "linewidth": 1.0, "marker": "|", "markersize": 5, "zorder": 4}
_PREDICTED: dict[str, Any] = {"marker": "v", "markersize": 4.5, "mfc": "white", "mec": INK, "linestyle": ""}
_BOUND: dict[str, Any] = {"color": INK, "linewidth": 0.8, "linestyle": ":", "zorder": 3}


class Bar(NamedTuple):
    name: str
    predicted_ms: float
    measured: Interval | None = None
    trusted: bool = False


def draw_times(
    sheet: Sheet, bars: Sequence[Bar], bound_ms: float | None, *, measured: bool, job: str | None
) -> None:
    (axes,) = sheet.panels(0.55 + 0.27 * len(bars))
    for row, bar in enumerate(bars):
        text, doubted = "did not run", False
        if not measured:
            axes.barh(row, bar.predicted_ms, 0.56, **_MODELLED)
            text = f"{words.ms(bar.predicted_ms)} predicted"
        else:
            axes.plot(bar.predicted_ms, row - 0.34, zorder=5, **_PREDICTED)
        if times := bar.measured:
            axes.barh(row, times.median, 0.56, **(_MEASURED if bar.trusted else _UNTRUSTED))
            if times.low is not None and times.high is not None:
                axes.plot([times.low, times.high], [row, row], **_INTERVAL)
            doubted = not bar.trusted
            text = words.ms(times.median) + " UNTRUSTED" * doubted
        where = axes.get_yaxis_transform()
        axes.text(1.01, row, text, transform=where, va="center", color=ALARM if doubted else INK)
    if bound_ms:
        axes.axvline(bound_ms, **_BOUND)
    axes.set_yticks(range(len(bars)), [sheet.label(bar.name) for bar in bars])
    axes.set_ylim(len(bars) - 0.5, -0.65)
    axes.set_xlim(left=0)
    of_job = "" if job is None else f" of {sheet.label(job)}"
    axes.set_xlabel(f"{'Iteration' if measured else 'Predicted iteration'} time{of_job} (ms)")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")

    ran = [bar for bar in bars if bar.measured]
    entries: list[Entry] = []
    if any(bar.trusted for bar in ran):
        entries.append((Patch(**_MEASURED), "measured"))
    if not all(bar.trusted for bar in ran):
        entries.append((Patch(**_UNTRUSTED), "untrusted"))
    if overs := {bar.measured.over for bar in bars if bar.measured and bar.measured.high is not None}:
        entries.append(
            (key({**_INTERVAL, "marker": ""}), "95% interval" + " of one repeat" * ("iterations" in overs))
        )
    entries.append((key(_PREDICTED) if measured else Patch(**_MODELLED), "predicted"))
    if bound_ms:
        entries.append((key(_BOUND), "lower bound"))
    sheet.legend(entries, columns=5)
