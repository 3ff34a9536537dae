"""The 95% intervals of a time and of a share of a gain, and the number of repeats that a policy needs."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from testbed.schema.result import Interval, Run
from testbed.schema.scenario import Clock, Scenario

TIE = 0.02
"""Times that differ by less than this share are a tie."""
_ENOUGH_FOR_A_SHAPE = 8
"""Fewer samples say too little about their distribution, which is then taken to be normal."""
RESOLUTION: dict[Clock, float] = {"real": 0.0, "virtual": 0.002}
"""No interval is narrower than this share to either side. Stopping when runs agree would make it too narrow."""
_AT_LEAST = 2
_ITERATIONS_AGREE, _MEDIANS_AGREE = 0.002, 0.0005


class Estimate(NamedTuple):
    value: float
    variance: float = 0.0
    """The variance of the value. A prediction has none, and a single observation's is infinite."""
    freedom: int = 1


class Saving(NamedTuple):
    """The part of another policy's time that one saves, and its 95% interval, whose ends may be infinite."""

    value: float
    low: float
    high: float

    @property
    def negligible(self) -> bool | None:
        """Whether the saving is under 2%. It is None if it seems so, but the interval allows more."""
        return False if self.value >= TIE else True if self.high < TIE else None


def is_tie(first: float, second: float) -> bool:
    return abs(first - second) < TIE * max(first, second)


def fairness(slowdowns: Sequence[float]) -> float | None:
    """Return Jain's index of the jobs' speeds, each as a share of its speed alone, or None for a single job.

    It is 1 if all speeds are equal, and 1/n if one job has everything.
    """
    speeds = [1 / slowdown for slowdown in slowdowns]
    return sum(speeds) ** 2 / (len(speeds) * sum(speed**2 for speed in speeds)) if len(speeds) > 1 else None


def estimate(repeats: Sequence[Sequence[float]], resolution: float = 0.0) -> Estimate:
    """Estimate the iteration time. Each repeat counts once, as iterations on one connection are not independent.

    A repeat counts by its median iteration. The interval reaches at least the share `resolution` to either side.
    """
    samples = [statistics.median(repeat) for repeat in repeats] if len(repeats) > 1 else repeats[0]
    median, freedom = statistics.median(samples), len(samples) - 1
    least = (resolution * median / _t(freedom)) ** 2 if resolution and freedom else 0.0
    return Estimate(median, max(least, _variance_of_median(samples)), freedom)


def interval(repeats: Sequence[Sequence[float]], resolution: float = 0.0) -> Interval:
    """Return Student's t interval for the median."""
    median, variance, freedom = estimate(repeats, resolution)
    half = _t(freedom) * math.sqrt(variance) if freedom else None
    return Interval(
        median=median,
        low=None if half is None else max(0.0, median - half),
        high=None if half is None else median + half,
        over="repeats" if len(repeats) > 1 else "iterations",
    )


def share(baseline: float, policy: float, rival: float) -> float | None:
    """Return the policy's part of the rival's gain, or None if the rival gains nothing."""
    if rival >= baseline or (baseline - rival) / baseline < TIE:
        return None
    return (baseline - policy) / (baseline - rival)


def share_interval(baseline: Estimate, policy: Estimate, rival: Estimate) -> tuple[float, float] | None:
    """Return Fieller's interval for a share. It is None if unbounded, as when the rival's gain may be noise."""
    gain = baseline.value - rival.value
    if not gain or math.inf in (baseline.variance, policy.variance, rival.variance):
        return None
    ratio = (baseline.value - policy.value) / gain
    terms = [
        ((1 - ratio) ** 2 * baseline.variance, baseline.freedom),
        (policy.variance, policy.freedom),
        (ratio**2 * rival.variance, rival.freedom),
    ]
    if not (noisy := [(variance, freedom) for variance, freedom in terms if variance]):
        return ratio, ratio
    # The ends are the roots of a d² − 2 b d − c, in their distance d from the ratio. Solving for the distance
    # keeps its precision when the times agree to almost the last digit.
    t2 = _t_of_sum(noisy) ** 2
    a = gain**2 - t2 * (baseline.variance + rival.variance)
    b = t2 * (ratio * rival.variance - (1 - ratio) * baseline.variance)
    c = t2 * sum(variance for variance, _ in noisy)
    if a <= 0:
        return None
    root = math.sqrt(b * b + a * c)
    return ratio + (b - root) / a, ratio + (b + root) / a


