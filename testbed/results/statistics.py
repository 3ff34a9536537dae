"""95% intervals, for a time and for a share of a gain."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from testbed.results.format import Interval

TIE = 0.02


class Estimate(NamedTuple):
    value: float
    variance: float = 0.0
    """Of the value. A prediction has none, and a single observation's is infinite."""
    freedom: int = 1


def is_tie(first: float, second: float) -> bool:
    return abs(first - second) < TIE * max(first, second)


def jain(values: Sequence[float]) -> float:
    """Jain's fairness index: 1 if all are equal, and 1/n if one has everything."""
    return sum(values) ** 2 / (len(values) * sum(value**2 for value in values))


def estimate(repeats: Sequence[Sequence[float]]) -> Estimate:
    """Each repeat counts once, by its median iteration: iterations on one connection are not independent."""
    samples = _samples(repeats)
    variance = statistics.variance(samples) / len(samples) if len(samples) > 1 else math.inf
    return Estimate(statistics.median(samples), variance, len(samples) - 1)


def interval(repeats: Sequence[Sequence[float]]) -> Interval:
    """Student's t interval, around the median."""
    median, variance, freedom = estimate(repeats)
    half = _t(freedom) * math.sqrt(variance) if freedom else None
    return Interval(
        median=median,
        low=None if half is None else max(0.0, median - half),
        high=None if half is None else median + half,
        over="repeats" if len(repeats) > 1 else "iterations",
    )


def share(baseline: float, policy: float, rival: float) -> float | None:
    """The policy's part of the rival's gain, or None if the rival gains nothing."""
    if rival >= baseline or is_tie(baseline, rival):
        return None
    return (baseline - policy) / (baseline - rival)


def share_interval(baseline: Estimate, policy: Estimate, rival: Estimate) -> tuple[float, float] | None:
    """Fieller's interval for a ratio. None if it is unbounded, as it is when the rival's gain may be noise."""
    saved, gain = baseline.value - policy.value, baseline.value - rival.value
    ratio = saved / gain
    if math.inf in (baseline.variance, policy.variance, rival.variance):
        return None
    if not baseline.variance + policy.variance + rival.variance:
        return ratio, ratio
    terms = [
        ((1 - ratio) ** 2 * baseline.variance, baseline.freedom),
        (policy.variance, policy.freedom),
        (ratio**2 * rival.variance, rival.freedom),
    ]
    spread = sum(variance**2 / freedom for variance, freedom in terms)
    # Welch and Satterthwaite's degrees of freedom.
    freedom = sum(variance for variance, _ in terms) ** 2 / spread if spread else baseline.freedom
    t2 = _t(freedom) ** 2
    a = gain**2 - t2 * (baseline.variance + rival.variance)
    b = saved * gain - t2 * baseline.variance
    c = saved**2 - t2 * (baseline.variance + policy.variance)
    if a <= 0:
        return None
    root = math.sqrt(max(0.0, b * b - a * c))
    return (b - root) / a, (b + root) / a


def _samples(repeats: Sequence[Sequence[float]]) -> Sequence[float]:
    return [statistics.median(repeat) for repeat in repeats] if len(repeats) > 1 else repeats[0]


def _t(freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and predictions never need it

    return float(stdtrit(freedom, 0.975))
