"""Reads the tables that nccl-tests' all_reduce_perf prints, out of a job's log that may hold much else."""

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from testbed.collectives import algorithm_of
from testbed.core.errors import InputError
from testbed.schema.costs import Point

_TYPE_BYTES = {
    name: size
    for size, names in {
        1: "char int8 uint8 f8e4m3 f8e5m2",
        2: "half bfloat16",
        4: "int int32 uint32 float",
        8: "int64 uint64 double",
    }.items()
    for name in names.split()
}
_UNIT_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_TIMES = ("time", "algbw", "busbw")
_CHECKS = ("#wrong", "error", "res")
_OPERATIONS = "sum|prod|max|min|avg|mulsum|none"
# Open MPI tags each write, so its tag can stand inside a row. The others are from srun, MPICH and kubectl.
_PREFIX = re.compile(r"\[\d+,\d+\] ?<std(?:out|err)>:|^\s*\d+:(?=\s|$)|^\[\d+\]|^\d{4}-\d\d-\d\dT\S+")
_NAME = re.compile(r"Collective test starting:\s*(\S+)")
_RANK = re.compile(r"#\s*Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?(?:Pid|on)\b")
_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+N)\s+type\s.*")
_UNITS = re.compile(r"\(B\)\s+\(elements\)\s+\((\w+)\)")
_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,15})?(?:[eE][+-]?\d\d?)?")
_ROW = re.compile(
    r"(?<![\w.,:-])\d{1,15}\s+\d{1,15}\s+"
    rf"(?:(?:{'|'.join(_TYPE_BYTES)})\b|[A-Za-z]\w*\s+(?:{_OPERATIONS}|\d+\.\d)).*"
)
_REST_OF_ROW = re.compile(rf"(?<![\w.,:-]){_NUMBER.pattern}\s+\d+\.\d+\s+\d+\.\d+.*")
_CELL = re.compile(rf"{_NUMBER.pattern}|-1|N/A|{_OPERATIONS}")
# A row is written in three parts, and a message can stick to the last cell of each, even with a digit.
_STUCK_CELL = re.compile(rf"\de[+-]\d\d|0|-?\d|N/A|{_OPERATIONS}")
_ROW_START = re.compile(r"\s*\d[\d,.]*(?:\s+\d|\s*$)")
_LOG = re.compile(r"[NR]CCL (?:INFO|WARN|TRACE|version)")
_FAILED = re.compile(r"Out of bounds values\s*:\s*0*[1-9]")
_OTHER = "Give the output of all_reduce_perf."
_WHOLE = "Give the complete output of all_reduce_perf, unedited."
_WRONG = "the run reports wrong values, so its times mean nothing. Repair the cluster and run it again."
_CUT_OFF = "the row is cut off or damaged. Delete the line, or run the test again."


class Measured(NamedTuple):
    """One run of all-reduces."""

    where: str
    workers: int
    points: list[Point]


class _NoAllReduceError(InputError):
    """The run is not known to be an all-reduce among several ranks. It is passed over if another one is."""


class _WrongValuesError(InputError):
    """The run computed wrong sums. That is refused even in a row that other output has split."""


@dataclass
class _Line:
    """The cells of one row, which other output may have spread over several lines."""

    where: str
    cells: list[str]
    split: bool = False


class _Row(NamedTuple):
    """One size and its out-of-place time."""

    where: str
    point: Point
    ratio: tuple[float, float]
    """The bounds on busbw / algbw that the printed digits allow."""


@dataclass
class _Run:
    name: tuple[str, str] | None = None
    """The place that names the test, and its name. Old versions print none."""
    groups: dict[str | None, set[int]] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    unit_s: float | None = None
    lines: list[_Line] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def read_nccl_output(text: str, path: Path) -> list[Measured]:
    """Return the out-of-place times of every all-reduce run. The list is empty if the text holds no table."""
    found, others = [], []
    for run in _runs(text, path):
        try:
            found.append(_measured(run))
        except _NoAllReduceError as error:
            others.append(error)
    if others and not found:
        raise others[0]
    return found


