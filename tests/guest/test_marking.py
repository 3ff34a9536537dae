"""Marking with ECN beneath every kind of queue, seen in the packets that arrive."""

import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from testbed.queues import QUEUES
from testbed.queues.tc.attachment import Attachment, attached
from testbed.schema.queue_tree import Shaper
from testbed.schema.scaling import Scaling
from tests.queues.wire import Wire, sandboxed, wait_until
from tests.wire_support import Bench

NOT_CAPABLE, CAPABLE, MARKED = 0, 2, 3
FRAME_BYTES = 1000
SLOW = Shaper(rate_bps=1e6, buffer_bytes=100 * FRAME_BYTES, packet_bytes=FRAME_BYTES, ecn_bytes=10 * FRAME_BYTES)
AT_ONCE = 3
"""An idle port's tokens let this many frames pass without waiting, and at most one more."""


class Datagrams:
    """A sender behind a queue, and a receiver that tells each packet's ECN field."""

    def __init__(self, port, sender, receiver):
        self.port, self._sender, self._receiver = port, sender, receiver
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)

    def send(self, count, codepoint=CAPABLE):
        self._sender.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, codepoint)
        for _ in range(count):
            self._sender.send(bytes(FRAME_BYTES - 42))

    def arrivals(self, count):
        return [self._receiver.recvmsg(FRAME_BYTES, 64)[1][0][2][0] for _ in range(count)]


@contextmanager
def through(kind, shaper=SLOW):
    bench = Bench()
    port = Attachment(QUEUES[kind](), shaper, "a0", bench.hosts[0].path, scaling=Scaling(), jobs=1)
    with bench.open("netem"), attached([port]):
        yield Datagrams(port, *bench.datagrams())
        assert port.matches(port.read())


@pytest.mark.parametrize("kind", ["fifo", "fair", "marked", "prio", "drr", "sfq", "fq"])
@sandboxed
def test_exactly_the_packets_that_meet_the_threshold_are_marked(kind):
    with through(kind) as datagrams:
        datagrams.send(40)
        arrived = datagrams.arrivals(40)
        unmarked = arrived.index(MARKED)
        assert unmarked - 10 in (AT_ONCE, AT_ONCE + 1)
        assert arrived == [CAPABLE] * unmarked + [MARKED] * (40 - unmarked)
        datagrams.send(1)  # nothing of the old backlog is remembered
        assert datagrams.arrivals(1) == [CAPABLE]
        state = datagrams.port.read()
        assert (state.ecn_marks, state.drops) == (40 - unmarked, 0)
        assert {leaf.ecn_bytes for leaf in state.leaves} == {SLOW.ecn_bytes}


@pytest.mark.parametrize("kind", ["fq_codel", "cake"])
@pytest.mark.parametrize("threshold_bytes", [0, 10 * FRAME_BYTES])
@sandboxed
def test_the_marks_of_a_qdiscs_own_rule_are_counted_too(kind, threshold_bytes):
    shaper = SLOW.model_copy(update={"ecn_bytes": threshold_bytes, "buffer_bytes": 2**20})
    with through(kind, shaper) as datagrams:
        datagrams.send(60)
        marked = datagrams.arrivals(60).count(MARKED)
        if threshold_bytes:  # both rules may mark one packet
            assert datagrams.port.read().ecn_marks > marked >= 46
        else:
            assert datagrams.port.read().ecn_marks == marked > 0


@sandboxed
def test_packets_without_ecn_pass_and_a_new_buffer_loses_none():
    with through("fifo") as datagrams:
        datagrams.send(20, NOT_CAPABLE)
        datagrams.port.reshape(SLOW.model_copy(update={"buffer_bytes": 25 * FRAME_BYTES}))
        assert datagrams.arrivals(20) == [NOT_CAPABLE] * 20
        assert datagrams.port.read().ecn_marks == 0
        datagrams.send(40)
        state = datagrams.port.read()
        assert 40 - 25 - state.drops in range(AT_ONCE + 2)
        assert not datagrams.port.matches(
            state.model_copy(update={"leaves": (_without_threshold(state.leaves[0]),)})
        )


def _without_threshold(leaf):
    return leaf.model_copy(update={"ecn_bytes": 0})


@sandboxed
def test_a_flow_marks_in_its_own_class_and_its_count_outlives_that():
    wire = Wire()
    Path("/proc/sys/net/ipv4/tcp_ecn").write_text("1")  # of the sandbox
    with wire.queue(QUEUES["fair"](), SLOW.model_copy(update={"rate_bps": 40e6, "buffer_bytes": 2**24})) as port:
        flow = wire.connect().flood()
        wait_until(lambda: sum(leaf.ecn_marks for leaf in port.read().leaves if leaf.flow) > 5)
        flow.near.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not port.backlog_bytes())
        before = port.read()
        port.forget()
        after = port.read()
        assert len(after.leaves) == 1
        assert after.ecn_marks == before.ecn_marks