def saving(own: Estimate, other: Estimate) -> Saving:
    """A saving is a share of the gain that a rival would have if it took no time."""
    low, high = share_interval(other, own, Estimate(0.0)) or (-math.inf, math.inf)
    return Saving((other.value - own.value) / other.value, low, high)


def ties(first: Estimate, second: Estimate) -> bool | None:
    """Tell whether two times are within 2% of each other: None if they seem so, but their intervals allow more."""
    if not is_tie(first.value, second.value):
        return False
    return (saving(first, second).negligible and saving(second, first).negligible) or None


def _variance_of_median(samples: Sequence[float]) -> float:
    count = len(samples)
    if count < 2:
        return math.inf
    if count < _ENOUGH_FOR_A_SHAPE:
        # How much more the median of normal samples varies than their mean: a fit, within 1% of the exact values.
        excess = max(1.0, math.pi / 2 * count / (count + (0.5 if count % 2 else 1.25)))
        return excess * statistics.variance(samples) / count
    from scipy.special import betainc

    # After Maritz and Jarrett: each sample weighs as much as its chance to be the median of a resampling.
    middle, median = (count + 1) / 2, statistics.median(samples)
    chances = itertools.pairwise(float(betainc(middle, middle, rank / count)) for rank in range(count + 1))
    return sum(
        (up_to - below) * (sample - median) ** 2
        for (below, up_to), sample in zip(chances, sorted(samples), strict=True)
    )


def _t_of_sum(terms: Sequence[tuple[float, int]]) -> float:
    """Return the critical value for a sum of independent errors, each with its variance and degrees of freedom."""
    total = sum(variance for variance, _ in terms)
    weights = [(variance / total, freedom) for variance, freedom in terms]
    if len({freedom for _, freedom in terms}) == 1:  # Welch and Satterthwaite
        return _t(1 / sum(weight**2 / freedom for weight, freedom in weights))
    # Cochran and Cox. Welch's rule covers only 88% when 2 repeats meet 20.
    return sum(weight * _t(freedom) for weight, freedom in weights)


def import_scipy() -> None:
    """Import scipy before measuring. Runs are saved after Ctrl-C, and an import cut short fails for good."""
    import scipy.special  # noqa: F401


def _t(freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and predictions never need it

    return float(stdtrit(freedom, 0.975))


def first_repeats(scenario: Scenario, clock: Clock) -> int:
    """Return the number of repeats that every policy gets, whatever they show."""
    run = scenario.run
    return run.repeats if run.exact_repeats or clock == "real" else min(run.repeats, _AT_LEAST)


def repeats_needed(scenario: Scenario, clock: Clock, runs: Sequence[Run]) -> int:
    """Return the number of repeats that a policy needs after these runs. It stops early only if they agree."""
    jobs = zip(*(run.jobs for run in runs), strict=True)
    agreed = all(agree([job.iterations_ms for job in repeats]) for repeats in jobs)
    # The repeats of real training also differ in their seeds, and so in their losses.
    losses = any(job.losses for run in runs for job in run.jobs)
    return first_repeats(scenario, clock) if agreed and not losses else scenario.run.repeats


def agree(repeats: Sequence[Sequence[float]]) -> bool:
    """Tell whether these repeats took the same times, iteration by iteration and in their medians."""
    return (
        len(set(map(len, repeats))) == 1
        and all(_within(_ITERATIONS_AGREE, times) for times in zip(*repeats, strict=True))
        and _within(_MEDIANS_AGREE, [statistics.median(times) for times in repeats])
    )


def _within(share: float, times: Sequence[float]) -> bool:
    return max(times) - min(times) <= share * min(times)
