"""Predictions under queues that see a flow's bursts."""

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.queues.base import Placement
from testbed.queues.fair import Fair
from testbed.queues.history import ByHistory
from testbed.simulator.fabric import Connection, Fabric
from testbed.simulator.history import fabric_for
from testbed.simulator.predict import Simulator
from tests.support import ROOT, write_workload

EXAMPLE = ROOT / "examples" / "shortest-remaining.toml"


class Recording(ByHistory):
    seen: dict = {}  # noqa: RUF012 - pydantic copies defaults

    def place(self, flow):
        self.seen[flow.id] = flow
        return Placement(level=2 - flow.id)


def test_a_preempted_transfer_is_one_burst_with_the_bytes_of_one_connection():
    (routes,) = Simulator(testbed.load_scenario(workers=4, rate="10gbit")).routes
    queue, (low, high) = Recording(), (Connection(0, routes.ring) for _ in range(2))
    fabric, alone_s = fabric_for([queue]), routes.ring().alone_s(1e8)
    for at_s, connection in ((0, low), (0.01, high), (1, low), (1, high)):
        fabric.after(at_s, lambda connection=connection: fabric.send(connection, 1e8, lambda: None, 0.0))
    while not fabric.idle:
        fabric.step()
    assert queue.seen[0].bursts == (pytest.approx((1.5e8, 0, 2 * alone_s)),)
    assert queue.seen[1].bursts == (pytest.approx((1.5e8, 0.01, 0.01 + alone_s)),)
    assert queue.seen[0].started_s == pytest.approx(1)


class SilentLast(ByHistory):
    def place(self, flow):
        return Placement(level=7 if flow.started_s is None else flow.id)


@pytest.mark.parametrize(("start_s", "look_s"), [(0.12, 0.15), (0.15, 0.2)])
def test_a_burst_keeps_the_place_of_its_silent_flow_until_the_next_look(start_s, look_s):
    (routes,) = Simulator(testbed.load_scenario(workers=4, rate="10gbit")).routes
    long, short = (Connection(0, routes.ring) for _ in range(2))
    fabric, ended_s = fabric_for([SilentLast(period="50ms")]), []
    fabric.send(short, 1e6, lambda: None, 0.0)
    fabric.after(0.01, lambda: fabric.send(long, 1e9, lambda: None, 0.0))
    fabric.after(start_s, lambda: fabric.send(short, 1e6, lambda: ended_s.append(fabric.now_s), 0.0))
    while not fabric.idle:
        fabric.step()
    assert ended_s == [pytest.approx(look_s + routes.ring().alone_s(1e6))]


def test_other_queues_keep_no_history():
    assert type(fabric_for([Fair()])) is Fabric


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 3},
        {"workers": 4, "workload": "gpt-25m", "blocks": 2, "hidden": 256, "sequence": 128, "batch": 1}
        | {"parallel": "pp2-dp2", "micro_batches": 2, "device_speed": "0.3tflops"},
    ],
    ids=["data-parallel", "split"],
)
def test_the_usual_shortcuts_change_no_time(tmp_path, options):
    workload = write_workload(tmp_path, [4_000_000, 10_000_000, 12_000_000], 80, 60)
    scenario = testbed.load_scenario(
        **{"workload": workload} | options, rate="1gbit", iterations=3, policies=[EXAMPLE]
    )
    usual, whole = (
        Simulator(scenario, every_rank=each).forecast(scenario.policies[0])[0] for each in (False, True)
    )
    assert usual.iteration_s == pytest.approx(whole.iteration_s)
    assert len(usual.timeline.marks_s) == 4  # the first iteration with a history need not be like the next


def test_an_idle_time_that_a_round_trip_would_outlast_is_refused():
    with pytest.raises(InputError, match="longer `idle`"):
        testbed.predict(workers=2, delay="5ms", policies=[EXAMPLE])
