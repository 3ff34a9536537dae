"""The gain of scheduling against the ratio of compute to communication.

A sweep brings its own curves. For a single comparison, the simulator is asked how it would go with faster or slower
compute. `speedups` draws both.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal

from testbed.analysis.prediction import predict
from testbed.analysis.sweep.gains import curve_through, gaps_to_fill, is_bounded
from testbed.analysis.verdict import PolicyRoles
from testbed.core.errors import TestbedError
from testbed.core.text import listed
from testbed.report import words
from testbed.report.page import Blocks, Chart, Paragraph
from testbed.report.sheet import AnyPolicy, Look, looks_of
from testbed.report.speedups import Trend, draw_gain, draw_listed, draw_pooled
from testbed.schema.result import Prediction, Result
from testbed.schema.scenario import Scenario
from testbed.schema.sweep import Curve, Point, Series, SweepResult
from testbed.workloads import workload_of
from testbed.workloads.base import JobWorkload
from testbed.workloads.servers import ServedWorkload

Base = Literal["serial", "baseline"]
"""The policy of a sweep that speed-ups are counted from."""

_BOUNDS = (
    "The shading begins at the most that any schedule with the same update can gain over the predicted time. "
    "The bounds are closed forms, which leave out delay."
)
_NO_BASE = Paragraph("There is no gain to draw, which needs serial or overlap and another policy.", "aside")
_MEASURED = "Points are measured, with bars from the opposite ends of both times' intervals. Lines are predicted."
_APART = " Predictions that lie far apart are not joined by lines, since a peak may lie between them."
_CHARTS: dict[str, Base] = {"gain": "serial", "gain-over-overlap": "baseline"}
_COUNTED = ("buckets", "workers", "servers")
"""The axes whose value reads best before their name."""
_MOST_PANELS, _MOST_COLUMNS = 24, 5
_SAME = 0.01
"""How far a new prediction may lie from the stored one without a remark."""

_OCTAVES = 3
"""A comparison's curve reaches so many doublings of the ratio to either side of the number of micro-batches."""
_MOST_STEPS = 4
"""The most predictions in each octave."""
_HALVINGS = 3
"""How often predictions are added where the curve bends most."""
_MOST_WORK = 6000
"""The most buckets that are simulated for a curve. The more the policies have, the fewer ratios are tried."""
_PLANS_WITH_DELAY = 3
"""Roughly how many plans a scheduler simulates to choose one, if the links have a delay."""


class NoCurveError(Exception):
    """A comparison has no predicted curve. The text gives the reason."""


def gain(stored: Result | Prediction) -> Blocks:
    """One comparison among its predicted neighbours."""
    scenario, ratio = stored.scenario, ratio_of(stored)
    if (most_gain := workload_of(scenario.jobs[0]).most_gain_over_serial) is None:
        return  # the curves and the bounds are those of data parallelism
    roles, looks = PolicyRoles(scenario.policies), _without_controls(stored.policies)
    drawn = {name: look for name, look in looks.items() if name != roles.serial}
    if not (bases := [base for base in (roles.serial, roles.baseline) if base and drawn.keys() - {base}]):
        yield _NO_BASE
        return
    try:
        curve = curve_around(stored, {*looks, *bases})
    except NoCurveError as reason:
        yield Paragraph(f"There are no predicted curves: {reason}.", "aside")
        return
    samples = [(ratio, stored.policies)] if isinstance(stored, Result) else []
    trends = [
        Trend(
            curve=curve,
            samples=samples,
            looks=drawn,
            over=base,
            limit=most_gain if base == roles.serial else None,
            bounded=is_bounded(scenario),
            own_ratio=ratio,
        )
        for base in bases
    ]
    caption = (
        f"This scenario's ratio is {ratio:.3g}. The curves join {len(curve.ratios)} predictions for the same "
        "model and network, with faster or slower compute."
        + " Only the points were measured." * bool(samples)
        + f" {_BOUNDS}" * is_bounded(scenario)
        + " Controls are left out." * (len(looks) < len(stored.policies))
    )
    yield Chart("gain", caption, partial(draw_gain, trends=trends, columns=len(trends), alike=False))
    at = curve.ratios.index(ratio)
    now_ms = {name: times_ms[at] for name, times_ms in curve.predicted_ms.items()}
    then_ms = {policy.name: policy.predicted_ms for policy in stored.policies}
    if changed := [name for name in now_ms if abs(now_ms[name] / then_ms[name] - 1) > _SAME]:
        text = "The curves are from this release's simulator, which differs from the stored prediction for"
        yield Paragraph(f"{text} {listed(changed)}.", "notice")


