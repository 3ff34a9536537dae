"""Users' names inside a figure: short enough to fit, never alike, and never drawn as empty boxes."""

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from testbed.report.printable import printable

FONT = "DejaVu Sans"
"""It ships with matplotlib."""


class Labels:
    def __init__(self, *, embeds_glyphs: bool) -> None:
        """An SVG leaves its letters to the viewer's fonts. PDF and PNG need a font on this machine."""
        self._embeds_glyphs = embeds_glyphs
        self._owners: dict[str, str] = {}
        self.fonts = [FONT]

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
    """Names often differ only at their ends, so the middle goes."""
    if sum(map(width, letters)) <= columns:
        return "".join(letters)
    return "".join([*_within(letters, columns // 2), "…", *_within(letters[::-1], (columns - 1) // 2)[::-1]])


def _within(letters: list[str], columns: int) -> list[str]:
    for index, letter in enumerate(letters):
        if (columns := columns - width(letter)) < 0:
            return letters[:index]
    return letters


def width(letters: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


@cache
def _font_with(letter: str) -> str | None:
    plain = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    # The font of last resort claims every letter, and draws a box for it.
    fonts = sorted((font.name != FONT, font.name, font.fname) for font in plain if "Last Resort" not in font.name)
    return next((name for _, name, path in fonts if ord(letter) in _letters_in(path)), None)


@cache
def _letters_in(path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError, ValueError):  # a font that was removed, or that FreeType cannot read
        return frozenset(FT2Font(path).get_charmap())
    return frozenset()
