"""A map of the fastest policy over rate and delay."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.patches import Patch, Rectangle

from testbed.core.units import format_duration, format_rate
from testbed.report.plots.sheet import ALARM, INK, Sheet

_FILLS = (("#cfe3f5", ""), ("#ffe0c2", "///"), ("#d4ecd9", "..."), ("#e8dcf2", "xx"), ("#f5f0c4", "||"))
_COLUMNS = 3


class Winner(NamedTuple):
    rate_bps: float
    delay_s: float
    policy: str
    text: str
    trusted: bool


def draw_winners(sheet: Sheet, panels: Mapping[str, Sequence[Winner]]) -> None:
    cells = [cell for own in panels.values() for cell in own]
    rates, delays = sorted({cell.rate_bps for cell in cells}), sorted({cell.delay_s for cell in cells})
    names = list(dict.fromkeys(cell.policy for cell in cells))
    styles = {
        name: dict(zip(("facecolor", "hatch"), _FILLS[at % len(_FILLS)], strict=True), edgecolor="white")
        for at, name in enumerate(names)
    }
    columns = min(_COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    drawn = sheet.panels(rows * (0.8 + 0.45 * len(delays)), rows, columns, sharey=True)
    for axes, (title, own) in zip(drawn, panels.items(), strict=False):
        for cell in own:
            x, y = rates.index(cell.rate_bps), delays.index(cell.delay_s)
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, linewidth=2, **styles[cell.policy]))  # type: ignore[arg-type]
            text = cell.text + "\nUNTRUSTED" * (not cell.trusted)
            axes.text(x, y, text, ha="center", va="center", size=7, color=INK if cell.trusted else ALARM)
        axes.set_xticks(range(len(rates)), [*map(format_rate, rates)])
        axes.set_yticks(range(len(delays)), [*map(format_duration, delays)])
        axes.set(xlim=(-0.5, len(rates) - 0.5), ylim=(-0.5, len(delays) - 0.5), title=sheet.label(title))
        axes.tick_params(length=0)
    for axes in drawn[len(panels) :]:
        axes.set_visible(False)
    drawn[0].set_ylabel("Delay")
    sheet.legend([(Patch(**styles[name]), sheet.label(name)) for name in names])  # type: ignore[arg-type]
