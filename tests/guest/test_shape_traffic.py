"""`testbed shape` on a host that does more than train. The command runs in a thread, and the clock is exact."""

import io
import socket
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest
from pyroute2 import IPRoute

from testbed.cli.shape import shape
from testbed.queues.deploy import claim, interface, status
from testbed.queues.tc.sniffer import MAX_FLOWS
from testbed.topology.placement import address, job_byte
from tests.queues.wire import Wire, sandboxed, wait_until

PEER, STORAGE = (address(0, 1, job_byte(job)) for job in (0, 1))
PAYLOAD_MBIT = 100 * 1448 / 1514
AT_ONCE_S = 0.25
OWN_QUEUES = """
from testbed.extend import ByHistory, Placement, Queue

class Oldest(Queue):
    def place(self, flow):
        return Placement(level=0, group=0) if flow.position is None else Placement(level=min(7, 2 + flow.position))

class SmallBursts(ByHistory):
    def place(self, flow):
        return Placement(level=3 if flow.bursts and flow.bursts[-1].bytes > 10_000 else 2)
"""


@contextmanager
def shaped(policy="net-newest", wire=None, **flags):
    claim.RECORDS = Path(tempfile.mkdtemp())
    wire = wire or Wire()
    with ThreadPoolExecutor(1) as thread:
        command = thread.submit(shape, "port", policy=policy, rate="100mbit", **flags)
        wait_until(lambda: command.done() or now())
        try:
            yield wire
        finally:
            shape("port", undo=True)
            command.result()


def now():
    return status.read(interface.find("port"))


def levels(*connections):
    """The level of each connection, or None. No other flow may have one."""
    found = {leaf.flow.source_port: leaf.level for leaf in now().tree.leaves if leaf.flow}
    own = [found.pop(each.near.getsockname()[1], None) for each in connections]
    assert not found
    return own


def iterate(connections, times=4):
    for _ in range(times):
        for connection in connections:
            connection.send(2000)
        time.sleep(0.2)


def lanes(wire, count):
    """Connections that have been used in turn, as training does. They were opened in the opposite order."""
    connections = [wire.connect() for _ in range(count)][::-1]
    iterate(connections)
    return connections


def mbit(*connections, after_s=0.2):
    time.sleep(after_s)
    before = [each.received for each in connections]
    time.sleep(0.5)
    return [(each.received - early) * 16e-6 for each, early in zip(connections, before, strict=True)]


def reset(end):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.shutdown(socket.SHUT_RD)  # which wakes the thread that reads it
    end.close()


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({"subnet": [PEER]}, 0.5),
        ({"subnet": [f"192.0.2.0/24,{PEER}/32"], "policy": "kernel-drr", "others": "10%"}, 0.9),
        ({"subnet": [PEER], "policy": "net-least-sent", "others": "25%"}, 0.75),
    ],
)
@sandboxed
def test_a_later_upload_gets_its_share_and_no_more(flags, kept):
    with shaped(**flags) as wire:
        (training,) = lanes(wire, 1)
        assert mbit(training.flood()) == pytest.approx([PAYLOAD_MBIT], rel=0.03)
        uploads = [wire.connect(job=1).flood() for _ in range(3)]
        trained, *uploaded = mbit(training, *uploads, after_s=0.7)
        assert [trained, sum(uploaded)] == pytest.approx([kept * PAYLOAD_MBIT, (1 - kept) * PAYLOAD_MBIT], abs=2)


@sandboxed
def test_within_its_share_training_keeps_its_order_and_others_get_what_it_leaves():
    with shaped(subnet=[PEER]) as wire:
        old, new = lanes(wire, 2)
        upload = wire.connect(job=1).flood()
        assert mbit(upload) == pytest.approx([PAYLOAD_MBIT], rel=0.03)
        rates = mbit(old.flood(), new.flood(), upload)
        assert rates == pytest.approx([0, PAYLOAD_MBIT / 2, PAYLOAD_MBIT / 2], abs=2)
        # A lane's "ready" messages and ACKs pass both its data and the upload.
        ready, before = wire.connect(), now().tree.leaves[0].sent_bytes
        began = time.monotonic()
        for _ in range(20):
            ready.send(48)
        assert time.monotonic() - began < 20 * 0.02
        assert now().tree.leaves[0].sent_bytes - before == 20 * (48 + 66)
        assert levels(old, new) == [4, 0]


