"""What every source of a workload yields, and how that becomes layers within the limits.

Numbers in any locale's spelling. Only a form such as 1.234 has two readings.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.core.limits import MAX_LAYER_MS, MAX_LAYERS, MAX_WORKLOAD_BYTES
from testbed.core.units import format_size
from testbed.schema.workload import Layer

# Steps without parameters are not layers, and a profile has about as many again.
MAX_ROWS = 5 * MAX_LAYERS


class Row(NamedTuple):
    """One step of the forward pass, which may have no parameters."""

    place: str
    """Where it came from, to start a message with."""
    name: str
    bytes: int
    forward_ms: float
    backward_ms: float


def fold(rows: Iterable[Row], source: str) -> tuple[Layer, ...]:
    """Give the time of each row without bytes to the layer before it, or else to the first."""
    groups: list[list[Row]] = []
    leading: list[Row] = []
    total_bytes = 0
    for row in rows:
        if not row.bytes:
            (groups[-1] if groups else leading).append(row)
            continue
        groups.append([row])
        total_bytes += row.bytes
        if len(groups) > MAX_LAYERS:
            raise too_many_layers(source)
        if total_bytes > MAX_WORKLOAD_BYTES:
            raise too_many_bytes(row.place)
    if not groups:
        raise InputError(f"{source} has no layer with more than 0 bytes, so there is nothing to send.")
    groups[0] += leading
    return tuple(_merge(group) for group in groups)


def too_many_bytes(place: str) -> InputError:
    return InputError(
        f"{place}: with this layer the workload passes the limit of {format_size(MAX_WORKLOAD_BYTES)}. "
        "Check that the sizes are in bytes."
    )


def too_many_layers(source: str) -> InputError:
    return InputError(
        f"{source} is beyond the limit of {MAX_LAYERS:,} layers, or {MAX_ROWS:,} with those of 0 bytes. "
        "Merge neighbouring layers."
    )


def quote(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:60] + "...")


def _merge(group: list[Row]) -> Layer:
    first = group[0]
    forward_ms = sum(row.forward_ms for row in group)
    backward_ms = sum(row.backward_ms for row in group)
    if max(forward_ms, backward_ms) > MAX_LAYER_MS:
        raise InputError(
            f"{first.place}: layer {quote(first.name)} takes {max(forward_ms, backward_ms):,.10g} ms "
            f"in one pass, beyond the limit of {MAX_LAYER_MS:,.0f} ms."
        )
    return Layer(name=first.name, bytes=first.bytes, forward_ms=forward_ms, backward_ms=backward_ms)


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
