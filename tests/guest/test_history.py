"""Queues that see a flow's bursts, with real TCP traffic."""

import time

import pytest

from testbed.queues.base import Placement
from testbed.queues.history import ByHistory
from testbed.queues.tc import htb
from testbed.queues.tc.netlink import Tc
from testbed.schema.scaling import Scaling
from tests.queues.wire import SHAPER, Wire, sandboxed, shares, wait_until


class Scripted(ByHistory):
    levels: dict = {}  # noqa: RUF012 - pydantic copies defaults
    seen: dict = {}  # noqa: RUF012

    def place(self, flow):
        self.seen[flow.id] = flow
        return Placement(level=self.levels.get(flow.id, 4))


def known(wire, count):
    flows = [wire.connect() for _ in range(count)]
    for flow in flows:
        flow.send(1000)
    time.sleep(0.1)
    return flows


@sandboxed
def test_bursts_have_the_scenarios_bytes_and_times_from_the_first_on():
    wire, queue = Wire(), Scripted()
    with wire.queue(queue, scaling=Scaling(slow=4, thin=2)):
        flow = wire.connect()
        for size in (5_000_000, 3_000_000):
            flow.send(size)
            time.sleep(0.2)
    first, second = queue.seen[0].bursts
    assert (first.bytes, second.bytes) == pytest.approx((10e6, 6e6), rel=0.015)
    assert second.end_s - second.start_s == pytest.approx(3e6 * 1514 / 1448 * 8 / 200e6 / 4, abs=0.003)
    assert second.start_s - first.end_s == pytest.approx(0.2 / 4, abs=0.003)


@sandboxed
def test_starved_flows_stay_in_their_bursts_and_each_takes_the_link_when_it_moves_up():
    wire, queue = Wire(), Scripted(period="2ms")
    with wire.queue(queue):
        flows = [flow.flood() for flow in known(wire, 3)]
        for first in (0, 1, 2, 0, 2, 1):
            queue.levels.update({(first + number) % 3: 5 + number for number in range(3)})
            assert shares(flows, 3e6, after_bytes=2e6)[first] > 0.95
        assert [len(flow.bursts) for flow in queue.seen.values()] == [1, 1, 1]


@sandboxed
def test_a_tree_matches_after_its_flows_have_moved_on_but_not_after_a_change_from_outside():
    wire, queue = Wire(), Scripted()
    with wire.queue(queue) as port:
        known(wire, 1)
        before, queue.levels[0] = port.read(), 6
        wait_until(lambda: len(port._leaves) == 3)
        assert port.matches(before)
        assert [leaf.level for leaf in port.read().leaves if leaf.flow] == [6]
        for level in (2, 6):
            Tc("port").put("change", htb._borrower(SHAPER, 2, htb.DEFAULT_LEAF.model_copy(update={"level": level})))
            assert port.matches(port.read()) == (level == 6)
