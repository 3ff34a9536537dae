"""What all figures share: the sheet, its widths, the style, and the way into a file.

A function that draws gets all that it needs of matplotlib from its `Sheet` and from this module, which imports
matplotlib only once a figure is rendered. So a section can keep its figure beside it, at no cost to the terminal.
"""

import io
import itertools
import math
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from testbed.core.errors import InputError, suggest
from testbed.report.looks import Style
from testbed.report.words import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from testbed.report.canvas import StyledFigure

Width = Literal["page", "column"]
WIDTHS_IN: dict[Width, float] = {"page": 7.2, "column": 3.3}
"""The widths of a figure, which are those of both columns of a paper and of one. Text has one size in both."""
INK, MUTED, FAINT, ALARM = "#1b1f24", "#59636e", "#e4e7eb", "#b3261e"
CROSS: Style = {"label": "untrusted", "marker": "x", "ms": 6.5, "mew": 1.2, "color": ALARM, "ls": "", "zorder": 4}
"""The mark that strikes out an untrusted point."""
PREDICTED: Style = {"label": "predicted", "marker": "v", "ms": 4.5, "mfc": "white", "mec": INK, "ls": ""}
"""The mark of a prediction beside a measurement."""

_FONT = "DejaVu Sans"
"""The font that ships with matplotlib."""
_LEGEND_COLUMNS = 5
_LETTERS_PER_IN = 16.5
"""How many letters of a usual text fit into an inch."""
_STYLE: Style = {
    "font.family": [_FONT, "sans-serif"],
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


@dataclass(frozen=True)
class Sheet:
    """The canvas of one figure."""

    figure: "Figure"
    label: "Labels"
    """The function that makes a user's name fit to draw. Every such name goes through it."""
    width: Width

    @property
    def narrow(self) -> bool:
        return self.width == "column"

    def letters(self, columns: int = 1) -> int:
        """How many letters fit across each of so many panels in a row."""
        return int(_LETTERS_PER_IN * ((WIDTHS_IN[self.width] - 0.5) / columns - 0.2))

    def pair(self, height_in: float, **options: Any) -> list["Axes"]:
        """Make two panels side by side, or in a paper's column one above the other."""
        return (
            self.panels(1.45 * height_in, 2, 1, **options) if self.narrow else self.panels(height_in, 2, **options)
        )

    def panels(
        self, height_in: float, count: int = 1, columns: int = 0, *, grid: Any = None, **shared: Any
    ) -> list["Axes"]:
        """Make panels, in rows of `columns` or else in one row. `grid` names the axis that gets grid lines."""
        self.figure.set_size_inches(WIDTHS_IN[self.width], height_in)
        rows = math.ceil(count / (columns or count))
        panels = list(self.figure.subplots(rows, columns or count, squeeze=False, **shared).flat)
        for axes in panels[count:]:
            axes.remove()
        for axes in panels[:count] if grid else ():
            axes.grid(axis=grid)
        return panels[:count]

    def stacked(self, *parts: str) -> str:
        """These texts in one line, or in a paper's column in a line each."""
        return ("\n" if self.narrow else " ").join(filter(None, parts))

    def beneath(self, axes: "Axes", label: str) -> None:
        """Label the horizontal axis of a panel of named rows, which in a column is narrower than its label."""
        if self.narrow:
            self.figure.supxlabel(label)
        else:
            axes.set_xlabel(label)

    def legend(self, keys: Mapping[str, Any] | None = None) -> None:
        """Put a legend above the panels, to be read row by row.

        It begins with `keys`, which are samples by their texts. On new rows follows all that was drawn with a
        label. Each entry only names its symbol: what needs a sentence belongs in the caption.
        """
        blank = key({"ls": ""})
        drawn: dict[str, Any] = {}
        for axes in self.figure.axes:
            for sample, text in zip(*axes.get_legend_handles_labels(), strict=True):
                drawn.setdefault(text, sample)
        labelled = sorted(drawn.items(), key=lambda entry: (entry[0] != "measured", entry[0] != "predicted"))
        groups = [list((keys or {}).items()), labelled]
        if not any(groups):
            return
        handle = 1.9 if self.narrow else 2.5
        room = _LETTERS_PER_IN * WIDTHS_IN[self.width] + 2
        for columns in range(min(_LEGEND_COLUMNS, max(map(len, groups))), 0, -1):
            entries = [each for group in groups for each in group + [("", blank)] * (-len(group) % columns)]
            by_column = [entries[column::columns] for column in range(columns)]
            if sum(3 + 1.7 * handle + max(_width(text) for text, _ in own) for own in by_column) <= room:
                break
        self.figure.set_figheight(self.figure.get_figheight() + 0.1 + 0.17 * len(by_column[0]))
        texts, samples = zip(*itertools.chain(*by_column), strict=True)
        self.figure.legend(samples, texts, loc="outside upper center", ncols=len(by_column), handlelength=handle)


def key(*styles: Style) -> "tuple[Artist, ...]":
    """A legend's sample of these lines and markers, one over the other."""
    from matplotlib.lines import Line2D

    return tuple(Line2D([], [], **style) for style in styles)


def explain_points(axes: "Axes", measured: bool) -> None:
    """Tell the legend that the policies' points are measured, and so filled, or predicted, and so hollow."""
    label, fill = ("measured", MUTED) if measured else ("predicted", "white")
    axes.plot([], [], "o", color=MUTED, markerfacecolor=fill, markersize=4.4, label=label)


def name_rows(axes: "Axes", names: Mapping[float, str], looks: Mapping[float, Style] | None = None) -> None:
    """Name the rows of a panel, by their positions. `looks` are markers that stand beside the names."""
    from matplotlib.transforms import offset_copy

    axes.set_yticks(list(names), list(names.values()))
    axes.tick_params(axis="y", length=0, pad=13 if looks else 3.5)
    figure: Any = axes.figure
    left = offset_copy(axes.get_yaxis_transform(), figure, x=-7, units="points")
    for row, style in (looks or {}).items():
        axes.plot(0, row, transform=left, clip_on=False, in_layout=False, scalex=False, **style)


def tick_where_room(axes: "Axes", labels: Mapping[float, str], letters: int) -> None:
    """Tick the horizontal axis, which is so many letters long, at as many of these places as have room."""
    low, high, *scaled = axes.xaxis.get_transform().transform([*axes.get_xlim(), *sorted(labels)])
    kept, free_from = [], -math.inf
    for place, at in zip(sorted(labels), scaled, strict=True):
        middle, half = letters * (at - low) / (high - low), 0.6 * len(labels[place]) + 0.7
        if middle - half >= free_from:
            kept.append(place)
            free_from = middle + half
    axes.set_xticks(kept, [labels[place] for place in kept])
    axes.set_xticks([], minor=True)


def beside(axes: "Axes", row: float, text: str, colour: str = INK, size: float = 8) -> None:
    """Write a note to the right of a row."""
    axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", color=colour, size=size)


def check_width(width: str) -> Width:
    for known in WIDTHS_IN:
        if width == known:
            return known
    raise InputError(f"--width: unknown width {width!r}. {suggest(str(width), WIDTHS_IN)}")


def make_figure(draw: Callable[[Sheet], None], width: Width, salt: str, *, glyphs: bool = True) -> "StyledFigure":
    """Draw a figure. `salt` keeps the ids of the SVGs on one page apart, and `glyphs` is as for `Labels`."""
    from matplotlib.text import Text

    from testbed.report.canvas import StyledFigure, styled

    with styled(settings := {**_STYLE, "svg.hashsalt": salt}):
        figure = StyledFigure(layout="constrained")
        figure.settings = settings
        sheet = Sheet(figure, Labels(embeds_glyphs=glyphs, columns=21 if width == "column" else 30), width)
        draw(sheet)
        if len(sheet.label.fonts) > 1:
            for text in figure.findobj(Text):
                text.set_fontfamily(sheet.label.fonts)
    # A name is never mathematics, but what a user later puts in place of a label may be.
    labels = [text for axes in figure.axes for text in (axes.title, axes.xaxis.label, axes.yaxis.label)]
    for text in (*labels, *figure.texts, *(text for legend in figure.legends for text in legend.get_texts())):
        text.set_parse_math("$" not in text.get_text())
    return figure


def render(draw: Callable[[Sheet], None], format: str, salt: str, width: Width = "page") -> bytes:
    """A figure as the bytes of a file."""
    with warnings.catch_warnings():
        if format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = make_figure(draw, width, salt, glyphs=format != "svg")
        figure.savefig(file := io.BytesIO(), format=format, metadata=_METADATA[format])
    return file.getvalue()


class Labels:
    """Users' names inside one figure: short enough to fit, never alike, and never drawn as empty boxes."""

    def __init__(self, *, embeds_glyphs: bool, columns: int = 30) -> None:
        """An SVG leaves its letters to the viewer's fonts. PDF and PNG need a font on this machine."""
        self._embeds_glyphs = embeds_glyphs
        self._columns = columns
        self._owners: dict[str, str] = {}
        self.fonts = [_FONT]

    def __call__(self, name: str, columns: int | None = None) -> str:
        letters = [self._drawable(letter) for letter in " ".join(printable(name).split())]
        # matplotlib leaves a label that starts with an underscore out of a legend.
        short = label = " " * name.startswith("_") + _shortened(letters, columns or self._columns)
        number = 1
        while self._owners.setdefault(label, name) != name:
            number += 1
            label = f"{short} ({number})"
        return label

    def _drawable(self, letter: str) -> str:
        if letter.isascii() or not self._embeds_glyphs:
            return letter
        if (font := _font_with(letter)) is None:
            return ascii(letter)[1:-1]
        if font not in self.fonts:
            self.fonts.append(font)
        return letter


def _shortened(letters: list[str], columns: int) -> str:
    """The name without its middle, if it is too long. Names often differ only at their ends."""
    if sum(map(_width, letters)) <= columns:
        return "".join(letters)
    return "".join([*_within(letters, columns // 2), "…", *_within(letters[::-1], (columns - 1) // 2)[::-1]])


def _within(letters: list[str], columns: int) -> list[str]:
    for index, letter in enumerate(letters):
        if (columns := columns - _width(letter)) < 0:
            return letters[:index]
    return letters


def _width(letters: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


@cache
def _font_with(letter: str) -> str | None:
    from matplotlib import font_manager

    plain = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    # The font of last resort claims every letter, and draws a box for it.
    fonts = sorted((font.name != _FONT, font.name, font.fname) for font in plain if "Last Resort" not in font.name)
    return next((name for _, name, path in fonts if ord(letter) in _letters_in(path)), None)


@cache
def _letters_in(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError, ValueError):  # a font that was removed, or that FreeType cannot read
        return frozenset(FT2Font(path).get_charmap())
    return frozenset()