@sandboxed
def test_ports_select_at_either_end_of_a_range():
    ports = [40002, 40003, 40010, 40021, 40022]
    with shaped(port=["40003-40021"]) as wire:
        connections = [wire.connect(port=port) for port in ports]
        iterate(connections)
        assert levels(*connections) == [None, 5, 2, 0, None]
        for connection, selected in zip(connections, [0, 1, 1, 1, 0], strict=True):
            before = now().tree.sent_bytes
            connection.send(48)
            assert now().tree.sent_bytes - before == selected * (48 + 66)
    with shaped(wire=wire, port=["22", "5000"], subnet=[PEER]):
        connections = [wire.connect(job=job) for job in (0, 1)]
        iterate(connections)
        assert levels(*connections) == [0, None]


@pytest.mark.parametrize("flags", [{}, {"subnet": [PEER]}])
@sandboxed
def test_short_connections_neither_move_levels_nor_starve_training(flags):
    with shaped(**flags) as wire:
        old, new = lanes(wire, 2)
        quiet = wire.connect()
        quiet.send(2000)  # and stays open, as a store's connection does
        new.flood()
        began, requests = time.monotonic(), 0
        while time.monotonic() - began < 1.5:
            request = wire.connect()
            request.send(500_000)
            request.near.close()
            requests += 1
            assert levels(old, new) == [4, 0]
        assert requests >= 12
        assert new.received * 8e-6 / (time.monotonic() - began) > 0.48 * PAYLOAD_MBIT


def vanish(connection):
    """The peer is cut off, and this end closes with data unsent, so that no FIN or RST ever leaves."""
    with IPRoute(groups=0) as netlink:
        netlink.neigh("set", dst=STORAGE, lladdr="02:00:00:00:00:01", ifindex=socket.if_nametoindex("port"))
    connection.near.setblocking(False)
    connection.near.send(bytes(2**20))
    connection.near.close()


@sandboxed
def test_a_connection_is_forgotten_at_once_however_it_ends():
    endings = [lambda each: each.near.close(), lambda each: reset(each.near), lambda each: reset(each.far), vanish]
    with shaped() as wire:
        kept, *ending = connections = [wire.connect(job=1) for _ in range(5)]
        iterate(connections)
        assert levels(*connections) == [6, 4, 3, 1, 0]
        for end in endings:
            end(ending.pop())
            time.sleep(AT_ONCE_S)
            assert None not in levels(kept, *ending)
        kept.near.close()
        assert levels(*lanes(wire, 8)) == [7, 6, 5, 4, 3, 2, 1, 0]


@sandboxed
def test_a_flow_without_a_socket_here_ends_with_a_fin_a_reset_a_new_syn_or_silence():
    def send(port, sequence, flags=0x10, size=1000):
        ends = socket.inet_aton("172.17.0.2"), socket.inet_aton(PEER)
        head = struct.pack("!12xHBxH5xB2x4s4sHHI5xB", 0x0800, 0x45, size - 14, 6, *ends, port, 80, sequence, flags)
        raw.sendto(head.ljust(size, b"\0"), ("port", 0))

    def ranked():
        return [leaf.flow.source_port for leaf in now().tree.leaves if leaf.flow]

    with shaped(forget="2s"), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
        for turn in range(4):
            for port in (1, 2, 3, 5):
                send(port, (turn * 1000 - 1500) % 2**32)
            send(4, 7)  # a request that is stuck, and repeats itself
            time.sleep(0.2)
        assert ranked() == [1, 2, 3, 5]
        send(1, 0, flags=0x11, size=60)
        send(2, 0, flags=0x04, size=60)
        send(5, 0, flags=0x02, size=60)
        time.sleep(AT_ONCE_S)
        assert ranked() == [3]
        time.sleep(4)
        assert ranked() == []


