"""The measured costs of a collective: a latency and a cost per byte, fitted to its times at several sizes.

A user's file of such times is the result of `testbed bench`, the output of nccl-tests, or a table of bytes and ms.
"""

import itertools
import json
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from math import fsum
from pathlib import Path
from typing import Any

from testbed.collectives.nccl_output import Measured, read_nccl_output
from testbed.core.errors import InputError
from testbed.core.table import Columns, Header, TableRow, find_header, read_numbers, read_rows
from testbed.core.text import read_text
from testbed.core.units import format_duration, format_size
from testbed.schema.costs import Costs, Point, last_slope

_COLUMNS: Columns = {"bytes": "bytes", "ms": "milliseconds"}
_RANGES = {"bytes": (1, 1e15), "ms": (1e-9, 1e12)}
_WORKERS = re.compile(r"(?:n|num)?[_ ]?(?:workers|ranks|gpus)|world[_ ]?size")
_COLLECTIVE = re.compile(r"collective|op|operation")
_FORMAT = 1
_AGAIN = "Make the file with `testbed bench --collective all-reduce --size 1MB --size 8MB --out DIR`."
# A log can start with a bracket too, as in "[1,0]<stdout>:".
_JSON = re.compile(r'\s*(\{|\[\s*[\[\]{"])')
# Among small sizes, NCCL's changes of protocol raise the time in steps that look like a slope. In public logs of
# 10 GbE and InfiniBand they end below this size, and within this many times the latency.
_STEPS_END_BYTES = 10**6
_LATENCIES_BEYOND_STEPS = 10
_DISAGREEMENT = 1.5
# Where time does not grow with size, the largest size still spends this share of its time on bytes.
_LEAST_BYTE_SHARE = 1e-6


def fit(collective: str, workers: int, points: Sequence[tuple[int, float]], source: str) -> Costs | None:
    """Fit (bytes, seconds) points, whose times must be positive. With fewer than two different sizes, give None.

    The error is relative, or the largest sizes would decide the latency as well as the cost per byte.
    """
    if len({size for size, _ in points}) < 2:
        return None
    shortest_s = min(seconds for _, seconds in points)
    weighted = [((shortest_s / seconds) ** 2, size, seconds) for size, seconds in points]
    total = fsum(w for w, _, _ in weighted)
    mean_bytes = fsum(w * m for w, m, _ in weighted) / total
    mean_s = fsum(w * t for w, _, t in weighted) / total
    spread = fsum(w * (m - mean_bytes) ** 2 for w, m, _ in weighted)
    slope = fsum(w * (m - mean_bytes) * (t - mean_s) for w, m, t in weighted) / spread
    slope = max(slope, _LEAST_BYTE_SHARE * shortest_s / max(size for size, _ in points))
    latency_s = mean_s - slope * mean_bytes
    if latency_s < 0:
        latency_s = 0.0
        slope = fsum(m / t for m, t in points) / fsum((m / t) ** 2 for m, t in points)
    return Costs(
        collective=collective,
        workers=workers,
        latency_s=latency_s,
        seconds_per_byte=slope,
        sizes=len(points),
        worst_error=max(abs(latency_s + slope * m - t) / t for m, t in points),
        source=source,
    )


def load_costs(path: Path, workers: int | None = None) -> Costs:
    """Read all-reduce costs. The job's number of `workers` chooses among the runs of a log, or a table's rows."""
    path = result_in(path)
    text = read_text(path)
    if _JSON.match(text):
        workers, points = _read_bench(text, path)
        advice = f"Only trusted rows count. {_AGAIN}"
    elif runs := read_nccl_output(text, path):
        workers, points = _one_network(runs, workers)
        advice = "Run all_reduce_perf over a range, such as -b 32K -e 256M -f 2."
    elif header := find_header(text, _COLUMNS):
        points = _read_table(text, header, path, workers)
        if workers is None:
            raise InputError(f"{path} does not say on how many workers it was measured.")
        _check_agreement(str(path), points)
        advice = "Add rows up to the size of your buckets, such as 256 MB."
    else:
        raise InputError(
            f"{path} is neither the JSON of `testbed bench`, nor a table with the header bytes,ms, nor nccl-tests "
            "output with rows of times under the header 'size count type ... time algbw busbw'. Give one of those."
        )
    costs = fit("all-reduce", workers, points, str(path))
    if costs is None:
        found = "only one usable size" if points else "no usable size"
        raise InputError(f"{path} holds {found}, and a curve needs two different sizes. {advice}")
    costs = costs.model_copy(update={"curve": tuple(_medians(points).items())})
    if not _reaches_bandwidth(costs):
        raise InputError(
            f"{path} has nothing above {format_size(costs.curve[-1][0])}, and up to there the time is mostly "
            f"latency, so it does not tell the network's bandwidth. {advice}"
        )
    return costs


def result_in(path: Path) -> Path:
    return path / "result.json" if os.path.isdir(path) else path  # noqa: PTH112 (Path's may raise)


def _medians(points: Iterable[Point]) -> dict[int, float]:
    by_size = itertools.groupby(sorted(points), key=lambda point: point[0])
    return {size: statistics.median(seconds for _, seconds in own) for size, own in by_size}


def _reaches_bandwidth(costs: Costs) -> bool:
    """Tell whether at some size, by the slope up to it, the bytes took most of the time."""
    for count, (size, seconds) in enumerate(costs.curve[1:], 2):
        beyond_steps = size >= _STEPS_END_BYTES or seconds >= _LATENCIES_BEYOND_STEPS * costs.startup_s
        if beyond_steps and size * last_slope(costs.curve[:count]) >= seconds / 2:
            return True
    return False


