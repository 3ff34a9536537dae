"""A series' speed-up against its ratio, and what its shape is beyond the noise."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from testbed.results.statistics import TIE
from testbed.results.sweep_format import Basis, Point, PointPolicy


class Gain(NamedTuple):
    ratio: float
    value: float
    low: float
    high: float
    """From the opposite ends of both times' intervals, so wider than a 95% interval of its own."""
    policy: str = ""


class Stretch(NamedTuple):
    """Ratios at which the gain is above a level. An open end is the last point, and no crossing."""

    low: float
    high: float
    open_below: bool
    open_above: bool


def speedup(point: Point, policy: str | None, over: str | None, basis: Basis) -> Gain | None:
    """None if either time is untrusted or missing."""
    times = {each.name: _times_ms(each, basis) for each in point.policies if each.name in (policy, over)}
    if not (policy and over and (own := times.get(policy)) and (base := times.get(over))):
        return None
    return Gain(point.ratio, base[0] / own[0], base[1] / own[2], base[2] / own[1] if own[1] else math.inf, policy)


def rival_speedup(point: Point, over: str | None, basis: Basis) -> Gain | None:
    """Without every rival's time, the fastest is not known."""
    rivals = [policy for policy in point.policies if policy.role == "application" and policy.lossless]
    return speedup(point, point.rival, over, basis) if all(_times_ms(each, basis) for each in rivals) else None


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
    """The ratios with a clearly higher point on each side."""

    def has_higher_before(ordered: Sequence[Gain]) -> set[float]:
        found, highest = set(), ordered[0]
        for gain in ordered:
            if clearly_above(highest, gain):
                found.add(gain.ratio)
            highest = gain if gain.low > highest.low else highest
        return found

    return sorted(has_higher_before(gains) & has_higher_before(gains[::-1]))


def convex_ratios(gains: Sequence[Gain]) -> list[float]:
    """Those clearly below a chord between two others, on a linear axis. A concave curve has none."""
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
    """A crossing between two points is interpolated on a logarithmic axis."""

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
