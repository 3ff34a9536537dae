"""Finds the workload table's cells in text that a spreadsheet saved."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from testbed.errors import InputError
from testbed.workloads.drawn import is_rule, undraw
from testbed.workloads.rows import MAX_ROWS, quote, too_many_layers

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
