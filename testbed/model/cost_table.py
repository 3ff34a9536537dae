"""A plain table of all-reduce times, with the columns bytes and ms."""

import csv
import io
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from testbed.errors import InputError
from testbed.spec.costs import Point
from testbed.workloads.numerals import Numeral, read_numeral

_COLUMNS = ("bytes", "ms")
_WORKERS = re.compile(r"(?:n|num)?[_ ]?(?:workers|ranks|gpus)|world[_ ]?size")
_COLLECTIVE = re.compile(r"collective|op|operation")
_DELIMITERS = ",;\t| "
_LINES_BEFORE_THE_HEADER = 100
_MOST = {"bytes": Decimal("1e15"), "ms": Decimal("1e12")}
_LEAST = {"bytes": Decimal(1), "ms": Decimal("1e-9")}


def read_cost_table(text: str, path: Path, workers: int | None) -> list[Point] | None:
    """The all-reduces on so many workers. None if the text has no such header."""
    lines = text.split("\n")
    for number, line in enumerate(lines[:_LINES_BEFORE_THE_HEADER], 1):
        for delimiter in _DELIMITERS:
            names = [name.strip("\"' \t\xa0#").casefold() for name in line.strip(" ").split(delimiter)]
            names = list(filter(None, names)) if delimiter == " " else names
            # Any sentence splits at spaces.
            if set(_COLUMNS) <= set(names) and (delimiter != " " or len(names) == len(_COLUMNS)):
                return _points(_rows(lines[number:], number, delimiter, names, path, workers), delimiter)
    return None


def _rows(
    lines: Sequence[str], header_line: int, delimiter: str, names: list[str], path: Path, workers: int | None
) -> dict[str, tuple[Numeral, ...]]:
    """The size and the time of each row, by its place."""
    if any(names.count(column) > 1 for column in _COLUMNS):
        raise InputError(f"{path}, line {header_line}: bytes or ms appears twice. Keep one column of each.")
    body = io.StringIO("\n".join(line.strip(" ") for line in lines))
    reader, rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True), {}
    passed_over = None
    try:
        for cells in reader:
            where = f"{path}, line {header_line + reader.line_num}"
            if not re.search(r"\w", "".join(cells)) or cells[0].startswith("#"):
                continue
            if any(map(str.strip, cells[len(names) :])):
                raise InputError(
                    f"{where}: the row has more cells than the header. "
                    f"Put quotes around a number that holds {delimiter!r}."
                )
            named = dict(zip(names, cells, strict=False))
            if other := _of_another_test(named, workers):
                passed_over = passed_over or f"{where}: {other}"
                continue
            rows[where] = tuple(_numeral(named.get(column, ""), f"{where}, {column}") for column in _COLUMNS)
    except csv.Error:
        raise InputError(f"{path}: a cell is too long. Is a quote left open?") from None
    if passed_over and not rows:
        raise InputError(f"{passed_over}, and no row is of an all-reduce on the job's {workers} workers.")
    return rows


def _of_another_test(named: dict[str, str], workers: int | None) -> str | None:
    """What shows that the row is of another collective, or of another number of workers."""
    for name, cell in named.items():
        letters = re.sub(r"[\W_]", "", cell.casefold())
        other_collective = _COLLECTIVE.fullmatch(name) and letters and not re.search("allreduce|^sum$", letters)
        count = re.fullmatch(r"(\d{1,9})(?:\.0*)?", cell.strip()) if _WORKERS.fullmatch(name) else None
        if other_collective or (count and workers and int(count[1]) != workers):
            return f"{name} is {cell.strip()!r:.40}"
    return None


def _numeral(cell: str, where: str) -> Numeral:
    try:
        return read_numeral(cell.strip())
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def _points(rows: dict[str, tuple[Numeral, ...]], delimiter: str) -> list[Point]:
    marks = {numeral.proven_mark for row in rows.values() for numeral in row} - {None}
    if not marks and delimiter != ";":  # spreadsheets that write a decimal comma also write semicolons
        marks = {"."} if all("," not in time.text for _, time in rows.values()) else marks
    points = []
    for where, (size, time) in rows.items():
        if time.ambiguous and len(marks) != 1:
            raise InputError(
                f"{where}, ms: {time.text!r} may hold decimals or thousands. Write thousands without a "
                f"separator, and decimals with a fourth digit, as in {time.text}0."
            )
        ms = time.readings[str(*marks)] if time.ambiguous else max(time.readings.values())
        size_bytes = max(size.readings.values())  # 1.024 can only be thousands
        for column, value in zip(_COLUMNS, (size_bytes, ms), strict=True):
            if not _LEAST[column] <= value <= _MOST[column]:
                raise InputError(f"{where}, {column}: give a number from {_LEAST[column]:g} to {_MOST[column]:g}.")
        if size_bytes % 1:
            raise InputError(f"{where}, bytes: {size.text!r} is no whole number. Write bytes, not kB or MB.")
        points.append((int(size_bytes), float(ms) / 1000))
    return points
