"""Numbers in any locale's spelling. Only a form such as 1.234 has two readings."""

import re
from decimal import Decimal
from typing import NamedTuple

from testbed.workloads.rows import quote

_MAX_CHARACTERS = 64
_SPACING = re.compile(r"[\s'\u2019_]")


def _pattern(mark: str, separator: str) -> re.Pattern[str]:
    western = rf"[1-9][0-9]{{0,2}}(?:[{separator} ][0-9]{{3}})+"
    indian = rf"[1-9][0-9]?(?:[{separator}][0-9]{{2}})+[{separator}][0-9]{{3}}"
    plain = rf"(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,3}})?"
    return re.compile(rf"{plain}|(?:{western}|{indian})(?:[{mark}][0-9]*)?")


_CONVENTIONS = {".": (_pattern(".", ","), ","), ",": (_pattern(",", "."), ".")}


class Numeral(NamedTuple):
    text: str
    readings: dict[str, Decimal]
    """Its value under each decimal mark that it can be read with."""

    @property
    def ambiguous(self) -> bool:
        return len(self.readings) == 2 and self.readings["."] != self.readings[","]

    @property
    def proven_mark(self) -> str | None:
        """The decimal mark of whoever wrote it, if only one is possible."""
        return next(iter(self.readings)) if len(self.readings) == 1 else None

    @property
    def proves_grouping(self) -> bool:
        return self.proven_mark is not None and _CONVENTIONS[self.proven_mark][1] in self.text


def read_numeral(text: str) -> Numeral:
    """Raises ValueError unless the text is a number of zero or more."""
    spaced = _SPACING.sub(" ", text)
    negative = spaced.startswith(("-", "−"))
    digits = spaced[1:] if negative else spaced.removeprefix("+")
    readings = {
        mark: Decimal(digits.replace(separator, "").replace(" ", "").replace(mark, "."))
        for mark, (pattern, separator) in _CONVENTIONS.items()
        if len(digits) <= _MAX_CHARACTERS and pattern.fullmatch(digits)
    }
    if not readings:
        raise ValueError(f"{quote(text)} is not a number. Write a plain one without a unit, such as 1024.")
    if negative and any(readings.values()):
        raise ValueError(f"{quote(text)} is negative. Write 0 or more.")
    return Numeral(text, readings)
