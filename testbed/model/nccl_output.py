"""The table that nccl-tests' all_reduce_perf prints, out of a job's log."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from testbed.errors import InputError
from testbed.spec.costs import bus_factor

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
# Open MPI tags each write, so its tag can stand inside a row. The others are from srun, MPICH and kubectl.
_PREFIX = re.compile(r"\[\d+,\d+\] ?<std(?:out|err)>:|^\s*\d+:(?=\s|$)|^\[\d+\]|^\d{4}-\d\d-\d\dT\S+")
_NAME = re.compile(r"Collective test starting:\s*(\S+)")
_RANK = re.compile(r"#\s*Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?(?:Pid|on)\b")
_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+N)\s+type\s.*")
_UNITS = re.compile(r"\(B\)\s+\(elements\)\s+\((\w+)\)")
_ROW = re.compile(r"(?<![\w.,-])\d{1,15}\s+\d{1,15}\s+(?:" + "|".join(_TYPE_BYTES) + r")\b.*")
_ROW_START = re.compile(r"\s*\d[\d,.]*(?:\s+\d|\s*$)")
_LOG = re.compile(r"NCCL (?:INFO|WARN|TRACE|version)")
_FAILED = re.compile(r"Out of bounds values\s*:\s*0*[1-9]")
_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,15})?(?:[eE][+-]?\d\d?)?")
_OTHER = "Give the output of all_reduce_perf."
_WHOLE = "Give the complete output of all_reduce_perf, unedited."
_WRONG = "the run reports wrong values, so its times mean nothing. Repair the cluster and run it again."


@dataclass(frozen=True)
class _Row:
    where: str
    size_bytes: int
    seconds: float
    ratio: tuple[float, float]
    """The bounds on busbw / algbw that the printed digits allow."""


@dataclass
class _Run:
    groups: dict[str | None, set[int]] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    unit_s: float | None = None
    rows: list[_Row] = field(default_factory=list)


def read_nccl_output(text: str, path: Path) -> tuple[int, list[tuple[int, float]]]:
    """The number of ranks, and the out-of-place (bytes, seconds) of every row."""
    runs = _runs(text, path)
    if not runs:
        raise InputError(
            f"{path} is neither the JSON of `testbed bench` nor nccl-tests output with rows of times under "
            "the header 'size count type ... time algbw busbw'. Give one of those."
        )
    workers = _workers(runs[0])
    for run in runs[1:]:
        if (other := _workers(run)) != workers:
            raise InputError(
                f"{run.rows[0].where}: a run on {other} ranks follows one on {workers}. Keep one run per file."
            )
    return workers, [(row.size_bytes, row.seconds) for run in runs for row in run.rows]


def _runs(text: str, path: Path) -> list[_Run]:
    runs = [_Run()]
    interrupted = False
    for number, raw in enumerate(text.split("\n"), 1):
        line, where = _PREFIX.sub("", raw), f"{path}, line {number}"
        rank, header = _RANK.search(line), _HEADER.search(line)
        if (rank or header) and runs[-1].rows:
            runs.append(_Run())
        run = runs[-1]
        if (name := _NAME.search(line)) and "all_reduce" not in name[1]:
            raise InputError(f"{where}: this is the output of {name[1]:.40}. {_OTHER}")
        if _FAILED.search(line):
            raise InputError(f"{where}: {_WRONG}")
        if "Avg bus bandwidth" in line and run.rows:
            # Whatever the job prints after the table is no damaged row.
            runs.append(_Run())
        elif rank:
            run.groups.setdefault(rank[2], set()).add(int(rank[1]))
        elif header:
            run.columns = header[0].split()
            if not {"time", "algbw", "busbw"} <= set(run.columns):
                raise InputError(f"{where}: the header lacks time, algbw or busbw. {_WHOLE} Do not use -C 1.")
            # The oldest layout has no line of units.
            run.unit_s = _UNIT_S["ms"] if run.columns[0] == "bytes" else None
        elif units := _UNITS.search(line):
            run.unit_s = _UNIT_S.get(units[1])
        elif _LOG.search(line):
            # A row that a message splits is left out, since the host name sticks to its last cell.
            interrupted = interrupted or bool(_ROW.search(line))
        elif cells := _ROW.search(line):
            interrupted = False
            if row := _row(cells[0].split(), run, where):
                run.rows.append(row)
        elif run.columns and not interrupted and _ROW_START.match(line):
            raise InputError(f"{where}: the row is cut off or damaged. Delete the line, or run the test again.")
    return [run for run in runs if run.rows]


def _row(cells: list[str], run: _Run, where: str) -> _Row | None:
    if not run.columns or run.unit_s is None:
        raise InputError(f"{where}: no header above this row names its columns and unit of time. {_WHOLE}")
    if len(cells) < len(run.columns):
        raise InputError(f"{where}: the row is cut off or damaged. Delete the line, or run the test again.")
    named = list(zip(run.columns, cells, strict=False))
    # Out-of-place comes first, under the same names as in-place.
    first = dict(reversed(named))
    wrong = [cell for column, cell in named if column == "#wrong"]
    if any(cell != "N/A" and _bounds(cell, where)[0] > 0 for cell in wrong):
        raise InputError(f"{where}: {_WRONG}")
    size = int(cells[0])
    if (
        first.get("redop") == "none"
        or first.get("root", "-1") != "-1"
        or size != int(cells[1]) * _TYPE_BYTES[cells[2]]
    ):
        raise InputError(f"{where}: the size, count, redop or root is that of another collective. {_OTHER}")
    if size == 0 or first["time"] == "N/A":
        return None
    # On two ranks, nothing else tells sendrecv from all-reduce.
    if wrong == ["0", "N/A"] and cells[run.columns.index("time") + 4] != "N/A":
        raise InputError(f"{where}: only out-of-place values were checked, as in sendrecv_perf. {_OTHER}")
    time, algbw, busbw = (_bounds(first[column], where) for column in ("time", "algbw", "busbw"))
    if time[0] <= 0:
        raise InputError(f"{where}: the time is zero. Delete the line, or run larger sizes on two or more ranks.")
    per_unit = size / run.unit_s / 1e9
    if per_unit / time[1] > 1.01 * algbw[1] or per_unit / time[0] < 0.99 * algbw[0]:
        raise InputError(f"{where}: algbw is not size / time in the header's units. {_WHOLE}")
    ratio = (busbw[0] / algbw[1], busbw[1] / algbw[0] if algbw[0] > 0 else float("inf"))
    return _Row(where, size, float(first["time"]) * run.unit_s, ratio)


def _bounds(cell: str, where: str) -> tuple[float, float]:
    """The least and the greatest value that would be printed as this cell."""
    if not _NUMBER.fullmatch(cell):
        raise InputError(f"{where}: {cell[:40]!r} is not a number, so the row is cut off or damaged. {_WHOLE}")
    half_digit = 0.5001 * 10.0 ** int(Decimal(cell).as_tuple().exponent)
    return float(cell) - half_digit, float(cell) + half_digit


def _workers(run: _Run) -> int:
    where = run.rows[0].where
    if not run.groups:
        return _workers_from_ratio(run)
    ranks = next(iter(run.groups.values()))
    # A split job numbers its ranks across all groups, and each group runs a collective of its own.
    workers = len(ranks) if len(run.groups) > 1 else max(ranks) + 1
    if workers < 2:
        raise InputError(f"{where}: the run has one rank. Use two or more; across hosts, build with MPI=1.")
    for row in run.rows:
        if not row.ratio[0] <= bus_factor("all-reduce", workers) <= row.ratio[1]:
            raise InputError(
                f"{row.where}: busbw / algbw is not that of an all-reduce on the {workers} ranks listed. {_WHOLE}"
            )
    return workers


def _workers_from_ratio(run: _Run) -> int:
    low, high = max(row.ratio[0] for row in run.rows), min(row.ratio[1] for row in run.rows)
    if low <= high < 2:
        # The ratio is 2 − 2/n.
        fewest, most = -int(-2 / (2 - low) // 1), int(2 / (2 - high))
        if fewest == most >= 2:
            return most
    raise InputError(
        f"{run.rows[0].where}: the run has no '# Rank' lines, and busbw / algbw does not fit exactly one number "
        f"of ranks in an all-reduce. {_WHOLE}"
    )
