"""A collective's time and bus bandwidth against its size."""

from typing import Any

from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from testbed.core.units import format_size
from testbed.report.plots.looks import CROSS, Look, key
from testbed.report.plots.sheet import INK, MUTED, Sheet
from testbed.schema.result import BenchResult

_MEASURED = Look("#00508f", "o").point(scale=1.25)
_PREDICTED: dict[str, Any] = {"color": MUTED, "linewidth": 0.9, "linestyle": "--", "marker": "v", "mfc": "white"}
_FIT: dict[str, Any] = {"color": INK, "linewidth": 0.8}
_MOST_TICKS = 6


def draw_bench(sheet: Sheet, result: BenchResult) -> None:
    times, bandwidths = sheet.panels(2.5, 1, 2, sharex=True)
    rows, sizes = result.rows, [row.bytes for row in result.rows]
    times.plot(sizes, [row.predicted_ms for row in rows], markersize=4.5, **_PREDICTED)
    bandwidths.plot(
        sizes, [row.busbw_gbit * row.ms / row.predicted_ms for row in rows], markersize=4.5, **_PREDICTED
    )
    for row in rows:
        low, high = row.interval_ms.low, row.interval_ms.high
        if row.trusted and low and high:
            times.vlines(row.bytes, low, high, color=INK, linewidth=1.0)
            volume = row.busbw_gbit * row.ms
            bandwidths.vlines(row.bytes, volume / high, volume / low, color=INK, linewidth=1.0)
        for axes, value in ((times, row.ms), (bandwidths, row.busbw_gbit)):
            axes.plot(row.bytes, value, **(_MEASURED if row.trusted else {**CROSS, "zorder": 4}))
    entries = [(key(_MEASURED), "measured")] * any(row.trusted for row in rows)
    entries += [(key(CROSS), "untrusted")] * (not all(row.trusted for row in rows))
    entries.append((key({**_PREDICTED, "markersize": 4.5}), "predicted"))
    if fit := result.fit:
        between = [min(sizes) * (max(sizes) / min(sizes)) ** (step / 40) for step in range(41)]
        times.plot(between, [1000 * (fit.latency_s + fit.seconds_per_byte * size) for size in between], **_FIT)
        entries.append((key(_FIT), "fit"))
    times.set(xscale="log", yscale="log", ylabel="Time (ms)")
    low_ms, high_ms = times.get_ylim()
    times.set_ylim(low_ms / 1.6, high_ms * 1.6)
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high_ms < 100 * low_ms else (1,)))
    times.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    times.yaxis.set_minor_locator(NullLocator())
    ticks = sizes[:: 1 + (len(sizes) - 1) // _MOST_TICKS]
    times.set_xticks(ticks, [format_size(size) for size in ticks])
    times.xaxis.set_minor_locator(NullLocator())
    bandwidths.set(ylabel="Bus bandwidth (Gbit/s)", ylim=(0, 1.08 * bandwidths.get_ylim()[1]))
    for axes in (times, bandwidths):
        axes.set_xlabel("Size")
        axes.grid(axis="y")
    sheet.legend(entries)
