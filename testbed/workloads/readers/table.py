"""The workload table: layer,bytes,forward_ms,backward_ms, input layer first.

Finds the workload table's cells in text that a spreadsheet saved.

Tables that were printed for people: Markdown, and the formats of tabulate and pandas.
"""

import csv
import difflib
import io
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.core.limits import MAX_WORKLOAD_BYTES
from testbed.schema.workload import Layer
from testbed.workloads.readers.rows import (
    MAX_ROWS,
    Numeral,
    Row,
    fold,
    quote,
    read_numeral,
    too_many_bytes,
    too_many_layers,
)
from testbed.workloads.readers.summaries import ROUNDING, TOTAL, without_summaries

_RULE = re.compile(r"[-=+|:~`\s\u2500-\u257f]+")
_COLUMN_RULE = re.compile(r" *(?:[-=]+ +){3,}[-=]+ *")
_EMPHASIS = re.compile(r"(\*\*|`)(.+)\1")


def is_rule(line: str) -> bool:
    return _RULE.fullmatch(line) is not None


def undraw(text: str) -> str:
    """Turn such a table into delimited text, line for line. Any other text stays as it is."""
    lines = text.split("\n")
    for number, line in enumerate(lines[:200]):
        if not all(word in line.lower() for word in ("layer", "byte")):
            continue
        below = lines[number + 1] if number + 1 < len(lines) else ""
        if _COLUMN_RULE.fullmatch(below):
            starts = [match.start() for match in re.finditer(r"[-=]+", below)][1:]
            table = ["" if is_rule(each) else _cut(each, starts) for each in lines[number:]]
        elif line.count(bar := max("|│┃║", key=line.count)) >= 3 and is_rule(below):
            bars = "|" if bar == "|" else "│┃║"  # a header's may be heavier than those of the rows
            table = ["" if is_rule(each) else _unbar(each, bars) for each in _without_prose(lines[number:], bars)]
        else:
            continue
        return "\n".join([*lines[:number], *table])
    return text


def _cut(line: str, starts: list[int]) -> str:
    """At the columns of the rule, unless wide letters or an edit have moved the cells."""
    if any(line[start - 1 : start].strip() for start in starts):
        return _join(re.split(r" {2,}", line.strip()))
    return _join([line[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True)])


def _without_prose(lines: list[str], bars: str) -> list[str]:
    """A document may go on after the empty line that follows its table's last row."""
    last = max(number for number, line in enumerate(lines) if any(bar in line for bar in bars))
    return lines[: next((number for number in range(last, len(lines)) if not lines[number].strip()), None)]


def _unbar(line: str, bars: str) -> str:
    cells = re.split(rf"(?<!\\)[{bars}]", line)
    return _join([_EMPHASIS.sub(r"\2", cell).replace("\\|", "|").replace("\\_", "_") for cell in cells])


def _join(cells: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="").writerow(cell.strip() for cell in cells)
    return text.getvalue()


COLUMNS = ("layer", "bytes", "forward_ms", "backward_ms")

_HEADER = ",".join(COLUMNS)
_UNITS = {"bytes": "bytes", "forward_ms": "milliseconds", "backward_ms": "milliseconds"}
_DELIMITERS = ",;\t|│ "
_MAX_TITLE_ROWS = 100
_MAX_HEADER_CHARACTERS = 20_000
_LINE_WITH_WORDS = re.compile(r"^[^\w\n]*\w.*", re.MULTILINE)
_NUMERIC = re.compile(r"[0-9][0-9.,\s]*")


class Cells(NamedTuple):
    line: int
    layer: str
    bytes: str
    forward_ms: str
    backward_ms: str
    indent: int
    """The spaces before its name, where those cannot be padding."""


class Sheet(NamedTuple):
    delimiter: str
    rows: list[Cells]


class _Header(NamedTuple):
    line: int
    end: int
    delimiter: str
    names: list[str]

    def positions(self, column: str) -> list[int]:
        return [index for index, name in enumerate(self.names) if _key(name) == _key(column)]


