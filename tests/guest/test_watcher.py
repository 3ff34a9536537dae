"""The flow watcher with the little socket memory that Linux gave by default before 6.8."""

import random
import socket
import struct
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from pyroute2 import IPRoute

from testbed.core.errors import RunError
from testbed.queues.fair import Fair
from testbed.queues.tc import bpf
from testbed.queues.tc.sniffer import BULK_BYTES, MAX_FLOWS, Sniffer
from testbed.schema.queue_tree import Flow
from tests.queues.wire import Wire, sandboxed, wait_until

MIXER = bpf._MIXERS[0]


def limit_socket_memory():
    assert "User Mode Linux" in Path("/proc/cpuinfo").read_text(), "only the guest's sysctls may be changed"
    Path("/proc/sys/net/core/optmem_max").write_text("20480")


@contextmanager
def watched():
    """A sniffer, and a function that sends a frame for each of some flows and says if any reached user space."""
    limit_socket_memory()
    with IPRoute(groups=0) as netlink:
        netlink.link("set", index=1, state="up")
    with closing(Sniffer("lo")) as sniffer, socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:

        def send(*flows, size=1000, protocol=socket.IPPROTO_TCP):
            before = sniffer._next_frame
            for source, source_port, target, target_port in flows:
                addresses = socket.inet_aton(source), socket.inet_aton(target)
                head = struct.pack(
                    "!12xHB8xB2x4s4sHH", 0x0800, 0x45, protocol, *addresses, source_port, target_port
                )
                sender.sendto(head.ljust(size, b"\0"), ("lo", 0))
            sniffer.read()
            return sniffer._next_frame != before

        yield sniffer, send


def flow_of(source, target, ports):
    return Flow.unpacked(
        *struct.unpack("!4s4sHH", struct.pack("!III", *(w % 2**32 for w in (source, target, ports))))
    )


def scattered(count):
    dice = random.Random(1)
    return [flow_of(*(dice.getrandbits(32) for _ in range(3))) for _ in range(count)]


KINDS = {
    "scattered": scattered(MAX_FLOWS),
    "one pair of hosts": [Flow("192.168.0.1", 40000 + n, "192.168.0.2", 50000) for n in range(MAX_FLOWS)],
    "the same ports": [Flow(f"10.0.{n // 16}.1", 40000, f"10.0.{n % 16}.2", 50000) for n in range(MAX_FLOWS)],
}


@pytest.mark.parametrize("kind", KINDS)
@sandboxed
def test_all_flows_are_found_in_order_and_then_stay_in_the_kernel(kind):
    flows = KINDS[kind]
    with watched() as (sniffer, send):
        send(*flows)
        assert sniffer.flows == flows
        assert not send(*flows)
        sniffer.forget()
        assert send(*flows[1:], flows[0])
        assert sniffer.flows == [*flows[1:], flows[0]]
        with pytest.raises(RunError, match="more than 256 flows"):
            send(Flow("10.9.9.9", 1, "10.9.9.8", 2))


@sandboxed
def test_a_flow_that_differs_in_any_one_bit_is_new():
    words = (0x0A000001, 0xC0A80002, 0x9C40C350)
    near = [
        flow_of(*(w ^ (at == which) << bit for at, w in enumerate(words)))
        for which in range(3)
        for bit in range(32)
    ]
    with watched() as (sniffer, send):
        for flow in near:
            send(flow_of(*words))
            assert send(flow)
            sniffer.forget()


@pytest.mark.parametrize("other", [(11, 20, 30 - MIXER**2), (10, 21, 30 - MIXER)])
@sandboxed
def test_a_flow_with_the_key_of_a_known_one_is_new_only_once(other):
    flows = [flow_of(10, 20, 30), flow_of(*other)]
    with watched() as (sniffer, send):
        assert all(send(flow) for flow in flows)
        assert sniffer.flows == flows
        assert not send(*flows)


@sandboxed
def test_only_bulk_tcp_counts():
    (flow,) = scattered(1)
    with watched() as (_, send):
        assert not send(flow, size=BULK_BYTES)
        assert not send(flow, protocol=socket.IPPROTO_UDP)
        assert send(flow, size=BULK_BYTES + 1)


@sandboxed
def test_a_port_gives_each_of_256_connections_its_class():
    limit_socket_memory()
    wire = Wire()
    with wire.queue(Fair()) as attachment:
        connections = [wire.connect() for _ in range(MAX_FLOWS)]
        for connection in connections:
            connection.near.sendall(bytes(1000))
        wait_until(lambda: attachment.failure or len(attachment.read().leaves) == 1 + MAX_FLOWS)
        assert attachment.failure is None
        assert {leaf.flow.source_port for leaf in attachment.read().leaves[1:]} == {
            connection.near.getsockname()[1] for connection in connections
        }
