"""A sweep's folder, with an attempt's own folder for each time that a point was measured.

The points' own results are the record. The sweep's result.json and its tables are made from them.
"""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from testbed.analysis.store import RESULT, ResultFolder, Stored, load
from testbed.analysis.sweep.gains import of_job, speedup
from testbed.core.errors import InputError
from testbed.schema.result import Result
from testbed.schema.sweep import JobNote, Point, PointPolicy, SweepResult

TABLE = "points.csv"
BY_JOB = "points-by-job.csv"
"""The table that a sweep of several jobs has as well."""
POINTS = "points"
JOB_NOTE = "slurm/job.json"


def job_note(attempt: Path) -> JobNote | None:
    """The note that a Slurm job left in this attempt's folder, if it got that far."""
    try:
        return JobNote.model_validate_json((attempt / JOB_NOTE).read_bytes())
    except (OSError, ValueError):
        return None


class SweepFolder(ResultFolder):
    """The folder of a sweep. If the user names one that holds a measured sweep, that is taken up again."""

    _TAKEN = "another run is writing to {path}: wait, or choose another --out"

    def earlier(self) -> SweepResult | None:
        """The measured sweep that the folder holds, if any. Raises InputError if anything else is in the way."""
        if not self._chosen:
            return None
        if not os.path.lexists(self.path / RESULT):
            for table in (self.path / TABLE, self.path / BY_JOB):
                if os.path.lexists(table) and not any(self.path.glob(f"{POINTS}/*/attempt-*")):
                    raise InputError(f"{table} exists, and a sweep would overwrite it: choose another --out")
            return None
        try:
            stored = load(self.path / RESULT)
        except InputError as error:
            raise InputError(
                f"{error}. It is left as it is. Choose another --out, or move that file away to resume from the "
                "points' own results"
            ) from None
        if not isinstance(stored, SweepResult) or stored.basis != "measured":
            raise InputError(f"{self.path} already holds a result, and no measured sweep: choose another --out")
        return stored

    def save(self, result: Stored) -> None:
        assert isinstance(result, SweepResult)
        super().save(result)
        self._write(TABLE, _by_point(result))
        if len(jobs := of_job(result.points)) > 1:
            self._write(BY_JOB, _by_job(result, jobs))

    def stored_ids(self) -> list[str]:
        """The ids of the points that have any stored result."""
        found = self.path.glob(f"{POINTS}/*/attempt-*/{RESULT}") if self._chosen else ()
        return sorted({file.parents[1].name for file in found})

    def attempts(self, point: str) -> Iterator[Result | InputError]:
        """A point's stored results, the last first. One that cannot be read is given as its error."""
        for _, folder in sorted(self._attempts(point), reverse=True):
            if os.path.lexists(folder / RESULT):
                try:
                    stored = load(folder)
                except InputError as error:
                    yield error
                else:
                    yield (
                        stored if isinstance(stored, Result) else InputError(f"{folder / RESULT} is no comparison")
                    )

    def next_attempt(self, point: str) -> Path:
        last = max((number for number, _ in self._attempts(point)), default=0)
        return self.path / POINTS / point / f"attempt-{last + 1}"

    def _attempts(self, point: str) -> Iterator[tuple[int, Path]]:
        for folder in (self.path / POINTS / point).glob("attempt-*"):
            if match := re.fullmatch(r"attempt-([0-9]+)", folder.name):
                yield int(match[1]), folder

    def _is_used(self) -> bool:
        return not self._chosen and super()._is_used()


# A spreadsheet may skip blanks, and where its separator is a semicolon or a tab, a cell starts after one.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_POINT = ("workload", "workers", "buckets", "topology", "ratio", "rate_bps", "compute_ms", "transfer_ms")
_POLICY = ("policy", "role", "knows", "predicted_ms", "predicted_share", "predicted_outcome")
_MEASURED = ("measured_ms", "low_ms", "high_ms", "trusted", "speedup_over_serial", "speedup_over_overlap")
_VERDICT = ("share", "share_low", "share_high", "outcome", "doubts")
_RUN = ("machine", "slow", "thin", "folder", "error", "clock", "kernel")


def _by_point(sweep: SweepResult) -> str:
    """The sweep as a tidy table, with one row for each point and policy. Most columns are fields of those."""
    own = [key for key in sweep.axes if key not in (*_POINT, "rate", "ratios", "policies")]
    given = {f"given_{key}" if key in _RUN else key: key for key in own}
    columns = ["point", "series", "status", *_POINT, "bound_ms", *given, *_POLICY, *_MEASURED, *_VERDICT, *_RUN]
    columns += ["node"] * any(point.node for point in sweep.points)
    series, rows = {each.name: dict(each) for each in sweep.series}, list[dict[str, object]]()
    for point in sweep.points:
        shared = series[point.series] | dict(point) | dict(point.scaling or ())
        shared |= {"point": int(point.id), "rate_bps": round(point.rate_bps)}
        shared |= {"bound_ms": point.bounds.optimal_by_layer_ms}
        shared |= {column: point.settings[key] for column, key in given.items()}
        rows += [shared | _policy_cells(point, policy) for policy in point.policies] or [shared]
    return _to_csv(columns, rows)


def _by_job(sweep: SweepResult, jobs: Mapping[str, Sequence[Point]]) -> str:
    """Each job's times. The other columns of points.csv describe the first job, so they are left out."""
    axes = [key for key in sweep.points[0].settings if key != "policies"]
    rows = (
        {**point.settings, "point": int(point.id), "series": point.series, "job": job}
        | _policy_cells(point, policy)
        for points in zip(*jobs.values(), strict=True)
        for job, point in zip(jobs, points, strict=True)
        for policy in point.policies
    )
    return _to_csv(["point", "series", *axes, "job", "policy", "predicted_ms", *_MEASURED], rows)


def _to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().removesuffix("\n")


def _policy_cells(point: Point, policy: PointPolicy) -> dict[str, object]:
    cells = {key: value for key, value in policy if key in (*_POLICY, *_MEASURED, *_VERDICT)} | {
        "policy": policy.name,
        "knows": ", ".join(policy.knows) or "nothing",
        "doubts": " | ".join(policy.doubts),
    }
    if times := policy.iteration_ms:
        cells |= {"measured_ms": times.median, "low_ms": times.low, "high_ms": times.high}
        for column, over in (("speedup_over_serial", point.serial), ("speedup_over_overlap", point.baseline)):
            gain = speedup(point, policy.name, over, "measured")
            cells[column] = gain and gain.value
    return cells


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:z.8g}" if isinstance(value, float) else str(value)
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return _FORMULA.sub(r"\1'", text.replace("\r", "\n"))
