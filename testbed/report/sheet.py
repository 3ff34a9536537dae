"""What all figures share: the canvas, the style, each policy's look, and the way into a file.

A function that draws gets all that it needs of matplotlib from its `Sheet` and from this module, which imports
matplotlib only once a figure is rendered. So a section can keep its figure beside it, at no cost to the terminal.
"""

import io
import itertools
import math
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from testbed.report.words import printable
from testbed.schema.result import PolicyPrediction
from testbed.schema.scenario import PolicyRole
from testbed.schema.sweep import PointPolicy

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Style = dict[str, Any]
"""Keyword arguments for one of matplotlib's artists. A `label` among them puts the artist into the legend."""
AnyPolicy = PolicyPrediction | PointPolicy

WIDTH_IN = 7.2
"""The width of every figure, which is that of both columns of a paper."""
INK, MUTED, FAINT, ALARM = "#1b1f24", "#59636e", "#e4e7eb", "#b3261e"
CROSS: Style = {"label": "untrusted", "marker": "x", "ms": 6.5, "mew": 1.2, "color": ALARM, "ls": "", "zorder": 4}
"""The mark that strikes out an untrusted point."""
PREDICTED: Style = {"label": "predicted", "marker": "v", "ms": 4.5, "mfc": "white", "mec": INK, "ls": ""}
"""The mark of a prediction beside a measurement."""

_FONT = "DejaVu Sans"
"""The font that ships with matplotlib."""
_LEGEND_COLUMNS, _LEGEND_LETTERS = 5, 130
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

    def panels(
        self, height_in: float, count: int = 1, columns: int = 0, *, grid: Any = None, **shared: Any
    ) -> list["Axes"]:
        """Make panels, in rows of `columns` or else in one row. `grid` names the axis that gets grid lines."""
        self.figure.set_size_inches(WIDTH_IN, height_in)
        rows = math.ceil(count / (columns or count))
        panels = list(self.figure.subplots(rows, columns or count, squeeze=False, **shared).flat)
        for axes in panels[count:]:
            axes.remove()
        for axes in panels[:count] if grid else ():
            axes.grid(axis=grid)
        return panels[:count]

    def legend(self, keys: Mapping[str, Any] | None = None, notes: Sequence[str] = ()) -> None:
        """Put a legend above the panels, to be read row by row.

        It begins with `keys`, which are samples by their texts. On new rows follow the notes, and all that was
        drawn with a label.
        """
        blank = key({"ls": ""})
        drawn: dict[str, Any] = dict.fromkeys(notes, blank)
        for axes in self.figure.axes:
            for sample, text in zip(*axes.get_legend_handles_labels(), strict=True):
                drawn.setdefault(text, sample)
        labelled = sorted(drawn.items(), key=lambda entry: entry[0] != "measured")
        groups = [list((keys or {}).items()), labelled]
        for columns in range(min(_LEGEND_COLUMNS, max(map(len, groups))), 0, -1):
            entries = [each for group in groups for each in group + [("", blank)] * (-len(group) % columns)]
            by_column = [entries[column::columns] for column in range(columns)]
            if sum(8 + max(_width(text) for text, _ in own) for own in by_column) <= _LEGEND_LETTERS:
                break
        self.figure.set_figheight(self.figure.get_figheight() + 0.1 + 0.17 * len(by_column[0]))
        texts, samples = zip(*itertools.chain(*by_column), strict=True)
        self.figure.legend(samples, texts, loc="outside upper center", ncols=len(by_column), handlelength=2.5)


def key(*styles: Style) -> "tuple[Artist, ...]":
    """A legend's sample of these lines and markers, one over the other."""
    from matplotlib.lines import Line2D

    return tuple(Line2D([], [], **style) for style in styles)


def explain_points(axes: "Axes", measured: bool) -> None:
    """Tell the legend that the policies' points are measured, and so filled, or predicted, and so hollow."""
    label, fill = ("measured", MUTED) if measured else ("predicted", "white")
    axes.plot([], [], "o", color=MUTED, markerfacecolor=fill, markersize=4.4, label=label)


def name_rows(axes: "Axes", names: Mapping[float, str]) -> None:
    """Name the rows of a panel, by their positions."""
    axes.set_yticks(list(names), list(names.values()))
    axes.tick_params(axis="y", length=0)


def beside(axes: "Axes", row: float, text: str, colour: str = INK, size: float = 8) -> None:
    """Write a note to the right of a row."""
    axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", color=colour, size=size)


