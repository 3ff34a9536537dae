"""Finds a table with known columns in a user's text, and reads its numbers.

The table may be delimited, as a spreadsheet saves it, or printed for people, as Markdown, tabulate and pandas do.
Its numbers may be in any locale's spelling. One that has two readings is refused unless something settles it.
"""

import csv
import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from testbed.core.errors import InputError
from testbed.core.text import quote

Columns = Mapping[str, Literal["names", "bytes", "milliseconds"]]
"""The heading of each column that a table must have, and what the column holds."""

_PRINTED = "  "
"""The stand-in for the delimiter of a printed table, whose header has a rule under it."""
_DELIMITERS = (_PRINTED, ",", ";", "\t", "|", "│", " ")
_MAX_TITLE_LINES = 200
_MAX_HEADER_CHARACTERS = 20_000
_RULE = re.compile(r"[-=+|:~`\s\u2500-\u257f]*")
_NUMERIC = re.compile(r"[0-9][0-9.,\s]*")

_Readings = dict[str, Decimal]
"""A number's value under each decimal mark that it can be read with. Only a form such as 1.234 has two values."""

_THOUSANDS = {".": ",", ",": "."}
_MAX_NUMBER_CHARACTERS = 64
_NUMBERS = {
    mark: re.compile(
        rf"(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,3}})?"
        rf"|[1-9][0-9]{{0,2}}(?:[{thousands} ][0-9]{{3}})+(?:[{mark}][0-9]*)?"
        rf"|[1-9][0-9]?(?:[{thousands}][0-9]{{2}})+[{thousands}][0-9]{{3}}(?:[{mark}][0-9]*)?"  # as in India
    )
    for mark, thousands in _THOUSANDS.items()
}


class Header(NamedTuple):
    """The line that names a table's columns, counted from 1, and how it splits into headings."""

    line: int
    delimiter: str
    headings: list[str]


class TableRow(NamedTuple):
    """One row under the header, still as text."""

    place: str
    """The file and the line, to start a message with."""
    cells: dict[str, str]
    """The text of each cell, by its heading. Required columns have the caller's spelling."""
    indent: int
    """The spaces before a name in the first column, where they cannot be padding."""


def find_header(text: str, columns: Columns) -> Header | None:
    """Return the first line that names every column, or else the one that names most."""
    wanted = {_key(column): column for column in columns}
    declared = re.findall(r'^\s*"?sep=([^\w\n"])', text[:100], re.IGNORECASE)
    lines = [line[:_MAX_HEADER_CHARACTERS] for line in text.split("\n", _MAX_TITLE_LINES)]
    best, most = None, 0
    for at, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if not re.search("|".join(wanted), _key(line)):
            continue
        for delimiter in (*declared, *_DELIMITERS):
            cells = next(_split(lines[at : at + 2] if delimiter == _PRINTED else [line], delimiter), [])
            headings = [wanted.get(_key(cell), cell.strip()) for cell in cells]
            if delimiter == " ":
                headings = [heading for heading in headings if heading not in ("", "#")]
                if len(headings) != len(columns) or "," in line:
                    continue  # any sentence splits at spaces, and a title may well list the columns
            found = len(columns.keys() & headings)
            if found == len(columns):
                return Header(at + 1, delimiter, headings)
            if found > most and len(headings) > 1 and not any(map(_NUMERIC.fullmatch, headings)):
                best, most = Header(at + 1, delimiter, headings), found
    return best


