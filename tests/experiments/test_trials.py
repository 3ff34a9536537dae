import pytest

from testbed.experiments.trials import usual_round_trip_s
from testbed.runtime.trial import PING_GAP_S


@pytest.mark.parametrize("slow", [1, 100])
@pytest.mark.parametrize(("busy_s", "usual_s"), [(0.8, 2e-3), (0.2, 4e-5)])
def test_a_pings_median_is_what_holds_for_most_of_the_time_at_any_slowing(slow, busy_s, usual_s):
    trips_s = []
    for trip_s, for_s in ((2e-3, busy_s), (4e-5, 1 - busy_s)):
        trips_s += [trip_s * slow] * round(for_s * slow / (trip_s * slow + PING_GAP_S))
    assert usual_round_trip_s(trips_s) / slow == pytest.approx(usual_s)