def render(draw: Callable[[Sheet], None], format: str, salt: str) -> bytes:
    """A figure as the bytes of a file. `salt` keeps the ids of the SVGs on one page apart."""
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.text import Text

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


class Look(NamedTuple):
    """How one policy is drawn. Its marker and its dashes tell it apart, so colour is never needed."""

    colour: str
    marker: str | tuple[int, int, int]
    dashes: tuple[float, ...] = ()
    broad: bool = False
    """Whether it is drawn wide and beneath the others, as a rival is, on which the policies that tie lie."""
    remark: str = ""
    """What follows the policy's name in a legend."""

    @property
    def line(self) -> Style:
        style = (0, self.dashes) if self.dashes else "-"
        width, order = (3.4, 2.0) if self.broad else (1.1, 2.5)
        return {"color": self.colour, "linestyle": style, "linewidth": width, "zorder": order}

    def point(self, *, filled: bool = True, scale: float = 1.0) -> Style:
        plain = isinstance(self.marker, str)  # a white edge would swallow a star's thin arms
        return {
            "marker": self.marker,
            "markersize": scale * (8.0 if self.broad else 6.2 if self.marker == "o" else 5.0),  # so that ties nest
            "markerfacecolor": self.colour if filled else "white",
            "markeredgecolor": "#2c6b57" if self.broad else "white" if filled and plain else self.colour,
            "markeredgewidth": 0.3 if filled else 0.8,
            "linestyle": "",
            "zorder": 3.0 if self.broad else 3.5,
        }


_LOOKS: dict[PolicyRole, list[Look]] = {
    "baseline": [Look("#4a525b", "v"), Look("#8c959f", "X", (1, 1))],
    "control": [Look("#a37a00", "P", (1, 2.5)), Look("#7b5ea7", "d", (6, 1.5, 1, 1.5, 1, 1.5))],
    "network": [
        Look("#d55e00", "o", (4, 1.6)),
        Look("#00508f", "^", (1.2, 1.2)),
        Look("#b8508a", "D", (5, 1.2, 1, 1.2)),
        Look("#3a9bd0", "<", (8, 2)),
        Look("#6b4226", ">", (2.5, 2.5)),
        Look("#5c6b00", "*", (3, 1, 1, 1, 1, 1)),
    ],
    "application": [
        Look("#9bd8c2", "s", broad=True),
        Look("#00795a", "p", (7, 1.2, 2.5, 1.2)),
        Look("#1b1f24", "h", (2, 1)),
        Look("#4f9a00", "8", (10, 1.5)),
    ],
}


def looks_of(policies: Iterable[AnyPolicy]) -> dict[str, Look]:
    """Each policy's look, given out by role and then by order, so that the defaults look alike in all reports."""
    unused = {role: list(looks) for role, looks in _LOOKS.items()}
    chosen: dict[str, Look] = {}
    crowded = []
    named = {policy.name: policy for policy in policies}
    baselines = [policy for policy in named.values() if policy.role == "baseline"]
    slowest = max(baselines, key=lambda policy: policy.predicted_ms, default=None)  # which is seldom drawn
    for name, policy in sorted(named.items(), key=lambda item: item[1] is slowest):
        if unused[policy.role]:
            chosen[name] = unused[policy.role].pop(0)
        else:
            crowded.append(name)
    spare = [look for looks in unused.values() for look in looks]
    for number, name in enumerate(crowded):
        star = Look(f"C{number % 10}", (3 + number - len(spare), 1, 45), (1 + number, 2))
        chosen[name] = spare[number] if number < len(spare) else star
    return {name: chosen[name]._replace(remark=_remark(policy)) for name, policy in named.items()}


def _remark(policy: AnyPolicy) -> str:
    if not policy.lossless:
        return " (lossy)"
    if policy.role == "network":
        return " (with hints)" if policy.knows else " (model-blind)"
    return " (knows the model)" if policy.knows else ""


class Labels:
    """Users' names inside one figure: short enough to fit, never alike, and never drawn as empty boxes."""

    def __init__(self, *, embeds_glyphs: bool) -> None:
        """An SVG leaves its letters to the viewer's fonts. PDF and PNG need a font on this machine."""
        self._embeds_glyphs = embeds_glyphs
        self._owners: dict[str, str] = {}
        self.fonts = [_FONT]

    def __call__(self, name: str, columns: int = 30) -> str:
        letters = [self._drawable(letter) for letter in " ".join(printable(name).split())]
        # matplotlib leaves a label that starts with an underscore out of a legend.
        short = label = " " * name.startswith("_") + _shortened(letters, columns)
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
