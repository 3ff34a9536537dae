"""One iteration of each policy: compute above, and below it the flows that held the link."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.patches import Patch

from testbed.analysis.capture.rhythm import Floats
from testbed.report.iterations import Iteration
from testbed.report.plots.sheet import ALARM, FAINT, Sheet
from testbed.report.plots.timeline import STYLES

_COLOURS = ("#7db7e0", "#e69f00", "#5fbf9f", "#cc79a7", "#f0e442", "#d55e00", "#9d86c9", "#b5cf6b")
_REST = "#8c959f"
_COMPUTE_HEIGHT, _LINK_BOTTOM, _LINK_HEIGHT = 0.18, 0.84, 0.6
_LABELLED_SHARE = 0.012


class Held(NamedTuple):
    name: str
    iteration: Iteration
    shares: Sequence[Floats]
    """Of the link, in equal steps of the iteration. The largest flow comes first."""
    trusted: bool


def draw_occupancy(sheet: Sheet, strips: Sequence[Held]) -> None:
    (axes,) = sheet.panels(0.5 + 0.7 * len(strips))
    for top, (_, iteration, shares, trusted) in enumerate(strips):
        for phase, spans in [*iteration.computes.items(), ("stall", iteration.stalls)]:
            style = {**STYLES[phase if phase in ("backward", "stall") else "forward"], "linewidth": 0}
            axes.broken_barh([(a, b - a) for a, b in spans], (top, _COMPUTE_HEIGHT), **style)
        bottom = top + _LINK_BOTTOM
        axes.broken_barh([(0, iteration.length_ms)], (bottom - _LINK_HEIGHT, _LINK_HEIGHT), facecolor=FAINT)
        layers = [*shares[: len(_COLOURS)], *([np.sum(rest, axis=0)] if (rest := shares[len(_COLOURS) :]) else [])]
        below = np.zeros_like(shares[0]) if shares else np.zeros(1)
        edges = np.linspace(0, iteration.length_ms, len(below) + 1)
        for number, (share, colour) in enumerate(zip(layers, (*_COLOURS, _REST), strict=False), 1):
            low, high = bottom - _LINK_HEIGHT * below, bottom - _LINK_HEIGHT * (below + share)
            axes.stairs(high, edges, baseline=low, fill=True, color=colour, linewidth=0)
            if number <= len(_COLOURS) and share.mean() > _LABELLED_SHARE:
                at = int(np.argmax(np.convolve(share, np.hanning(15), "same")))
                if share[at] > 0.3:
                    where = edges[at] + edges[1] / 2, (low[at] + high[at]) / 2
                    axes.text(*where, str(number), ha="center", va="center", size=6.5)
            below = below + share
        if not trusted:
            axes.text(1.01, top + 0.5, "UNTRUSTED", transform=axes.get_yaxis_transform(), color=ALARM, size=7.5)
    axes.set_yticks([top + 0.45 for top in range(len(strips))], [sheet.label(strip.name) for strip in strips])
    axes.set_ylim(len(strips) - 0.08, -0.08)
    axes.set_xlim(0, 1.005 * max(strip.iteration.length_ms for strip in strips))
    axes.set_xlabel("Time since the end of a forward pass (ms)")
    axes.tick_params(axis="y", length=0)
    most = max(len(strip.shares) for strip in strips)
    flows = [(Patch(color=colour), f"flow {number}") for number, colour in enumerate(_COLOURS[:most], 1)]
    sheet.legend(
        [(Patch(**STYLES[kind]), kind) for kind in ("backward", "forward", "stall")],
        [*flows, *[(Patch(color=_REST), "smaller flows")] * (most > len(flows)), (Patch(color=FAINT), "idle link")],
        columns=5,
    )
