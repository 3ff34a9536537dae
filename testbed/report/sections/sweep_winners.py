"""The map and the table of the fastest top-k policy."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from testbed.analysis.sweep.gains import races
from testbed.core.units import format_rate, parse_time
from testbed.report import words
from testbed.report.page import Block, Cell, Chart, Table
from testbed.report.plots.winners import Winner, draw_winners
from testbed.schema.sweep import Point, SweepResult

_MOST_PANELS, _MOST_RATES = 12, 6


def winners(sweep: SweepResult, points: Sequence[Point]) -> Iterator[Block]:
    panels: defaultdict[str, list[Winner]] = defaultdict(list)
    rows: list[list[Cell]] = []
    for point, winner, time_ms, behind, trusted in races(points, sweep.basis):
        others = ", ".join(f"{name} {words.error(share)}" for name, share in behind.items())
        figures = (words.figure(text, trusted) for text in (words.ms(time_ms), others))
        rows.append([point.series, format_rate(point.rate_bps), winner, *figures])
        cell = Winner(
            point.rate_bps,
            parse_time(str(point.settings.get("delay", 0))),
            winner,
            f"{words.ms(time_ms)} ms",
            trusted,
        )
        panels[re.sub(r", delay [^,]+", "", point.series)].append(cell)
    if not rows:
        return
    rates = {cell.rate_bps for own in panels.values() for cell in own}
    if "delay" in sweep.axes and len(panels) <= _MOST_PANELS and len(rates) <= _MOST_RATES:
        caption = f"The fastest top-k policy that does not switch, and its {sweep.basis} iteration time."
        yield Chart("winners", caption, partial(draw_winners, panels=panels))
    yield Table(["Series", "Rate", "Fastest", f"Time, {sweep.basis} (ms)", "The others"], rows, numeric=(1, 3))
