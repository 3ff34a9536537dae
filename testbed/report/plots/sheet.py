"""A figure's canvas and style, and its way into a file."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from testbed.report.plots.labels import FONT, Labels, width

WIDTH_IN = 7.2
"""Both columns of a paper."""
INK, MUTED, FAINT, ALARM = "#1b1f24", "#59636e", "#e4e7eb", "#b3261e"

_LEGEND_LETTERS = 130
_STYLE: dict[str, Any] = {
    "font.family": [FONT, "sans-serif"],
    "font.size": 8,
    "text.color": INK,
    "text.parse_math": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.formatter.useoffset": False,
    "figure.labelsize": 8,
    "grid.color": FAINT,
    "grid.linewidth": 0.6,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "savefig.dpi": 300,
}
# Without dates, the same result always gives the same file.
_METADATA: dict[str, dict[str, None]] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
    "png": {},
}

Entry = tuple[Artist | tuple[Artist, ...], str]
"""Of a legend."""


@dataclass(frozen=True)
class Sheet:
    figure: Figure
    label: Labels
    """Every name of the user's goes through it."""

    def panels(self, height_in: float, rows: int = 1, columns: int = 1, **shared: Any) -> list[Axes]:
        self.figure.set_size_inches(WIDTH_IN, height_in)
        return list(self.figure.subplots(rows, columns, squeeze=False, **shared).flat)

    def legend(self, *groups: Sequence[Entry], columns: int = 4) -> None:
        """Above the panels, read row by row, with each group on new rows. The figure grows to hold it."""
        columns = min(columns, max(map(len, groups)))
        while columns > 1 and _letters_across(groups, columns) > _LEGEND_LETTERS:
            columns -= 1
        blank = (Line2D([], [], linestyle=""), "")
        entries = [entry for group in groups for entry in (*group, *[blank] * (-len(group) % columns))]
        ordered = [entry for column in range(columns) for entry in entries[column::columns]]
        self.figure.set_figheight(self.figure.get_figheight() + 0.1 + 0.17 * len(entries[::columns]))
        handles, texts = zip(*ordered, strict=True)
        self.figure.legend(handles, texts, loc="outside upper center", ncols=columns, handlelength=2.5)


def _letters_across(groups: Sequence[Sequence[Entry]], columns: int) -> int:
    texts = ([text for group in groups for _, text in group[column::columns]] for column in range(columns))
    return sum(8 + max(map(width, own)) for own in texts)


def render(draw: Callable[[Sheet], None], format: str, salt: str) -> bytes:
    """`salt` keeps the ids of the SVGs on one page apart."""
    # From matplotlib's defaults, since the user's own settings may send text through TeX.
    with matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": salt}]), warnings.catch_warnings():
        if format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        sheet = Sheet(Figure(layout="constrained"), Labels(embeds_glyphs=format != "svg"))
        draw(sheet)
        if len(sheet.label.fonts) > 1:
            for text in sheet.figure.findobj(Text):
                text.set_fontfamily(sheet.label.fonts)
        file = io.BytesIO()
        sheet.figure.savefig(file, format=format, metadata=_METADATA[format])
    return file.getvalue()
