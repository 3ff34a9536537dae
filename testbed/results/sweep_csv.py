"""A sweep as a tidy table: one row for each point and policy."""

import csv
import io
import re
from collections.abc import Iterator

from testbed.results.sweep_format import Point, PointPolicy, Series, SweepResult
from testbed.results.sweep_gains import speedup

# A spreadsheet may skip blanks, and where its separator is a semicolon or a tab, a cell starts after one.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_POINT = (
    "workload",
    "workers",
    "buckets",
    "topology",
    "ratio",
    "rate_bps",
    "compute_ms",
    "transfer_ms",
    "bound_ms",
)
_POLICY = ("policy", "role", "knows", "predicted_ms", "predicted_share", "predicted_outcome")
_MEASURED = ("measured_ms", "low_ms", "high_ms", "trusted", "speedup_over_serial", "speedup_over_overlap")
_VERDICT = (
    "share", "share_low", "share_high", "outcome", "doubts", "machine", "slow", "thin", "folder", "error", "clock",
    "kernel",
)  # fmt: skip

Row = dict[str, object]


def to_csv(sweep: SweepResult) -> str:
    own = [key for key in sweep.axes if key not in (*_POINT, "rate", "ratios", "policies")]
    settings = [f"given_{key}" if key in _VERDICT else key for key in own]
    text = io.StringIO()
    columns = ["point", "series", "status", *_POINT, *settings, *_POLICY, *_MEASURED, *_VERDICT]
    columns += ["node"] * any(point.node for point in sweep.points)
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    series = {each.name: each for each in sweep.series}
    for point in sweep.points:
        shared = _point(point, series[point.series]) | {
            column: point.settings[key] for column, key in zip(settings, own, strict=True)
        }
        for row in _policies(point) if point.policies else [{}]:
            writer.writerow({key: _cell(value) for key, value in (shared | row).items()})
    return text.getvalue().removesuffix("\n")


def _point(point: Point, series: Series) -> Row:
    return {
        "point": int(point.id),
        "series": series.name,
        "status": point.status,
        "workload": series.workload,
        "workers": series.workers,
        "buckets": series.buckets,
        "topology": series.topology,
        "ratio": point.ratio,
        "rate_bps": round(point.rate_bps),
        "compute_ms": point.compute_ms,
        "transfer_ms": point.transfer_ms,
        "bound_ms": point.bounds.optimal_by_layer_ms,
        "machine": point.machine,
        "clock": point.clock,
        "kernel": point.kernel,
        **({"node": point.node} if point.node else {}),
        "folder": point.folder,
        "error": point.error,
        **dict(point.scaling or ()),
    }


def _policies(point: Point) -> Iterator[Row]:
    for policy in point.policies:
        yield {
            "policy": policy.name,
            "role": policy.role,
            "knows": ", ".join(policy.knows) or "nothing",
            "predicted_ms": policy.predicted_ms,
            "predicted_share": policy.predicted_share,
            "predicted_outcome": policy.predicted_outcome,
            **(_measured(point, policy) if point.status == "measured" else {}),
        }


def _measured(point: Point, policy: PointPolicy) -> Row:
    times = policy.iteration_ms
    over_serial, over_overlap = (
        speedup(point, policy.name, over, "measured") for over in (point.serial, point.baseline)
    )
    return {
        "measured_ms": times and times.median,
        "low_ms": times and times.low,
        "high_ms": times and times.high,
        "trusted": policy.trusted,
        "speedup_over_serial": over_serial and over_serial.value,
        "speedup_over_overlap": over_overlap and over_overlap.value,
        "share": policy.share,
        "share_low": policy.share_low,
        "share_high": policy.share_high,
        "outcome": policy.outcome,
        "doubts": " | ".join(policy.doubts),
    }


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:z.8g}" if isinstance(value, float) else str(value)
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return _FORMULA.sub(r"\1'", text.replace("\r", "\n"))
