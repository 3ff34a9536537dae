"""All-reduce costs from a file: the result of `testbed bench`, or the output of nccl-tests."""

import json
import re
from pathlib import Path
from typing import Any

from testbed.errors import InputError
from testbed.model.fit import fit
from testbed.model.nccl_output import read_nccl_output
from testbed.spec.costs import Costs
from testbed.spec.text import read_text

_FORMAT = 1
_AGAIN = "Make the file with `testbed bench --collective all-reduce --size 1MB --size 8MB --out DIR`."
# A log can start with a bracket too, as in "[1,0]<stdout>:".
_JSON = re.compile(r'\s*(\{|\[\s*[\[\]{"])')


def load_costs(path: Path) -> Costs:
    try:
        if path.is_dir():
            path /= "result.json"
    except OSError:
        pass  # read_text names the cause
    text = read_text(path)
    if _JSON.match(text):
        workers, points = _read_bench(text, path)
        advice = f"Only trusted rows count. {_AGAIN}"
    else:
        workers, points = read_nccl_output(text, path)
        advice = "Run all_reduce_perf over a range, such as -b 32K -e 256M -f 2."
    costs = fit("all-reduce", workers, points, str(path))
    if costs is None:
        found = "only one usable size" if points else "no usable size"
        raise InputError(f"{path} holds {found}, and a fit needs two different sizes. {advice}")
    return costs


def _read_bench(text: str, path: Path) -> tuple[int, list[tuple[int, float]]]:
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
            size = int(_number(row, "bytes", 1, 1e15, where, whole=True))
            points.append((size, _number(row, "ms", 1e-9, 1e12, where) / 1000))
    return workers, points


def _number(record: dict[str, Any], key: str, low: float, high: float, where: str, *, whole: bool = False) -> float:
    value = record.get(key)
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and numeric and low <= value <= high and not (whole and value % 1):
        return float(value)
    found = f"{value!r:.40}" if key in record else "missing"
    kind = "a whole number" if whole else "a number"
    raise InputError(f'{where}: "{key}" is {found}, but must be {kind} from {low:g} to {high:g}. {_AGAIN}')
