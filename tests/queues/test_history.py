"""Histories as the tracker makes them from counters, and what each kind of queue may read and answer."""

import itertools

import pytest

from testbed.core.errors import InputError
from testbed.queues.base import LEVELS, UNRANKED, FlowInfo, Placement, Queue
from testbed.queues.history import KEPT_BURSTS, ByHistory
from testbed.queues.jobs import ByJob, JobRotate
from testbed.queues.priority import LeastSent, Marked
from testbed.queues.tc.netlink import Traffic
from testbed.queues.tc.tracker import Tracker, in_order
from testbed.schema.queue_tree import Flow, Shaper
from testbed.schema.scaling import Scaling

A, B, C = (Flow("10.0.0.254", 40000 + job, f"10.0.1.{job + 1}", 5000) for job in range(3))
SEGMENTS = 1000
"""As many as the port sends between two looks."""


def queue_of(place, base=ByHistory, **settings):
    return type("Own", (base,), {"place": lambda _, flow: place(flow), "__module__": __name__})(**settings)


class Port:
    """A tracker over counters that the test moves. It knows the flows, which have sent nothing yet."""

    def __init__(self, place, flows=(A, B), slow=1, thin=1):
        self.seen, self.flows, self.now = {}, flows, 100.0
        queue = queue_of(lambda flow: self.seen.update({flow.id: flow}) or place(flow))
        self.shaper = Shaper(rate_bps=SEGMENTS * 1514 * 8 / (queue.period * slow), buffer_bytes=2**20)
        self.tracker = Tracker(queue, Scaling(slow=slow, thin=thin), jobs=3)
        self.leaves, self.counters = [None], {}
        self.look(times=5)

    def look(self, sending=(), waiting=(), times=1, size=1514, stuck=()):
        for _ in range(times):
            for position, leaf in enumerate(self.leaves):
                flow, (sent, packets, _) = leaf and leaf.flow, self.counters.get(position, Traffic())
                count = SEGMENTS // len(sending) if flow in sending else 0
                backlog = dict(stuck).get(position, 3000 * (flow in waiting))
                self.counters[position] = Traffic(sent + count * size, packets + count, backlog)
            self.now += self.tracker.period_s
            self.leaves = self.tracker.look(self.now, self.flows, [*self.counters.values()], self.shaper)

    def leaf(self, flow):
        (own,) = (leaf for leaf in self.leaves if leaf.flow == flow)
        return own


def test_a_burst_is_in_the_scenarios_bytes_and_time():
    port = Port(lambda _: Placement(1), slow=4, thin=3)
    port.look([A], times=10)
    assert (port.seen[0].sent_bytes, port.seen[0].started_s) == pytest.approx((3 * 1448 * 10 * SEGMENTS, 0.004))
    port.look(times=3)
    assert port.seen[0].bursts[-1] == pytest.approx((3 * 1448 * 10 * SEGMENTS, 0.004, 0.014))
    assert (port.seen[0].sent_bytes, port.seen[0].started_s, port.seen[1].job) == (0, None, 1)


@pytest.mark.parametrize(
    ("other_level", "waiting", "looks", "ended"),
    [(1, [A], 100, False), (0, [], 100, False), (1, [], 25, False), (1, [], 35, True), (2, [], 35, True)],
)
def test_what_the_port_does_meanwhile_decides_whether_a_silence_ends_a_burst(other_level, waiting, looks, ended):
    port = Port(lambda flow: Placement(other_level if flow.id else 1))
    port.look([A])
    port.look([B], waiting, times=looks)
    assert (port.seen[0].started_s is None) == ended


def test_acknowledgements_begin_no_burst():
    port = Port(lambda _: Placement(1))
    port.look([A], size=66, times=5)
    assert (port.seen[0].started_s, port.seen[0].bursts) == (None, ())


def test_the_pause_after_the_warm_up_ends_a_burst_and_shows_in_no_time():
    port = Port(lambda _: Placement(1))
    port.look([A], times=10)
    port.tracker.begin(port.now + 0.0025)
    port.look(times=3)
    assert (*port.seen[0].bursts[-1][1:], port.seen[0].now_s) == pytest.approx((-0.01, 0, 0.0005))


def test_a_flow_keeps_its_id_and_a_long_run_grows_neither_history_nor_tree():
    port = Port(lambda flow: Placement(len(flow.bursts) % 2 + 2 * bool(flow.sent_bytes)))
    port.flows = [B, C]
    for _ in range(50):
        port.look([B])
        port.look(times=3)
    assert (port.seen[1].position, port.seen[2].position, len(port.seen[1].bursts)) == (0, 1, KEPT_BURSTS)
    assert len(port.leaves) < 10
    assert A not in {leaf.flow for leaf in port.leaves}


def test_a_flow_with_waiting_packets_rises_by_the_others_going_beneath_it():
    port = Port(lambda flow: Placement(3 if flow.id else 1 if flow.sent_bytes > 3e6 else 5))
    port.look([A], [A], times=2)
    assert (port.leaf(A).level, port.leaf(B).level) == (5, 3)
    port.look([A], [A])
    assert (port.leaf(A).level, port.leaf(B).level) == (5, 6)


