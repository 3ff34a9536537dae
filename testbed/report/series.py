"""A sweep's series as the panels of a figure."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import JsonValue

from testbed.report.trends import Sample, Trend
from testbed.schema.sweep import Curve, Point, Series, SweepResult

Base = Literal["serial", "baseline"]
_MOST_COLUMNS = 5


def trends_of(sweep: SweepResult, points: Sequence[Point], over: Base, *, curves: bool = True) -> list[Trend]:
    """One for each series that has this policy and another. Without `curves`, only its points are predicted."""
    own: defaultdict[str, list[Point]] = defaultdict(list)
    for point in sorted(points, key=lambda point: point.ratio):
        if point.policies and point.ratio > 0:
            own[point.series].append(point)
    trends = [_trend(series, own[series.name], over, curves) for series in sweep.series if own[series.name]]
    return [trend for trend in trends if trend and trend.policies]


def arranged(trends: Sequence[Trend]) -> tuple[list[Trend], int]:
    """The panels in order, and the number of columns. A full grid gets a column for each workload."""
    titles = list(dict.fromkeys(trend.title for trend in trends))
    variants = list(dict.fromkeys(trend.variant for trend in trends))
    if 1 < len(titles) <= _MOST_COLUMNS and len(titles) * len(variants) == len(trends):
        return sorted(trends, key=lambda each: (variants.index(each.variant), titles.index(each.title))), len(
            titles
        )
    if 2 < len(variants) <= _MOST_COLUMNS:
        return list(trends), len(variants)
    return list(trends), {1: 1, 2: 2, 3: 3, 4: 2, 5: 3, 6: 3, 9: 3}.get(len(trends), 4)


def _trend(series: Series, points: list[Point], over: Base, curves: bool) -> Trend | None:
    first, curve = points[0], series.curve if curves and series.curve else _curve(points)
    base = first.serial if over == "serial" else first.baseline
    if base is None:
        return None
    samples = [
        Sample(
            point.ratio,
            {policy.name: policy.iteration_ms for policy in point.policies if policy.iteration_ms},
            frozenset(policy.name for policy in point.policies if policy.trusted),
        )
        for point in points
        if point.status == "measured"
    ]
    title, variant = _split(series.name, series.settings)
    return Trend(
        title=title,
        variant=variant,
        curve=curve,
        samples=samples,
        over=base,
        serial=first.serial,
        servers=series.servers > 0,
        bounded=series.bounded,
    )


def _curve(points: Sequence[Point]) -> Curve:
    times = [{policy.name: policy.predicted_ms for policy in point.policies} for point in points]
    return Curve(
        ratios=tuple(point.ratio for point in points),
        predicted_ms={name: tuple(each[name] for each in times) for name in times[0]},
        serial_ms=tuple(point.bounds.serial_ms for point in points),
        barrier_ms=tuple(point.bounds.barrier_ms for point in points),
        optimal_ms=tuple(point.bounds.optimal_ms for point in points),
        optimal_by_layer_ms=tuple(point.bounds.optimal_by_layer_ms for point in points),
    )


def _split(name: str, settings: dict[str, JsonValue]) -> tuple[str, str]:
    """A series is named for its workload, and then for the axes on which it differs from others."""
    starts = [at for key in settings if (at := name.rfind(f", {key.replace('_', ' ')} ")) > 0]
    if not starts:
        return name, ""
    return name[: min(starts)], re.sub(r"\b(buckets|workers|servers) ([^,]+)", r"\2 \1", name[min(starts) + 2 :])
