"""How many repeats a policy needs, and how narrow their interval may be."""

from collections.abc import Sequence

from testbed.results.format import Run
from testbed.spec.scenario import Clock, Scenario

_AT_LEAST = 2
_AGREEMENT = 0.0005
RESOLUTION: dict[Clock, float] = {"real": 0.0, "virtual": 0.002}
"""No interval is narrower than this share to either side. Stopping when runs agree would make it too narrow."""


def first_repeats(scenario: Scenario, clock: Clock) -> int:
    """How many every policy gets, whatever they show."""
    run = scenario.run
    return run.repeats if run.exact_repeats or clock == "real" else min(run.repeats, _AT_LEAST)


def repeats_needed(scenario: Scenario, clock: Clock, runs: Sequence[Run]) -> int:
    """For a policy that has had these runs. It stops early only if they agree in every iteration of every job."""
    first = first_repeats(scenario, clock)
    times = [[ms for job in run.jobs for ms in job.iterations_ms] for run in runs]
    agree = len(set(map(len, times))) <= 1 and all(
        max(alike) - min(alike) <= _AGREEMENT * min(alike) for alike in zip(*times, strict=True)
    )
    # The repeats of real training also differ in their seeds, and so in their losses.
    return first if agree and not any(job.training for job in scenario.jobs) else scenario.run.repeats