def _one_network(runs: list[Measured], wanted: int | None) -> tuple[int, list[Point]]:
    """Pool the runs on the wanted number of ranks, unless their times show different networks."""
    counts = sorted({run.workers for run in runs})
    if len(counts) > 1 and wanted not in counts:
        other = next(run for run in runs if run.workers != runs[0].workers)
        raise InputError(
            f"{other.where}: a run on {other.workers} ranks follows one on {runs[0].workers}. "
            f"Give --workers {' or '.join(map(str, counts))}, or keep one run in the file."
        )
    runs = [run for run in runs if len(counts) == 1 or run.workers == wanted]
    if common := set.intersection(*({size for size, _ in run.points} for run in runs)):
        _check_agreement(runs[0].where, [(max(common), _medians(run.points)[max(common)]) for run in runs])
    _check_no_faster(runs)
    return runs[0].workers, [point for run in runs for point in run.points]


def _check_no_faster(runs: list[Measured]) -> None:
    """Runs with no size in common may be of two networks too: then one moves more bytes in far less time."""
    curves = [(run.where, list(_medians(run.points).items())) for run in runs]
    for (where, curve), (_, other) in itertools.permutations(curves, 2):
        size, seconds = curve[-1]
        larger = next((point for point in other if point[0] >= size), None)
        if larger and size >= _STEPS_END_BYTES and seconds > _DISAGREEMENT * larger[1]:
            raise InputError(
                f"{where}: the file holds several runs. {format_size(size)} take {format_duration(seconds)} in "
                f"this one, and {format_size(larger[0])} only {format_duration(larger[1])} in another. "
                "Keep those of one network."
            )


def _check_agreement(where: str, points: list[Point]) -> None:
    """The median of two networks, or of two settings, would describe neither. Small sizes are too noisy to tell."""
    size = max((size for size, _ in points), default=0)
    times_s = [seconds for own, seconds in points if own == size]
    if times_s and max(times_s) > _DISAGREEMENT * min(times_s):
        raise InputError(
            f"{where}: the file holds several runs, in which {format_size(size)} take from "
            f"{format_duration(min(times_s))} to {format_duration(max(times_s))}. Keep those of one network."
        )


def _read_table(text: str, header: Header, path: Path, workers: int | None) -> list[Point]:
    """Read those rows of a plain table that are all-reduces on so many workers."""
    table = list(read_rows(text, header, _COLUMNS, str(path)))
    rows = [row for row in table if not _other_test(row, workers)]
    if table and not rows:
        raise InputError(
            f"{table[0].place}: {_other_test(table[0], workers)}, "
            f"and no row is of an all-reduce on the job's {workers} workers."
        )
    # Spreadsheets that write a decimal comma also write semicolons.
    numbers = read_numbers(rows, _COLUMNS, prefer_point=header.delimiter != ";", prefer_thousands=True)
    for row, values in zip(rows, numbers, strict=True):
        for column, (least, most) in _RANGES.items():
            if not least <= float(values[column]) <= most:
                raise InputError(f"{row.place}, {column}: give a number from {least:g} to {most:g}.")
    return [(int(values["bytes"]), float(values["ms"]) / 1000) for values in numbers]


def _other_test(row: TableRow, workers: int | None) -> str | None:
    """Name the cell which shows that a row is of another collective, or of another number of workers."""
    for heading, cell in row.cells.items():
        name, letters = heading.casefold().strip("#' "), re.sub(r"[\W_]", "", cell.casefold())
        other_collective = _COLLECTIVE.fullmatch(name) and letters and not re.search("allreduce|^sum$", letters)
        count = re.fullmatch(r"(\d{1,9})(?:\.0*)?", cell) if _WORKERS.fullmatch(name) else None
        if other_collective or (count and workers and int(count[1]) != workers):
            return f"{name} is {cell!r:.40}"
    return None


def _read_bench(text: str, path: Path) -> tuple[int, list[Point]]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: damaged or cut-off JSON ({error.msg}). {_AGAIN}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: a number is too long, or the JSON is nested too deeply. {_AGAIN}") from None
    if not isinstance(document, dict):
        document = {}
    version = document.get("format")
    if isinstance(version, int) and version > _FORMAT:
        raise InputError(f"{path} has format {version}, and this version reads {_FORMAT}. Upgrade the testbed.")
    if document.get("kind") != "bench" or version != _FORMAT:
        raise InputError(f'{path} is not a result of `testbed bench`, with "kind": "bench", "format": 1. {_AGAIN}')
    if document.get("collective") != "all-reduce":
        raise InputError(f'{path}: "collective" is {document.get("collective")!r:.40}, not all-reduce. {_AGAIN}')
    workers = int(_number(document, "workers", 2, 1e9, str(path), whole=True))
    rows = document.get("rows")
    if not isinstance(rows, list):
        raise InputError(f'{path}: "rows" must be a list. {_AGAIN}')
    points = []
    for index, row in enumerate(rows, 1):
        where = f"{path}, row {index}"
        if not isinstance(row, dict) or not isinstance(row.get("trusted"), bool):
            raise InputError(f'{where}: "trusted" must be true or false. {_AGAIN}')
        if row["trusted"]:
            size = int(_number(row, "bytes", *_RANGES["bytes"], where, whole=True))
            points.append((size, _number(row, "ms", *_RANGES["ms"], where) / 1000))
    return workers, points


def _number(record: dict[str, Any], key: str, low: float, high: float, where: str, *, whole: bool = False) -> float:
    value = record.get(key)
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and numeric and low <= value <= high and not (whole and value % 1):
        return float(value)
    found = f"{value!r:.40}" if key in record else "missing"
    kind = "a whole number" if whole else "a number"
    raise InputError(f'{where}: "{key}" is {found}, but must be {kind} from {low:g} to {high:g}. {_AGAIN}')
