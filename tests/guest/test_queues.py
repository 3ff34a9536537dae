"""Each queue that HTB carries out, with real TCP traffic."""

import time
from contextlib import closing

import pytest

from testbed.core.errors import RunError
from testbed.queues.base import Fifo
from testbed.queues.fair import Fair
from testbed.queues.jobs import JobPriority, JobRotate, Jobs
from testbed.queues.priority import LeastSent, Marked, Newest
from testbed.queues.tc.demotion import Demotion
from testbed.queues.tc.netlink import ROOT, Tc
from testbed.schema.queue_tree import Shaper
from testbed.schema.scaling import Scaling
from tests.queues.wire import Wire, jain, sandboxed, shares, wait_until


@sandboxed
def test_the_most_urgent_mark_takes_the_link_and_unmarked_traffic_goes_last():
    wire = Wire()
    with wire.queue(Marked()) as port:
        unmarked, late, urgent = (wire.connect(mark=mark) for mark in (None, 6, 2))
        assert shares([late.flood(), unmarked.flood()])[0] > 0.9
        assert shares([urgent.flood(), late, unmarked])[0] > 0.9
        assert {leaf.level for leaf in port.read().leaves if leaf.sent_bytes > 1e6} >= {2, 6}


@sandboxed
def test_fair_shares_are_equal_whatever_the_packet_sizes():
    wire = Wire()
    with wire.queue(Fair()) as port:
        flows = [wire.connect(segment_bytes=size).flood() for size in (1460, 1000) * 4]
        wait_until(lambda: len(port.read().leaves) == 9)
        assert jain(shares(flows, 24e6, after_bytes=12e6)) > 0.97
        state = port.read()
        assert 0 < state.unranked_bytes < state.sent_bytes / 2


@sandboxed
def test_the_newest_flow_takes_the_link():
    wire = Wire()
    with wire.queue(Newest()) as port:
        old, new = wire.connect(), wire.connect()
        old.send(1000)
        new.send(1000)
        wait_until(lambda: len(port.read().leaves) == 3)
        time.sleep(0.1)
        assert shares([new.flood(), old.flood()])[0] > 0.9


@sandboxed
def test_weights_share_bytes_between_jobs_and_not_between_connections():
    wire = Wire()
    with wire.queue(Jobs(weights=[3]), jobs=2) as port:
        flows = [wire.connect(job=0), wire.connect(job=1), wire.connect(job=1, accepted=True)]
        heavy, *light = shares([flow.flood() for flow in flows], 30e6, after_bytes=10e6)
        assert heavy / sum(light) == pytest.approx(3, rel=0.05)
        assert port.count().unranked_bytes < 10_000


@sandboxed
def test_an_earlier_job_takes_the_link_and_a_stranger_counts_as_unranked():
    wire = Wire()
    with wire.queue(JobPriority(), jobs=2) as port:
        wire.connect(job=2).send(100_000)
        first, second = wire.connect(job=0), wire.connect(job=1)
        assert shares([first.flood(), second.flood()])[0] > 0.9
        assert 100_000 < port.read().unranked_bytes < 150_000


@sandboxed
def test_rotation_reaches_jobs_that_never_pause():
    wire = Wire()
    with wire.queue(JobRotate(period="10s"), scaling=Scaling(slow=10), jobs=2) as port:
        flows = [wire.connect(job=job) for job in range(2)]
        assert shares([flow.flood() for flow in flows])[0] > 0.9
        for turn in (1, 2):
            port.begin(time.monotonic() - 100 * turn + 0.1)
            wait_until(lambda first=turn % 2: port.read().leaves[1].job == first)
            assert shares(flows, after_bytes=10e6)[turn % 2] > 0.9


@sandboxed
def test_a_flow_sinks_at_each_threshold_and_starts_again_after_a_silence():
    wire = Wire()
    queue = LeastSent(thresholds=["2MB", "6MB"], idle="100ms")
    with wire.queue(queue, scaling=Scaling(thin=2, slow=4)) as port:
        flow = wire.connect()
        for bursts in (1, 2):
            flow.send(6_000_000)
            payloads = [leaf.sent_bytes * 1448 / 1514 / bursts for leaf in port.read().leaves]
            assert payloads == pytest.approx([1e6, 2e6, 3e6], rel=0.15)
            time.sleep(0.6)
    with closing(Demotion("port")) as table:
        assert table.read() == ()


@sandboxed
def test_a_fresh_flow_overtakes_one_that_has_sent_more():
    wire = Wire()
    with wire.queue(LeastSent(thresholds=["20MB"], idle="10s")):
        old, fresh = wire.connect().flood(), wire.connect()
        wait_until(lambda: old.received > 20e6)
        assert shares([fresh.flood(), old])[0] > 0.9


@sandboxed
def test_short_packets_sink_only_with_the_data_of_their_flow():
    wire = Wire()
    with wire.queue(LeastSent(thresholds=["1kB"], idle="10s")) as port:
        flow = wire.connect()
        for _ in range(30):
            flow.send(48)
        assert port.read().leaves[1].sent_bytes == 0
        flow.send(5000)
        sunk = port.read().leaves[1].sent_bytes
        flow.send(48)
        assert port.read().leaves[1].sent_bytes > sunk > 0


@pytest.mark.parametrize("queue", [Fifo(), Fair()], ids=["fifo", "fair"])
@sandboxed
def test_reshaping_keeps_the_counters_and_applies_at_once(queue):
    wire = Wire()
    with wire.queue(queue) as port:
        assert port.backlog_bytes() == 0
        flow = wire.connect().flood()
        wait_until(lambda: flow.received > 4e6 and port.backlog_bytes() > 0)
        before = port.read()
        port.reshape(Shaper(rate_bps=8e6, buffer_bytes=100_000))
        assert not port.matches(before)
        started, sent = time.monotonic(), port.count().sent_bytes
        time.sleep(0.3)
        assert before.sent_bytes <= sent
        assert port.count().sent_bytes - sent < 1e6 * (time.monotonic() - started) + 200_000


@sandboxed
def test_a_full_buffer_reports_drops():
    wire = Wire()
    with wire.queue(Fifo(), Shaper(rate_bps=20e6, buffer_bytes=10_000)) as port:
        wire.burst(1000)
        state = port.read()
        assert state.drops == state.leaves[0].drops > 0


@sandboxed
def test_a_tree_that_was_removed_is_reported():
    wire = Wire()
    with pytest.raises(RunError), wire.queue(Fifo()) as port, closing(Tc("port")) as tc:  # noqa: PT012
        tc.delete("qdisc", 0x1_0000, ROOT)
        with pytest.raises(RunError, match="removed the HTB tree"):
            port.count()
