"""How many repeats a policy needs, and how narrow their interval may be."""

import statistics
from collections.abc import Sequence

from testbed.results.format import Run
from testbed.spec.scenario import Clock, Scenario

_AT_LEAST = 2
_ITERATIONS_AGREE, _MEDIANS_AGREE = 0.002, 0.0005
RESOLUTION: dict[Clock, float] = {"real": 0.0, "virtual": 0.002}
"""No interval is narrower than this share to either side. Stopping when runs agree would make it too narrow."""


def first_repeats(scenario: Scenario, clock: Clock) -> int:
    """How many every policy gets, whatever they show."""
    run = scenario.run
    return run.repeats if run.exact_repeats or clock == "real" else min(run.repeats, _AT_LEAST)


def repeats_needed(scenario: Scenario, clock: Clock, runs: Sequence[Run]) -> int:
    """For a policy that has had these runs. It stops early only if they agree for every job."""
    jobs = zip(*(run.jobs for run in runs), strict=True)
    agreed = all(agree([job.iterations_ms for job in repeats]) for repeats in jobs)
    # The repeats of real training also differ in their seeds, and so in their losses.
    trains = any(job.training for job in scenario.jobs)
    return first_repeats(scenario, clock) if agreed and not trains else scenario.run.repeats


def agree(repeats: Sequence[Sequence[float]]) -> bool:
    """Whether these repeats took the same times, iteration by iteration and in their medians."""
    return (
        len(set(map(len, repeats))) == 1
        and all(_within(_ITERATIONS_AGREE, times) for times in zip(*repeats, strict=True))
        and _within(_MEDIANS_AGREE, [statistics.median(times) for times in repeats])
    )


def _within(share: float, times: Sequence[float]) -> bool:
    return max(times) - min(times) <= share * min(times)
