"""The predicted traffic matrix: a panel for each kind of traffic, since their volumes lie far apart."""

from collections.abc import Sequence

import numpy as np

from testbed.core.units import format_size
from testbed.report.plots.sheet import FAINT, Sheet
from testbed.schema.parallel import ParallelSummary

_MOST_TICKS = 8


def draw_matrix(sheet: Sheet, summary: ParallelSummary, hosts: Sequence[str]) -> None:
    columns = len(summary.traffic)
    panels = sheet.panels(min(3.4, 0.9 + 6.4 / columns), columns=columns, sharey=True)
    ticks = range(0, len(hosts), -(-len(hosts) // _MOST_TICKS))
    labels = [sheet.label(hosts[tick]) for tick in ticks]
    position = {host: index for index, host in enumerate(hosts)}
    for axes, traffic in zip(panels, summary.traffic, strict=True):
        cells = np.zeros((len(hosts), len(hosts)))
        for pair in summary.matrix:
            if pair.traffic == traffic and pair.source in position and pair.target in position:
                cells[position[pair.source], position[pair.target]] = pair.bytes
        edges = np.arange(len(hosts) + 1) - 0.5
        most = max(1, cells.max())
        axes.pcolormesh(edges, edges, np.ma.masked_equal(cells, 0), cmap="Blues", vmin=0, vmax=1.2 * most)
        axes.set_xticks(ticks, labels, rotation=90)
        axes.set_yticks(ticks, labels)
        axes.set(xlim=edges[[0, -1]], ylim=edges[[-1, 0]], aspect="equal", xlabel="To", facecolor=FAINT)
        axes.set_title(f"{traffic.upper()}: up to {format_size(round(most))}")
    panels[0].set_ylabel("From")
