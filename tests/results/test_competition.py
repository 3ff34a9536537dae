import math

import pytest

from testbed.results.competition import narrate_jobs
from testbed.results.statistics import Estimate


@pytest.mark.parametrize(
    ("slowdown", "error", "ending"),
    [
        (2.01, 0, "That is a tie with overlap."),
        (2.01, 0.002, "That is a tie with overlap."),
        (2.01, 0.1, "The noise hides whether that differs from overlap."),
        (2.01, math.inf, "The noise hides whether that differs from overlap."),
        (1.8, 0.002, "That is 10% less than under overlap."),
        (2.2, 0, "That is 10% more than under overlap."),
        (1.8, 0.1, "That is 10% less than under overlap, but the noise could account for it."),
    ],
)
def test_jobs_are_compared_within_their_intervals(slowdown, error, ending):
    slowdowns = {"overlap": [Estimate(2, error**2, 4)] * 2, "queue": [Estimate(slowdown, error**2, 4)] * 2}
    assert list(narrate_jobs(slowdowns, "overlap"))[1].endswith(ending)