@sandboxed
def test_silent_flows_lose_their_ranks_and_return_in_their_old_order():
    with shaped(forget="500ms") as wire:
        old, new = lanes(wire, 2)
        time.sleep(3)
        assert levels(old, new) == [None, None]
        iterate([new, old])
        assert levels(old, new) == [4, 0]


@sandboxed
def test_a_starved_flow_is_not_taken_for_a_silent_one():
    with shaped(forget="300ms") as wire:
        old, new = lanes(wire, 2)
        assert mbit(new.flood(), old.flood(), after_s=0.7) == pytest.approx([PAYLOAD_MBIT, 0], abs=3)
        assert levels(old, new) == [4, 0]


@sandboxed
def test_beyond_the_flow_limit_the_ranked_keep_their_levels_and_the_others_wait_for_room():
    assert "User Mode Linux" in Path("/proc/cpuinfo").read_text(), "only the guest's sysctls may be changed"
    subnets, ports = [f"10.0.{number}.0/24" for number in range(32)], [str(4993 + each) for each in range(8)]
    with shaped("net-fair", subnet=subnets, port=ports) as wire:
        Path("/proc/sys/net/core/optmem_max").write_text("20480")
        connections = [wire.connect() for _ in range(MAX_FLOWS + 2)]
        for _ in range(4):
            for connection in connections:
                connection.near.sendall(bytes(500))
            time.sleep(0.25)
        assert (levels(*connections), now().notice.waiting) == ([1] * MAX_FLOWS + [None] * 2, 2)
        with redirect_stdout(io.StringIO()) as shown:
            shape("port", status=True)
        assert "flows without room, which count as other traffic: 2" in " ".join(shown.getvalue().split())
        assert mbit(connections[1].flood(), connections[-1].flood()) == pytest.approx([PAYLOAD_MBIT / 2] * 2, abs=2)
        connections[0].near.close()
        time.sleep(AT_ONCE_S)
        assert (levels(*connections[1:]), now().notice.waiting) == ([1] * MAX_FLOWS + [None], 1)


@pytest.mark.parametrize("end", ["port", "far"])
@sandboxed
def test_flows_keep_their_levels_through_an_outage_longer_than_they_may_be_silent(end):
    with shaped(forget="1s") as wire:
        old, new = lanes(wire, 2)
        request = wire.connect()
        request.send(2000)
        wire.set_link(end, "down")
        time.sleep(2)
        assert not now().has_carrier
        wire.set_link(end, "up")
        time.sleep(1.5)
        iterate([request, new, old])  # the request that was held up is slow to finish
        assert levels(old, new) == [4, 0]
        request.near.close()
        iterate([new, old], times=9)
        newest = wire.connect()
        iterate([newest, new, old])
        assert levels(old, new, newest) == [5, 2, 0]
        assert mbit(newest.flood(), old.flood()) == pytest.approx([PAYLOAD_MBIT, 0], abs=3)


@pytest.mark.parametrize("name", ["Oldest", "SmallBursts"])
@sandboxed
def test_a_users_own_queue_ranks_the_flows(name):
    folder = Path(tempfile.mkdtemp())
    (folder / "own.py").write_text(OWN_QUEUES)
    (folder / "own.toml").write_text(f'scheduler = "lanes"\nqueue = "own.py:{name}"\n')
    with shaped(str(folder / "own.toml"), subnet=[PEER]) as wire:
        old, new = lanes(wire, 2)
        new.send(50_000)
        time.sleep(0.1)
        assert levels(old, new) == [2, 3]
        assert mbit(old.flood(), new.flood()) == pytest.approx([PAYLOAD_MBIT, 0], abs=3)