def _without_controls(policies: Iterable[AnyPolicy]) -> Mapping[str, Look]:
    """The looks of the policies to draw. A control's curve would lie on that of the policy that it controls."""
    named = {policy.name: policy for policy in policies}
    looks = looks_of(named.values())
    if not any(policy.role == "network" for policy in named.values()):
        return looks
    return {name: look for name, look in looks.items() if named[name].role != "control"}


def ratio_of(stored: Result | Prediction) -> float:
    return stored.scenario.jobs[0].workload.compute_ms / stored.workload.transfer_ms


def curve_around(stored: Result | Prediction, names: Collection[str]) -> Curve:
    """These policies' predictions with faster and slower compute. Raises NoCurveError.

    The network stays as it is, since delays and measured costs would not scale with its rate.
    """
    scenario, own = stored.scenario, ratio_of(stored)
    if len(scenario.jobs) > 1 or scenario.background or scenario.topology.schedule:
        raise NoCurveError("with competing traffic or changing links, no single ratio describes the job")
    if not own:
        raise NoCurveError("the workload has no compute")
    planned = [policy.plan.get("buckets") for policy in stored.policies if policy.name in names]
    work = sum(buckets for buckets in planned if isinstance(buckets, int)) + 1 + stored.workload.layers // 4
    work *= workload_of(scenario.jobs[0]).simulation_work(scenario.run)
    if any(link.delay_s for link in scenario.topology.links):
        work *= _PLANS_WITH_DELAY
    steps = min(_MOST_STEPS, max(1, _MOST_WORK // (2 * _OCTAVES * work)))
    if work > _MOST_WORK:
        raise NoCurveError("so many buckets or ranks take long to simulate. Use testbed sweep --predict")
    middle = scenario.jobs[0].workload.passes  # the exchange overlaps with one micro-batch's compute only
    grid = [middle * 2 ** (step / steps) for step in range(-_OCTAVES * steps, _OCTAVES * steps + 1)]
    while own < grid[0]:
        grid.insert(0, grid[0] / 2)
    while own > grid[-1]:
        grid.append(grid[-1] * 2)
    policies = tuple(policy for policy in scenario.policies if policy.name in names)
    known = _predict_around(scenario.model_copy(update={"policies": policies}), own, {*grid, own})
    return curve_through([(ratio, known[ratio]) for ratio in sorted(known)])


def _predict_around(scenario: Scenario, own: float, wanted: set[float]) -> dict[float, Prediction]:
    """Predictions at these ratios, and at a few more where the speed-ups bend most, as they do at a peak."""
    roles = PolicyRoles(scenario.policies)
    known: dict[float, Prediction] = {}
    for _ in range(1 + _HALVINGS):
        try:
            known |= {ratio: predict(_with_compute(scenario, ratio / own), advise=False) for ratio in wanted}
        except (TestbedError, LookupError, ValueError) as error:  # such as another release's scheduler
            raise NoCurveError(f"this release cannot simulate the stored scenario ({error})") from None
        ratios = sorted(known)
        times_ms = [{policy.name: policy.predicted_ms for policy in known[ratio].policies} for ratio in ratios]
        gaps = gaps_to_fill(ratios, times_ms, (roles.serial, roles.baseline))
        wanted = {math.sqrt(ratios[gap] * ratios[gap + 1]) for gap in gaps[:2]}
    return known


def _with_compute(scenario: Scenario, factor: float) -> Scenario:
    (job,) = scenario.jobs
    job = job.model_copy(update={"workload": job.workload.slowed(factor)})
    return scenario.model_copy(update={"jobs": (job,)})


def sweep_gain(sweep: SweepResult, points: Sequence[Point]) -> Blocks:
    """A sweep's speed-ups over serial and over the baseline, with a panel or a row for each series."""
    named = {policy.name: policy for point in points for policy in point.policies}
    controls = " Controls are left out." * (len(_without_controls(named.values())) < len(named))
    found = {name: trends_of(sweep, points, over) for name, over in _CHARTS.items()}
    if not any(found.values()) and any(point.policies and point.ratio for point in points):
        yield _NO_BASE
    for name, trends in found.items():
        if not trends:
            continue
        measured = any(trend.samples for trend in trends)
        lone = all(len(trend.curve.ratios) == 1 for trend in trends)
        if len(trends) > _MOST_PANELS:
            kind = "measured" if measured else "predicted"
            caption = f"The {kind} speed-up over {trends[0].over} at every point of all {len(trends):,} series."
            pooled = trends_of(sweep, points, _CHARTS[name], curves=False)
            yield Chart(f"{name}-all", caption + controls, partial(draw_pooled, trends=pooled))
        elif lone:
            kind = "Measured" if measured else "Predicted"
            caption = f"{kind} speed-up over {trends[0].over}, with a row for each series.{controls}"
            yield Chart(name, caption, partial(draw_listed, trends=trends))
        if not lone:
            panels, columns = _arranged(trends[:: math.ceil(len(trends) / _MOST_PANELS)])
            caption = f"Speed-up over {trends[0].over}. {_MEASURED if measured else 'All of it is predicted.'}"
            caption += f" {_BOUNDS}" * any(panel.bounded and panel.joined for panel in panels) + controls
            caption += _APART * any(not panel.joined for panel in panels)
            if len(trends) > _MOST_PANELS:
                caption += f" These are {len(panels)} of the {len(trends):,} series, at even steps."
            yield Chart(name, caption, partial(draw_gain, trends=panels, columns=columns, alike=True))
    if idle := sum(not point.ratio for point in points):
        yield Paragraph(f"Points without any compute have no place on this axis: {idle:,}.", "aside")


def trends_of(sweep: SweepResult, points: Sequence[Point], over: Base, *, curves: bool = True) -> list[Trend]:
    """A trend for each series that has this policy and another. Without `curves`, only its points are predicted."""
    own: defaultdict[str, list[Point]] = defaultdict(list)
    for point in sorted(points, key=lambda point: point.ratio):
        if point.policies and point.ratio > 0:
            own[point.series].append(point)
    looks = _without_controls(policy for point in points for policy in point.policies)
    trends = []
    for series in (series for series in sweep.series if own[series.name]):
        first, curve = own[series.name][0], series.curve if curves else None
        kind = ServedWorkload if series.servers else JobWorkload  # a stored series has no job to ask
        if base := first.serial if over == "serial" else first.baseline:
            trend = Trend(
                title=series.workload,
                variant=variant_of(sweep, series),
                curve=curve or curve_through([(point.ratio, point) for point in own[series.name]]),
                samples=[(point.ratio, point.policies) for point in own[series.name] if point.status == "measured"],
                looks={name: look for name, look in looks.items() if name != first.serial},
                over=base,
                limit=kind.most_gain_over_serial if base == first.serial else None,
                bounded=series.bounded,
            )
            trends.append(trend)
    return [trend for trend in trends if trend.policies]


def variant_of(sweep: SweepResult, series: Series, without: str = "") -> str:
    """A series' value on each axis that varies, other than the workload and the axis `without`."""
    varied = {axis for axis, values in sweep.axes.items() if values[1:]} - {"workload", without}
    own = {key.replace("_", " "): words.setting(value) for key, value in series.settings.items() if key in varied}
    return ", ".join(f"{value} {axis}" if axis in _COUNTED else f"{axis} {value}" for axis, value in own.items())


def _arranged(trends: Sequence[Trend]) -> tuple[list[Trend], int]:
    """The panels in order, and the number of columns. A full grid gets a column for each workload."""
    titles = list(dict.fromkeys(trend.title for trend in trends))
    variants = list(dict.fromkeys(trend.variant for trend in trends))
    if 1 < len(titles) <= _MOST_COLUMNS and len(titles) * len(variants) == len(trends):
        by_row = sorted(trends, key=lambda each: (variants.index(each.variant), titles.index(each.title)))
        return by_row, len(titles)
    if 2 < len(variants) <= _MOST_COLUMNS:
        return list(trends), len(variants)
    return list(trends), {1: 1, 2: 2, 3: 3, 4: 2, 5: 3, 6: 3, 9: 3}.get(len(trends), 4)
