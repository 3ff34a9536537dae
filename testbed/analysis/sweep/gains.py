"""The speed-ups in a sweep.

This finds the shape of a series' speed-up against its ratio beyond the noise, the places where a predicted curve
needs more points, and the fastest top-k policy at each point.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from testbed.analysis.statistics import TIE
from testbed.schedulers import scheduler_named
from testbed.schema.result import Prediction
from testbed.schema.scenario import Scenario
from testbed.schema.sweep import Basis, Curve, Point, PointPolicy, SweepResult

WIDEST_GAP = 2.1
"""Between ratios that are further apart than this factor, a whole peak can hide."""
_NARROWEST_GAP = 1.04
_STRAIGHT = 0.01
"""A line is straight enough if it misses a speed-up by less than this part of it."""


class Gain(NamedTuple):
    """A speed-up at one ratio, with its interval."""

    ratio: float
    value: float
    low: float
    high: float
    """The interval's ends come from the opposite ends of both times' intervals, so it is wider than 95%."""
    policy: str = ""


class Stretch(NamedTuple):
    """A range of ratios at which the gain is above a level. An open end is the last point, and not a crossing."""

    low: float
    high: float
    open_below: bool
    open_above: bool


def speedup(point: Point, policy: str | None, over: str | None, basis: Basis) -> Gain | None:
    """Return one policy's speed-up over another, or None if either time is untrusted or missing."""
    times = {each.name: _times_ms(each, basis) for each in point.policies if each.name in (policy, over)}
    if not (policy and over and (own := times.get(policy)) and (base := times.get(over))):
        return None
    return Gain(point.ratio, base[0] / own[0], base[1] / own[2], base[2] / own[1] if own[1] else math.inf, policy)


def of_job(points: Sequence[Point]) -> dict[str, list[Point]]:
    """The points with each job's times in place of the first job's, by its name. A lone job's name is empty."""

    def seen_by(policy: PointPolicy, number: int) -> PointPolicy:
        if not number:
            return policy
        job = policy.jobs[number]
        times = {"predicted_ms": job.predicted_ms, "iteration_ms": job.iteration_ms}
        unjudged = dict.fromkeys(
            ("share", "share_low", "share_high", "outcome", "predicted_share", "predicted_outcome")
        )
        return policy.model_copy(update=times | unjudged)

    jobs = next((policy.jobs for point in points for policy in point.policies), ())
    return {
        job.name: [
            point.model_copy(update={"policies": tuple(seen_by(policy, number) for policy in point.policies)})
            for point in points
        ]
        for number, job in enumerate(jobs)
    } or {"": list(points)}


def rivals_at(point: Point) -> list[PointPolicy]:
    return [policy for policy in point.policies if policy.role == "application" and policy.lossless]


def rival_speedup(point: Point, over: str | None, basis: Basis) -> Gain | None:
    """Return the rival's speed-up, or None unless every rival has a time, as the fastest is then not known."""
    return (
        speedup(point, point.rival, over, basis)
        if all(_times_ms(each, basis) for each in rivals_at(point))
        else None
    )


def in_order(gains: Iterable[Gain | None]) -> list[Gain]:
    return sorted(gain for gain in gains if gain)


def top(gains: Iterable[Gain]) -> Gain:
    return max(gains, key=lambda gain: gain.value)


def clearly_above(first: Gain, second: Gain) -> bool:
    return first.low > second.high and first.value * (1 - TIE) >= second.value


def falls_on_both_sides(gains: Sequence[Gain]) -> bool:
    peak = top(gains)
    lower = [gain.ratio for gain in gains if clearly_above(peak, gain)]
    return bool(lower) and min(lower) < peak.ratio < max(lower)


def valleys(gains: Sequence[Gain]) -> list[float]:
    """Return the ratios that have a clearly higher point on each side."""

    def has_higher_before(ordered: Sequence[Gain]) -> set[float]:
        found, highest = set(), ordered[0]
        for gain in ordered:
            if clearly_above(highest, gain):
                found.add(gain.ratio)
            highest = gain if gain.low > highest.low else highest
        return found

    return sorted(has_higher_before(gains) & has_higher_before(gains[::-1]))


def convex_ratios(gains: Sequence[Gain]) -> list[float]:
    """Return the ratios that lie clearly below a chord between two others. A concave curve has none."""
    hull: list[Gain] = []
    for gain in gains:
        while len(hull) > 1 and hull[-1].low <= _on_chord(hull[-2], gain, hull[-1].ratio).low:
            hull.pop()
        hull.append(gain)
    return [
        gain.ratio
        for left, right in itertools.pairwise(hull)
        for gain in gains
        if left.ratio < gain.ratio < right.ratio and clearly_above(_on_chord(left, right, gain.ratio), gain)
    ]


