"""A capture's traffic matrix, its flows, and its throughput over time."""

import re

import numpy as np

from testbed.core.units import format_duration, format_size
from testbed.report.plots.sheet import ALARM, INK, MUTED, Sheet
from testbed.schema.capture import Analysis

_MOST_HOSTS, _MOST_LABELLED, _MOST_FLOWS, _MOST_PERIODS = 64, 8, 24, 60
_BLUE = "#3f86c2"


def draw_matrix(sheet: Sheet, seen: Analysis) -> None:
    busiest = list(dict.fromkeys(host for pair in seen.matrix for host in (pair.source, pair.target)))
    hosts = sorted(busiest[:_MOST_HOSTS], key=lambda host: re.sub(r"\d+", lambda n: n[0].zfill(12), host))
    sizes = np.zeros((max(1, len(hosts)),) * 2)
    for pair in seen.matrix:
        if pair.source in hosts and pair.target in hosts:
            sizes[hosts.index(pair.source), hosts.index(pair.target)] = pair.payload_bytes
    (axes,) = sheet.panels(min(6.5, 3 + 0.2 * len(hosts)))
    sheet.figure.set_figwidth(sheet.figure.get_figheight() + 0.8)
    sheet.figure.colorbar(axes.imshow(sizes / 1e6, cmap="Blues", vmin=0), label="TCP payload (MB)")
    if len(hosts) <= _MOST_LABELLED:
        for (row, column), size in np.ndenumerate(sizes):
            colour = "white" if size > 0.6 * sizes.max() else INK
            axes.text(
                column, row, format_size(size) if size else "", ha="center", va="center", color=colour, size=7
            )
    names, font = list(map(sheet.label, hosts)), 7.5 if len(hosts) <= 32 else 5
    axes.set_xticks(range(len(hosts)), names, rotation=90 if max(map(len, names), default=0) > 4 else 0, size=font)
    axes.set_yticks(range(len(hosts)), names, size=font)
    axes.set(xlabel="To", ylabel="From")
    _title(sheet, seen, f"The {_MOST_HOSTS} busiest hosts" if busiest[_MOST_HOSTS:] else "Traffic matrix")


def draw_flows(sheet: Sheet, seen: Analysis) -> None:
    flows = seen.flows[:_MOST_FLOWS]
    (axes,) = sheet.panels(0.9 + 0.17 * len(flows))
    axes.barh(range(len(flows)), [flow.payload_bytes / 1e6 for flow in flows], color=_BLUE)
    names = [f"{sheet.label(f.source)}:{f.source_port} → {sheet.label(f.target)}:{f.target_port}" for f in flows]
    axes.set_yticks(range(len(flows)), names)
    axes.set(xlabel="TCP payload (MB)", ylim=(len(flows) - 0.4, -0.6))
    axes.grid(axis="x")
    _title(sheet, seen, f"The largest {len(flows)} of {len(seen.flows):,} flows")


def draw_throughput(sheet: Sheet, seen: Analysis) -> None:
    (axes,) = sheet.panels(2.4)
    edges = seen.throughput_step_s * np.arange(len(seen.throughput_gbit) + 1)
    axes.stairs(seen.throughput_gbit, edges, fill=True, color=_BLUE, linewidth=0)
    title = "All hosts together"
    if seen.period_ms:
        title += f", with a period of {format_duration(seen.period_ms / 1000)}"
        if edges[-1] < _MOST_PERIODS * seen.period_ms / 1000:
            for at_s in np.arange(0, edges[-1], seen.period_ms / 1000)[1:]:
                axes.axvline(at_s, color=MUTED, linestyle=":", linewidth=0.8)
    axes.set(xlabel="Time (s)", ylabel="TCP payload (Gbit/s)", xlim=(0, edges[-1]))
    axes.grid(axis="y")
    _title(sheet, seen, title)


def _title(sheet: Sheet, seen: Analysis, text: str) -> None:
    flaws = ["INCOMPLETE"] * (not seen.complete) + ["UNTRUSTED"] * (seen.trusted is False)
    axes = sheet.figure.axes[0]
    axes.set_title(f"{sheet.label(seen.policy)}: {text[0].lower()}{text[1:]}" if seen.policy else text)
    if flaws:
        sheet.figure.suptitle(", ".join(flaws), x=0.99, ha="right", color=ALARM, size=7.5)