def read_rows(text: str, header: Header, columns: Columns, source: str) -> Iterator[TableRow]:
    """Yield the rows under the header, without empty ones, rules and comments. `source` names the file."""
    lines, (line, delimiter, headings) = text.split("\n"), header
    _check_header(header, lines, columns, source)
    width = max(at for at, heading in enumerate(headings, 1) if heading)
    is_indented = delimiter in (",", ";", "\t") and columns.get(headings[0]) == "names"
    count = 0
    try:
        for padded in _split(lines[line - 1 :], delimiter):
            start, place, cells = line, f"{source}, line {line}", [cell.strip() for cell in padded]
            line += 1 + "".join(padded).count("\n")
            if any("\n" in cell and cell.count(delimiter) >= len(columns) - 1 for cell in padded):
                raise InputError(f"{place}: a quote is not closed on this line. Close it.")
            if start == header.line or _RULE.fullmatch("".join(cells)):
                continue
            if cells[0].startswith("#") and not (any(cells[1:]) and "names" in columns.values()):
                continue  # a name, unlike a number, may start with #
            if delimiter == " " and cells[0] == str(count) and len(cells) == width + 1 and cells[-1]:
                del cells[0]  # pandas prints its index without a heading
            # A split number pushes the last value into an ignored column, where only the width shows it.
            is_pushed = len(cells) > len(headings) and headings[width - 1] not in columns and cells[width - 1]
            if is_pushed or any(cells[width:]):
                raise InputError(
                    f"{place}: {quote(lines[start - 1])} has more cells than the header. Put quotes around a name "
                    f"or number that holds {delimiter!r}, or give the extra column a heading."
                )
            raw = lines[start - 1].removeprefix('"') if is_indented else ""
            named = dict.fromkeys(columns, "") | dict(zip(headings, cells, strict=False))
            yield TableRow(place, named, len(raw) - len(raw.lstrip(" ")))
            count += 1
    except csv.Error:
        raise InputError(f"{source}, line {line}: a cell is too long. Is a quote left open?") from None


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def _split(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each row, with their padding. The first line is the header."""
    rows: Iterable[list[str]] = ()
    if delimiter != _PRINTED:
        rows = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    elif len(lines) > 1 and re.fullmatch(r" *[-=]+(?: +[-=]+)+ *", lines[1]):
        starts = [dashes.start() for dashes in re.finditer(r"[-=]+", lines[1])][1:]
        rows = (_cut(line, starts) for line in lines)
    elif len(lines) > 1 and lines[1].strip() and _RULE.fullmatch(lines[1]):
        bar = re.compile(r"(?<!\\)\|" if "|" in lines[0] else "[│┃║]")
        # A document may go on after the empty line that follows its table's last row.
        last = max((at for at, line in enumerate(lines) if bar.search(line)), default=0)
        end = next((at for at in range(last, len(lines)) if not lines[at].strip()), None)
        rows = ([_without_markdown(cell) for cell in bar.split(line)] for line in lines[:end])
    return iter(rows)


def _cut(line: str, starts: list[int]) -> list[str]:
    """Cut a line at the columns of the rule, unless wide letters or an edit have moved the cells."""
    if any(line[start - 1 : start].strip() for start in starts):
        return re.split(r" {2,}", line.strip())
    return [line[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True)]


def _without_markdown(cell: str) -> str:
    return re.sub(r"\\([|_])", r"\1", re.sub(r"(\*\*|`)(.+)\1", r"\2", cell))


def _check_header(header: Header, lines: list[str], columns: Columns, source: str) -> None:
    place = f"{source}, line {header.line}"
    others = {_key(heading): heading for heading in header.headings if heading not in columns}
    for column, unit in columns.items():
        count = header.headings.count(column)
        if count > 1:
            raise InputError(f"{place}: the column {column!r} appears {count} times. Keep one.")
        if not count:
            fault = f"the column {column!r} is missing."
            if nearest := difflib.get_close_matches(_key(column), others, n=1, cutoff=0.5):
                fault = f"unknown column {quote(others[nearest[0]])}. Did you mean {column!r}?"
            if unit != "names":  # renaming forward_s alone would be wrong by a factor of 1000
                fault += f" It holds {unit}: convert values that are in another unit."
            raise InputError(f"{place}: {fault} The columns are {','.join(columns)}.")
    # Sorting a whole sheet moves rows above the header, where they would pass for titles.
    for line, title in enumerate(lines[: header.line - 1], 1):
        cells = next(_split([title[:_MAX_HEADER_CHARACTERS]], header.delimiter), [])
        named = dict(zip(header.headings, map(str.strip, cells), strict=False))
        if all(unit == "names" or _NUMERIC.fullmatch(named.get(column, "")) for column, unit in columns.items()):
            raise InputError(
                f"{source}, line {line}: {quote(title)} looks like a row of the table, but stands above the header "
                f"on line {header.line}. Move the header to the top, and keep the rows in their order under it."
            )


def read_numbers(
    rows: Sequence[TableRow], columns: Columns, *, prefer_point: bool, prefer_thousands: bool = False
) -> list[dict[str, Decimal]]:
    """Read each row's bytes and times, by their headings.

    A number with one reading proves the decimal mark of its column, or else of the whole table. Where there is no
    proof at all, `prefer_point` takes a point in a time for a decimal point, and `prefer_thousands` takes a size
    such as 4,096 for a whole number.
    """
    readings = {name: [_readings(row, name) for row in rows] for name, unit in columns.items() if unit != "names"}
    in_table = _proven(cell for column in readings.values() for cell in column)
    times = (row.cells[name] for row in rows for name, unit in columns.items() if unit == "milliseconds")
    if not in_table and prefer_point and any("." in time for time in times):
        in_table = {"."}
    numbers: list[dict[str, Decimal]] = [{} for _ in rows]
    for name, column in readings.items():
        marks, texts = _proven(column) or in_table, [row.cells[name] for row in rows]
        mark, is_size = min(marks) if len(marks) == 1 else None, columns[name] == "bytes"
        # Among times such as 0.5, a lone 1,234 is as likely to be a slip as to be over a second.
        has_thousands = is_size or any(
            len(cell) == 1 and _THOUSANDS[min(cell)] in text for cell, text in zip(column, texts, strict=True)
        )
        for row, cell, text, values in zip(rows, column, texts, numbers, strict=True):
            place, small, value = f"{row.place}, {name}", min(cell.values()), max(cell.values())
            if small != value and mark and (has_thousands or mark in text):
                value = cell[mark]
            elif small != value and not (is_size and prefer_thousands):
                raise InputError(
                    f"{place}: {quote(text)} is ambiguous: it could be {value} or {small.normalize():f}, and the "
                    "other numbers do not settle it. Write thousands without a separator, and decimals with one "
                    f"kind of mark and a fourth digit, as in {text}0."
                )
            if is_size and value != value.to_integral_value():
                raise InputError(
                    f"{place}: {quote(text)} reads as {value:f}, which is not a whole number of bytes. "
                    "Write bytes, not kB or MB, and leave out thousands separators."
                )
            values[name] = value
    return numbers


def _readings(row: TableRow, column: str) -> _Readings:
    text, place = row.cells[column], f"{row.place}, {column}"
    digits = re.sub(r"^[-+−]", "", re.sub(r"[\s'\u2019_]", " ", text))
    readings = {
        mark: Decimal(digits.replace(_THOUSANDS[mark], "").replace(" ", "").replace(mark, "."))
        for mark, number in _NUMBERS.items()
        if len(digits) <= _MAX_NUMBER_CHARACTERS and number.fullmatch(digits)
    }
    if not readings:
        raise InputError(f"{place}: {quote(text)} is not a number. Write a plain one without a unit, such as 1024.")
    if text.startswith(("-", "−")) and any(readings.values()):
        raise InputError(f"{place}: {quote(text)} is negative. Write 0 or more.")
    return readings


def _proven(numbers: Iterable[_Readings]) -> set[str]:
    return {mark for readings in numbers if len(readings) == 1 for mark in readings}
