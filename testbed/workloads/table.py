"""The workload table: layer,bytes,forward_ms,backward_ms, input layer first."""

import warnings
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from testbed.errors import InputError
from testbed.spec.limits import MAX_WORKLOAD_BYTES
from testbed.spec.workload import Layer
from testbed.workloads.numerals import Numeral, read_numeral
from testbed.workloads.rows import Row, fold, quote, too_many_bytes
from testbed.workloads.sheet import COLUMNS, Cells, Sheet, read_sheet
from testbed.workloads.summaries import ROUNDING, TOTAL, without_summaries

_TIMES = ("forward_ms", "backward_ms")
_NOTHING = ("--", "(recursive)")
"""What torchinfo prints for a module without parameters of its own."""


class _Convention(NamedTuple):
    """What the other numbers prove about how to read a column's ambiguous ones."""

    mark: str | None
    groups_thousands: bool


def parse_table(text: str, source: str) -> tuple[Layer, ...]:
    """The table's layers. `source` names the file in messages."""
    sheet = read_sheet(text, source)
    last = sheet.rows[-1]
    has_total = len(sheet.rows) > 1 and TOTAL.fullmatch(last.layer) and last.bytes
    if has_total:
        # A total need not add up every column.
        sheet.rows[-1] = last._replace(forward_ms=last.forward_ms or "0", backward_ms=last.backward_ms or "0")
    rows = _read_rows(sheet, source)
    rounded = [cells for cells in sheet.rows if _is_rounded(cells.bytes)]
    if rounded:
        warnings.warn(
            f"{source}, line {rounded[0].line}, bytes: {quote(rounded[0].bytes)} may have been rounded by the "
            "program that wrote it, and is read as it stands. For exact sizes, save them with every digit.",
            stacklevel=1,
        )
    above = sum(row.bytes for row in rows[:-1])
    if has_total and abs(rows[-1].bytes - above) <= (above // round(1 / ROUNDING) if rounded else 0):
        rows.pop()
    return fold(without_summaries(rows, [cells.indent for cells in sheet.rows[: len(rows)]], source), source)


def _read_rows(sheet: Sheet, source: str) -> list[Row]:
    numerals = [{column: _numeral(cells, column, source) for column in COLUMNS[1:]} for cells in sheet.rows]
    conventions = _conventions(numerals, sheet.delimiter)
    rows = []
    for cells, row in zip(sheet.rows, numerals, strict=True):
        place = f"{source}, line {cells.line}"
        size, forward, backward = (
            _value(row[column], conventions[column], f"{place}, {column}") for column in COLUMNS[1:]
        )
        size_bytes = _whole_bytes(size, cells.bytes, f"{place}, bytes")
        if size_bytes > MAX_WORKLOAD_BYTES:
            raise too_many_bytes(place)
        rows.append(Row(place, cells.layer, size_bytes, float(forward), float(backward)))
    return rows


def _numeral(cells: Cells, column: str, source: str) -> Numeral:
    text = getattr(cells, column)
    if text in _NOTHING and cells.bytes in _NOTHING:
        text = "0"
    if not text:
        raise InputError(
            f"{source}, line {cells.line}: the row {quote(cells.layer)} has no {column}. "
            "Fill it in (0 for none), or delete the row if it is not a layer."
        )
    try:
        return read_numeral(text)
    except ValueError as error:
        raise InputError(f"{source}, line {cells.line}, {column}: {error}") from None


def _conventions(numerals: list[dict[str, Numeral]], delimiter: str) -> dict[str, _Convention]:
    in_file = _proven(numeral for row in numerals for numeral in row.values())
    if not in_file and delimiter == "," and any("." in row[time].text for row in numerals for time in _TIMES):
        in_file = {"."}
    conventions = {}
    for column in COLUMNS[1:]:
        cells = [row[column] for row in numerals]
        marks = _proven(cells) or in_file
        # Among times such as 0.5, a lone 1,234 is as likely to be a slip as to be over a second.
        groups = column not in _TIMES or any(cell.proves_grouping for cell in cells)
        conventions[column] = _Convention(next(iter(marks)) if len(marks) == 1 else None, groups)
    return conventions


def _proven(numerals: Iterable[Numeral]) -> set[str]:
    return {mark for numeral in numerals if (mark := numeral.proven_mark)}


def _value(numeral: Numeral, convention: _Convention, place: str) -> Decimal:
    if not numeral.ambiguous:
        return next(iter(numeral.readings.values()))
    if convention.mark and (convention.groups_thousands or convention.mark in numeral.text):
        return numeral.readings[convention.mark]
    small, large = sorted(numeral.readings.values())
    raise InputError(
        f"{place}: {quote(numeral.text)} is ambiguous: it could be {large} or {small.normalize():f}, and the "
        "other numbers do not settle it. Write thousands without a separator, and decimals with one kind of "
        f"mark and a fourth digit, as in {numeral.text}0."
    )


def _is_rounded(text: str) -> bool:
    """Programs write the exponent's sign when they round for display; people who type 4e6 do not."""
    if "e+" not in text.lower():
        return False
    value = next(iter(read_numeral(text).readings.values()))
    return bool(value) and int(value.as_tuple().exponent) > 0


def _whole_bytes(value: Decimal, text: str, place: str) -> int:
    if value != value.to_integral_value():
        raise InputError(
            f"{place}: {quote(text)} reads as {value:f}, which is not a whole number of bytes. "
            "Write bytes, not kB or MB, and leave out thousands separators."
        )
    return int(value)