def stretches(gains: Sequence[Gain], level: float) -> list[Stretch]:
    """Find where the gain is above a level. A crossing between two points is interpolated on a logarithmic axis."""

    def crossing(below: Gain, above: Gain) -> float:
        part = (level - below.value) / (above.value - below.value)
        return float(below.ratio ** (1 - part) * above.ratio**part)

    found = []
    for above, run in itertools.groupby(range(len(gains)), lambda index: gains[index].value > level):
        if above:
            first, *_, last = 2 * list(run)
            open_below, open_above = first == 0, last == len(gains) - 1
            low = gains[first].ratio if open_below else crossing(gains[first - 1], gains[first])
            high = gains[last].ratio if open_above else crossing(gains[last + 1], gains[last])
            found.append(Stretch(low, high, open_below, open_above))
    return found


def _on_chord(left: Gain, right: Gain, ratio: float) -> Gain:
    part = (ratio - left.ratio) / (right.ratio - left.ratio) if right.ratio > left.ratio else 0.0
    value, low = (one + part * (other - one) for one, other in ((left.value, right.value), (left.low, right.low)))
    return Gain(ratio, value, low, math.inf)


def _times_ms(policy: PointPolicy, basis: Basis) -> tuple[float, float, float] | None:
    if basis == "predicted":
        return policy.predicted_ms, policy.predicted_ms, policy.predicted_ms
    if not (policy.trusted and (times := policy.iteration_ms)):
        return None
    return times.median, times.low or 0.0, times.high or math.inf


def is_coarse(ratios: Sequence[float]) -> bool:
    return any(high > WIDEST_GAP * low for low, high in itertools.pairwise(ratios))


def curve_through(points: Sequence[tuple[float, Point | Prediction]]) -> Curve:
    """The predictions at these ratios, which are in rising order."""
    times = [{policy.name: policy.predicted_ms for policy in each.policies} for _, each in points]
    forms = [each.bounds if isinstance(each, Point) else each.closed_forms for _, each in points]
    return Curve(
        ratios=tuple(ratio for ratio, _ in points),
        predicted_ms={name: tuple(each[name] for each in times) for name in times[0]},
        serial_ms=tuple(each.serial_ms for each in forms),
        barrier_ms=tuple(each.barrier_ms for each in forms),
        optimal_ms=tuple(each.optimal_ms for each in forms),
        optimal_by_layer_ms=tuple(each.optimal_by_layer_ms for each in forms),
    )


def is_bounded(scenario: Scenario) -> bool:
    """Whether the closed forms bind a measurement. Changing links, jitter or given costs can beat them."""
    return not scenario.topology.schedule and scenario.costs is None and not scenario.jobs[0].compute_jitter


def gaps_to_fill(
    ratios: Sequence[float], times_ms: Sequence[Mapping[str, float]], bases: Iterable[str | None]
) -> list[int]:
    """Return the gaps that are wide or lie beside a bend, the worst first, by the position of their lower end.

    The ratios rise, and each has every policy's time. Speed-ups are counted from `bases`.
    """
    lines = [[each[base] / each[name] for each in times_ms] for base in bases if base for name in times_ms[0]]
    bends = [0.0] * len(ratios)
    for at in range(1, len(ratios) - 1):
        if span := math.log(ratios[at + 1] / ratios[at - 1]):
            part = math.log(ratios[at] / ratios[at - 1]) / span
            misses = (((1 - part) * line[at - 1] + part * line[at + 1]) / line[at] - 1 for line in lines)
            bends[at] = max(map(abs, misses), default=0.0)
    needs = {}
    for at, (low, high) in enumerate(itertools.pairwise(ratios)):
        wide, bend = high > WIDEST_GAP * low, max(bends[at], bends[at + 1])
        if wide or (bend > _STRAIGHT and high > _NARROWEST_GAP * low):
            needs[at] = wide, high / low if wide else bend
    return sorted(needs, key=needs.__getitem__, reverse=True)


class Race(NamedTuple):
    """How the top-k policies compare at one point."""

    point: Point
    winner: str
    """The fastest of the policies that do not switch their exchange."""
    time_ms: float
    behind: dict[str, float]
    """How much longer each other policy took, as a share."""
    trusted: bool


def only_lossy(sweep: SweepResult) -> bool:
    """Tell whether the sweep has only top-k policies, and so cannot test the claims about lossless ones."""
    policies = [policy for point in sweep.points for policy in point.policies]
    return len({policy.name for policy in policies}) > 1 and all(map(_compresses, policies))


def races(points: Sequence[Point], basis: Basis) -> Iterator[Race]:
    for point in points:
        lossy = [
            each for each in point.policies if _compresses(each) and (each.iteration_ms or basis == "predicted")
        ]
        times = {each.name: each.iteration_ms.median if each.iteration_ms else each.predicted_ms for each in lossy}
        if len(times) > 1:
            winner = min(lossy, key=lambda each: (scheduler_named(each.scheduler).switches, times[each.name])).name
            behind = {name: time_ms / times[winner] - 1 for name, time_ms in times.items() if name != winner}
            trusted = basis == "predicted" or all(each.trusted for each in lossy)
            yield Race(point, winner, times[winner], behind, trusted)


def _compresses(policy: PointPolicy) -> bool:
    return scheduler_named(policy.scheduler).sparsifies