def _runs(text: str, path: Path) -> list[_Run]:
    runs = [_Run()]
    for number, raw in enumerate(text.split("\n"), 1):
        line, where = _PREFIX.sub("", raw), f"{path}, line {number}"
        name, rank, header = _NAME.search(line), _RANK.search(line), _HEADER.search(line)
        if (name or rank or header) and runs[-1].lines:
            runs.append(_Run())
        run = runs[-1]
        if name:
            runs[-1] = _Run(name=(where, name[1]))
        elif _FAILED.search(line):
            run.faults.append(f"{where}: {_WRONG}")
        elif "Avg bus bandwidth" in line:
            runs.append(_Run())  # whatever the job prints after the table is no damaged row
        elif rank:
            run.groups.setdefault(rank[2], set()).add(int(rank[1]))
        elif header:
            run.columns = header[0].split()
            if not set(_TIMES) <= set(run.columns):
                run.faults.append(f"{where}: the header lacks time, algbw or busbw. {_WHOLE} Do not use -C 1.")
            # The oldest layout has no line of units.
            run.unit_s = _UNIT_S["ms"] if run.columns[0] == "bytes" else None
        elif units := _UNITS.search(line):
            run.unit_s = _UNIT_S.get(units[1])
        else:
            _take_cells(run, line, where)
    return [run for run in runs if run.lines]


def _take_cells(run: _Run, line: str, where: str) -> None:
    """Begin a row, or go on with one that other output has interrupted."""
    message = _LOG.search(line)
    own = line[: message.start()] if message else line
    last = run.lines[-1] if run.lines else None
    unfinished = last if last and len(last.cells) < len(run.columns) else None
    if row := _ROW.search(own):
        cells = row[0].split()
        times = [cell for column, cell in zip(run.columns, cells, strict=False) if column in _TIMES]
        if message or not all(map(_CELL.fullmatch, times)):
            kept = cells[:3] + _before_other_output(cells[3:])
            run.lines.append(_Line(where, kept, split=bool(message) or len(cells) > len(kept) + 1))
        else:
            run.lines.append(_Line(where, cells))
    elif unfinished and (rest := _REST_OF_ROW.search(own)):
        unfinished.cells += _before_other_output(rest[0].split())
        unfinished.split = True
    elif message:
        if unfinished:
            unfinished.split = True
    elif run.columns and not (last and last.split) and _ROW_START.match(line):
        run.faults.append(f"{where}: {_CUT_OFF}")


def _before_other_output(words: list[str]) -> list[str]:
    for index, word in enumerate(words):
        if not _CELL.fullmatch(word):
            stuck = _STUCK_CELL.match(word)
            return words[:index] + ([stuck[0]] if stuck else [])
    return words


def _measured(run: _Run) -> Measured:
    where = run.lines[0].where
    if run.name and "all_reduce" not in run.name[1]:
        raise _NoAllReduceError(f"{run.name[0]}: this is the output of {run.name[1]:.40}. {_OTHER}")
    if not run.columns or run.unit_s is None:
        raise InputError(f"{where}: no header above this row names its columns and unit of time. {_WHOLE}")
    for line in run.lines:
        if len(line.cells) >= len(run.columns):
            _check_collective(line, run.columns)
    if run.faults:
        raise InputError(run.faults[0])
    rows = []
    for line in run.lines:
        try:
            rows += _rows(line, run.columns, run.unit_s)
        except InputError as error:
            if isinstance(error, _WrongValuesError) or not line.split:
                raise
    if not rows and any(line.split for line in run.lines):
        raise InputError(
            f"{where}: NCCL's log split the rows, and they cannot be joined again. "
            "Run the test without NCCL_DEBUG, or with NCCL_DEBUG_FILE."
        )
    if not rows:
        raise _NoAllReduceError(f"{where}: no row of this run has both a size and a time. {_WHOLE}")
    workers = _workers(run, rows)
    # On two ranks, all-reduce has the bus bandwidth of sendrecv, whose old table names no operation.
    if workers == 2 and not {"redop", "op"} & set(run.columns):
        raise _NoAllReduceError(f"{where}: the table has no redop, as in sendrecv_perf. {_OTHER}")
    return Measured(where, workers, [row.point for row in rows])


