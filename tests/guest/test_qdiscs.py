"""The kernel's own qdiscs under the shaper, with real TCP traffic."""

import pytest

from testbed.queues import QUEUES
from testbed.queues.tc.attachment import PROBES
from testbed.schema.queue_tree import Shaper
from testbed.schema.scaling import Scaling
from tests.queues.wire import Wire, sandboxed, shares, wait_until

SHAPER = Shaper(rate_bps=40e6, buffer_bytes=2**24)
OPTIONS = {
    "prio": {"bands": 8},
    "sfq": {"depth": 127, "divisor": 65536},
    "drr": {},
    "fq": {"flow_limit": 2**24 // 1514, "pacing": 0, "refill_delay_us": 400_000},
    "fq_codel": {"target_us": 50_000, "interval_us": 1_000_000, "memory_bytes": 2**24},
    "cake": {"bytes_per_s": 0, "diffserv_mode": 3, "flow_mode": 4, "rtt_us": 1_000_000, "memory_bytes": 2**24},
}


@pytest.mark.parametrize("kind", OPTIONS)
@sandboxed
def test_it_carries_and_counts_traffic_and_reads_back(kind):
    PROBES[QUEUES[kind].needs]()
    wire = Wire()
    with wire.queue(QUEUES[kind](), SHAPER, scaling=Scaling(slow=10)) as port:
        flow = wire.connect()
        flow.send(1_000_000)
        state = port.read()
        assert port.matches(state)
        assert state.qdisc.kind == kind
        assert {name: state.qdisc.options[name] for name in OPTIONS[kind]} == pytest.approx(OPTIONS[kind], abs=2)
        assert 1.04e6 < state.sent_bytes < 1.3e6
        assert sum(leaf.sent_bytes for leaf in state.leaves) == pytest.approx(state.sent_bytes, rel=0.001)
        port.reshape(Shaper(rate_bps=80e6, buffer_bytes=2**20))
        flow.send(1_000_000)
        assert port.count().sent_bytes > state.sent_bytes + 1e6


@sandboxed
def test_prio_serves_the_most_urgent_mark():
    wire = Wire()
    with wire.queue(QUEUES["prio"](), SHAPER) as port:
        unmarked, late, urgent = (wire.connect(mark=mark) for mark in (None, 5, 0))
        assert shares([late.flood(), unmarked.flood()], 4e6, after_bytes=2e6)[0] > 0.9
        assert shares([urgent.flood(), late, unmarked], 4e6, after_bytes=2e6)[0] > 0.9
        assert {leaf.level for leaf in port.read().leaves if leaf.sent_bytes > 3e6} == {0, 5}


@pytest.mark.parametrize("kind", ["sfq", "drr", "fq", "fq_codel", "cake"])
@sandboxed
def test_a_late_flow_gets_its_share(kind):
    wire = Wire()
    with wire.queue(QUEUES[kind](), SHAPER, scaling=Scaling(slow=10)) as port:
        early = wire.connect().flood()
        wait_until(lambda: early.received > 1e6)
        late = wire.connect().flood()
        wait_until(lambda: late.received > 0 and port.settled)
        assert shares([early, late], 5e6, after_bytes=2e6)[1] == pytest.approx(0.5, abs=0.15)
        assert len(port.read().leaves) == (3 if kind == "drr" else 1)


@pytest.mark.parametrize("kind", OPTIONS)
@sandboxed
def test_an_overflow_is_counted(kind):
    wire = Wire()
    with wire.queue(QUEUES[kind](), Shaper(rate_bps=1e6, buffer_bytes=15_000)) as port:
        wire.burst(200)
        assert 50 < port.read().drops <= 200