def read_sheet(text: str, source: str) -> Sheet:
    """The four columns of every row that is not empty, as text."""
    text = undraw(text)
    lines = text.split("\n")
    header = _find_header(text, source)
    indices = [_index(column, header, source) for column in COLUMNS]
    _check_titles(text, header, indices[1:], source)
    last_named = max(index for index, name in enumerate(header.names) if name)
    rows: list[Cells] = []
    for line, cells in _body(text, header, source):
        if header.delimiter == " " and len(cells) == len(header.names) + 1 and cells[0] == str(len(rows)):
            del cells[0]  # pandas prints its index without a heading
        # A split number pushes the last value into an ignored column, where only the width shows it.
        pushed = len(cells) > len(header.names) and last_named not in indices and cells[last_named]
        if pushed or any(cells[last_named + 1 :]):
            raise InputError(
                f"{source}, line {line}: {quote(header.delimiter.join(cells))} has more cells than the "
                f"header. Put quotes around a name or number that holds {header.delimiter!r}, "
                "or give the extra column a heading."
            )
        cells += [""] * (last_named + 1 - len(cells))
        layer, size, forward, backward = (cells[index] for index in indices)
        start = lines[line - 1].removeprefix('"') if indices[0] == 0 and header.delimiter in ",;\t" else ""
        rows.append(Cells(line, layer, size, forward, backward, len(start) - len(start.lstrip(" "))))
        if len(rows) > MAX_ROWS:
            raise too_many_layers(source)
    if not rows:
        raise InputError(f"{source} has no rows under its header on line {header.line}. Add one per layer.")
    return Sheet(header.delimiter, rows)


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _top_lines(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    line, start = 1, 0
    for match in islice(_LINE_WITH_WORDS.finditer(text), _MAX_TITLE_ROWS):
        line += text.count("\n", start, match.start())
        start = match.start()
        yield line, match


def _find_header(text: str, source: str) -> _Header:
    """The first line that names every column, or else the one that comes nearest."""
    wanted = {_key(column) for column in COLUMNS}
    declared = re.match(r'\s*"?sep=([^\w\n"])', text, re.IGNORECASE)
    best, best_score = None, 0
    for line, match in _top_lines(text):
        if not re.search("layer|byte|forward|backward", _key(match[0][:_MAX_HEADER_CHARACTERS])):
            continue
        for delimiter in (declared[1] if declared else "") + _DELIMITERS:
            names = _split(match[0], delimiter)
            score = len(wanted & {_key(name) for name in names})
            header = _Header(line, match.end(), delimiter, names)
            # Any sentence splits at spaces, and a title may well list the columns.
            if delimiter == " " and (len(list(filter(None, names))) != len(COLUMNS) or "," in match[0]):
                continue
            if score == len(COLUMNS):
                return header
            if score > best_score and len(names) > 1 and not any(map(_NUMERIC.fullmatch, names)):
                best, best_score = header, score
    if best is None:
        raise InputError(
            f"{source} is neither a PipeDream graph.txt nor a workload table. "
            f"A table starts with the header {_HEADER}, and has one row per layer."
        )
    return best


def _index(column: str, header: _Header, source: str) -> int:
    place = f"{source}, line {header.line}"
    positions = header.positions(column)
    if len(positions) == 1:
        return positions[0]
    if positions:
        raise InputError(f"{place}: the column {column!r} appears {len(positions)} times. Keep one.")
    others = {_key(name): name for name in header.names if _key(name) not in map(_key, COLUMNS)}
    nearest = difflib.get_close_matches(_key(column), others, n=1, cutoff=0.5)
    fault = (
        f"unknown column {quote(others[nearest[0]])}. Did you mean {column!r}?"
        if nearest
        else f"the column {column!r} is missing."
    )
    # Renaming forward_s alone would be wrong by a factor of 1000.
    unit = f" It holds {_UNITS[column]}: convert values that are in another unit." if column in _UNITS else ""
    raise InputError(f"{place}: {fault}{unit} The columns are {_HEADER}.")


def _check_titles(text: str, header: _Header, numeric: list[int], source: str) -> None:
    """Sorting a whole sheet moves layers above the header, where they would pass for titles."""
    for line, match in _top_lines(text):
        if line >= header.line:
            return
        cells = _split(match[0], header.delimiter)
        if all(index < len(cells) and _NUMERIC.fullmatch(cells[index]) for index in numeric):
            raise InputError(
                f"{source}, line {line}: {quote(match[0])} looks like a layer, but stands above the header "
                f"on line {header.line}. Move the header to the top, and the input layer under it."
            )


def _body(text: str, header: _Header, source: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text[header.end :]), delimiter=header.delimiter, skipinitialspace=True)
    lines_read = 0
    try:
        for raw in reader:
            line, spanned = header.line + lines_read, reader.line_num - lines_read
            lines_read = reader.line_num
            if is_rule("".join(raw) or " "):
                continue
            if spanned > 1 and any("\n" in cell and cell.count(header.delimiter) >= 3 for cell in raw):
                raise InputError(f"{source}, line {line}: a quote is not closed on this line. Close it.")
            cells = [cell.strip() for cell in raw]
            if not (cells[0].startswith("#") and not any(cells[1:])):
                yield line, cells
    except csv.Error:
        raise InputError(
            f"{source}, line {header.line + lines_read}: a cell is too long. Is a quote left open?"
        ) from None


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