def test_a_short_message_that_a_flow_leaves_behind_is_not_starved():
    levels = {0: 7, 1: 3}
    port = Port(lambda flow: Placement(levels[flow.id]))
    behind = port.leaves.index(port.leaf(A))
    levels[0] = 1
    port.look([B])
    for _ in range(2):
        port.look([B], stuck={behind: 114})
    assert port.leaf(B).level == 7
    port.look([B])
    assert port.leaf(A).level < port.leaf(B).level < 7


def test_no_idle_flow_makes_a_busy_one_move_up():
    assert in_order([1, 2, 5], {2: 7}) == {1: 1, 2: 7, 5: 7}
    assert in_order([1, 2, 5], {2: 7, 5: 7}) == {1: 1, 2: 2, 5: 7}


def test_levels_keep_their_order_and_busy_ones_stay_apart():
    for states in itertools.product((None, "idle", 0, LEVELS - 1), repeat=6):
        asked = [level for level, state in zip((0, 1, 3, 4, 6, 7), states, strict=True) if state is not None]
        least = {level: state for level, state in zip((0, 1, 3, 4, 6, 7), states, strict=True) if state in (0, 7)}
        real = in_order(asked, least)
        assert set(real.values()) <= set(range(LEVELS))
        for above, below in itertools.pairwise(asked):
            assert real[above] + ({above, below} <= least.keys()) <= real[below]
        assert in_order(asked, {level: level for level in least}) == {level: level for level in asked}


def test_the_busy_flows_of_a_group_split_its_weight():
    port = Port(lambda flow: Placement(1, group=min(flow.id, 1), weight=0.1), flows=(A, B, C))
    port.look([A, B, C])
    assert [port.leaf(flow).weight for flow in (A, B, C)] == pytest.approx([2, 1, 1])


def test_late_looks_are_counted_while_the_port_is_busy():
    port = Port(lambda _: Placement(1))
    port.now += 1
    port.look()
    port.look([A], times=10)
    assert port.tracker.late == 0
    port.now += 0.009
    port.look([A])
    assert port.tracker.late == pytest.approx(8 / 20)


SEEN = {
    Queue: {"position", "flows", "job", "jobs"},
    ByJob: {"job", "jobs"},
    JobRotate: {"job", "jobs", "now_s"},
    Marked: {"mark"},
    LeastSent: {"sent_bytes"},
    ByHistory: set(FlowInfo._fields) - {"mark"},
}


@pytest.mark.parametrize("base", SEEN)
def test_a_field_that_the_kernel_cannot_show_is_refused(base):
    for name in FlowInfo._fields:
        queue = queue_of(lambda flow, name=name: Placement(3 + 0 * len([getattr(flow, name)])), base)
        if name in SEEN[base]:
            assert queue.placed(FlowInfo(0, 1)).level == 3
        else:
            with pytest.raises(InputError, match=rf"cannot show flow\.{name} .* Derive it from"):
                queue.placed(FlowInfo(0, 1))


@pytest.mark.parametrize("base", [Queue, ByJob, Marked, LeastSent])
def test_a_group_that_the_kernel_cannot_build_is_refused(base):
    with pytest.raises(InputError, match="group=99"):
        queue_of(lambda _: Placement(1, group=99), base).placed(FlowInfo(0, 1))


def test_the_simulator_is_given_the_class_that_the_kernel_has():
    flow = FlowInfo(0, 1, job=2, jobs=3, sent_bytes=300_000)
    groups = [queue_of(lambda _: UNRANKED, base).placed(flow).group for base in (Queue, ByJob, Marked, LeastSent)]
    assert groups == [None, 2, LEVELS - 1, 1]


def test_a_watching_queue_sees_jobs_and_has_light_weights_in_the_kernel_too():
    queue = queue_of(lambda flow: Placement(min(flow.job, 1), weight=0.1 * (flow.job + 1)), Queue)
    _, *leaves = queue.leaves([C, A, B], FlowInfo(jobs=3))
    assert [(leaf.level, round(leaf.weight, 6)) for leaf in leaves] == [(1, 1.5), (0, 1), (1, 1)]


def test_jobs_may_swap_their_levels_but_take_no_new_ones():
    queue = queue_of(lambda flow: Placement(int(flow.now_s)), JobRotate)
    with pytest.raises(InputError, match="same levels in every period"):
        queue.leaves([], FlowInfo(jobs=2, now_s=1.0))


def test_looks_fall_on_whole_periods_of_the_timed_iterations():
    tracker = Tracker(queue_of(lambda _: UNRANKED, period="10ms"), Scaling(slow=4), jobs=1)
    tracker.begin(100.013)
    assert [tracker.until_look_s(at) for at in (100.0, 100.063)] == pytest.approx([0.013, 0.03])
