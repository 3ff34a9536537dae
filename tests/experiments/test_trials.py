from types import SimpleNamespace

import pytest

from testbed.experiments import trials
from testbed.experiments.platforms import RealClock
from testbed.experiments.trials import TrialRunner, usual_round_trip_s
from testbed.runtime.trial import PING_GAP_S
from testbed.validity.scaling import IDEAL_MACHINE
from tests.support import layers_of, scenario_of


@pytest.mark.parametrize("slow", [1, 100])
@pytest.mark.parametrize(("busy_s", "usual_s"), [(0.8, 2e-3), (0.2, 4e-5)])
def test_a_pings_median_is_what_holds_for_most_of_the_time_at_any_slowing(slow, busy_s, usual_s):
    trips_s = []
    for trip_s, for_s in ((2e-3, busy_s), (4e-5, 1 - busy_s)):
        trips_s += [trip_s * slow] * round(for_s * slow / (trip_s * slow + PING_GAP_S))
    assert usual_round_trip_s(trips_s) / slow == pytest.approx(usual_s)


def test_one_at_a_time_each_repeat_takes_the_policies_in_its_own_order(monkeypatch):
    def orders(seed):
        turns = []

        def run_nothing(_, waiting, width):
            turns.extend(waiting)
            yield from ()

        monkeypatch.setattr(trials, "side_by_side", run_nothing)
        platform, backend = RealClock(), SimpleNamespace(clock="real", width=1)
        scaler = platform.scaler(scenario_of(layers_of([4000]), repeats=3, seed=seed))
        list(TrialRunner(platform, backend, IDEAL_MACHINE, scaler, print).run())
        assert [turn.repeat for turn in turns] == [1] * 7 + [2] * 7 + [3] * 7
        return [tuple(turn.policy.name for turn in turns if turn.repeat == repeat) for repeat in (1, 2, 3)]

    first = orders(1)
    assert (len(set(first)), {len(set(order)) for order in first}) == (3, {7})
    assert orders(1) == first != orders(2)