def _check_collective(line: _Line, columns: list[str]) -> None:
    named = list(zip(columns, line.cells, strict=False))
    size, count, kind = int(line.cells[0]), int(line.cells[1]), line.cells[2]
    if (
        ("redop", "none") in named
        or dict(named).get("root", "-1") != "-1"
        or (kind in _TYPE_BYTES and size != count * _TYPE_BYTES[kind])
    ):
        raise _NoAllReduceError(
            f"{line.where}: the size, count, redop or root is that of another collective. {_OTHER}"
        )
    unchecked = [cell == "N/A" for column, cell in named if column in _CHECKS]
    if size and unchecked == [False, True] and dict(named).get("time") != "N/A":
        raise _NoAllReduceError(
            f"{line.where}: only out-of-place values were checked, as in sendrecv_perf. {_OTHER}"
        )


def _rows(line: _Line, columns: list[str], unit_s: float) -> list[_Row]:
    """Return the line's row, or no row if it timed nothing."""
    where, named = line.where, list(zip(columns, line.cells, strict=False))
    if len(line.cells) < len(columns):
        raise InputError(f"{where}: {_CUT_OFF}")
    # Out-of-place comes first, under the same names as in-place.
    first, size = dict(reversed(named)), int(line.cells[0])
    if size == 0 or first["time"] == "N/A":
        return []
    time, algbw, busbw = (_bounds(first[column], where) for column in _TIMES)
    if time[0] <= 0:
        raise InputError(f"{where}: the time is zero. Delete the line, or run larger sizes on two or more ranks.")
    per_unit = size / unit_s / 1e9
    if per_unit / time[1] > 1.01 * algbw[1] or per_unit / time[0] < 0.99 * algbw[0]:
        raise InputError(f"{where}: algbw is not size / time in the header's units. {_WHOLE}")
    if any(column == "#wrong" and cell != "N/A" and _bounds(cell, where)[0] > 0 for column, cell in named):
        raise _WrongValuesError(f"{where}: {_WRONG}")
    ratio = (busbw[0] / algbw[1], busbw[1] / algbw[0] if algbw[0] > 0 else math.inf)
    return [_Row(where, (size, float(first["time"]) * unit_s), ratio)]


def _bounds(cell: str, where: str) -> tuple[float, float]:
    """Return the least and the greatest value that would be printed as this cell."""
    if not _NUMBER.fullmatch(cell):
        raise InputError(f"{where}: {cell[:40]!r} is not a number, so the row is cut off or damaged. {_WHOLE}")
    half_digit = 0.5001 * 10.0 ** int(Decimal(cell).as_tuple().exponent)
    return float(cell) - half_digit, float(cell) + half_digit


def _workers(run: _Run, rows: list[_Row]) -> int:
    if not run.groups:
        return _workers_from_ratio(rows)
    ranks = next(iter(run.groups.values()))
    # A split job numbers its ranks across all groups, and each group runs a collective of its own.
    workers = len(ranks) if len(run.groups) > 1 else max(ranks) + 1
    if workers < 2:
        raise _NoAllReduceError(
            f"{rows[0].where}: the run has one rank. Use two or more; across hosts, build with MPI=1."
        )
    for row in rows:
        if not row.ratio[0] <= algorithm_of("all-reduce").bus_factor(workers) <= row.ratio[1]:
            raise _NoAllReduceError(
                f"{row.where}: busbw / algbw is not that of an all-reduce on the {workers} ranks listed. {_WHOLE}"
            )
    return workers


def _workers_from_ratio(rows: list[_Row]) -> int:
    low, high = max(row.ratio[0] for row in rows), min(row.ratio[1] for row in rows)
    if low <= high < 2:
        # The ratio is 2 − 2/n.
        fewest, most = math.ceil(2 / (2 - low)), int(2 / (2 - high))
        if fewest == most >= 2:
            return most
    raise _NoAllReduceError(
        f"{rows[0].where}: the run has no '# Rank' lines, and busbw / algbw does not fit exactly one number "
        f"of ranks in an all-reduce. {_WHOLE}"
    )
