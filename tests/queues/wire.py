"""Plain TCP senders on a veth pair between two namespaces of a sandbox, with a queue on the sending end."""

import functools
import os
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from pyroute2 import IPRoute

from testbed.backends.machine import machine_lock
from testbed.backends.network import namespaces
from testbed.core import linux
from testbed.queues.base import tos_of
from testbed.queues.tc.attachment import Attachment
from testbed.schema.queue_tree import Shaper
from testbed.schema.scaling import Scaling
from testbed.topology.placement import HOST_ITSELF, address, job_byte

HERE = "/proc/thread-self/ns/net"
SHAPER = Shaper(rate_bps=200e6, buffer_bytes=2**26)
_UNSCALED = Scaling()
_JOBS = 3
_BEYOND = "10.200.0.1"
_PATIENCE_S = 60


def sandboxed(test):
    """Run the test in a child process, in namespaces that end with it."""

    @functools.wraps(test)
    def run(**arguments):
        lifeline, keeper = os.pipe()
        reader, writer = os.pipe()
        with machine_lock(print), os.fdopen(keeper, "w"), os.fdopen(reader) as failure:
            if not (child := os.fork()):
                try:
                    os.close(keeper)
                    namespaces.enter(lifeline)
                    test(**arguments)
                    os._exit(0)
                except BaseException:  # noqa: BLE001 - the parent reports it
                    os.write(writer, traceback.format_exc().encode())
                finally:
                    os._exit(1)
            os.close(lifeline)
            os.close(writer)
            text = failure.read()
            if os.waitpid(child, 0)[1]:
                pytest.fail(text, pytrace=False)

    return run


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Connection:
    def __init__(self, near, far):
        self.near, self.far = near, far
        self.received = 0
        threading.Thread(target=self._drain, daemon=True).start()

    def flood(self):
        threading.Thread(target=self._flood, daemon=True).start()
        return self

    def send(self, size):
        expected = self.received + size
        self.near.sendall(bytes(size))
        wait_until(lambda: self.received == expected)

    def _flood(self):
        with suppress(OSError):
            while True:
                self.near.sendall(bytes(2**20))

    def _drain(self):
        with suppress(OSError):
            while data := self.far.recv(2**20):
                self.received += len(data)


class Wire:
    def __init__(self):
        with ThreadPoolExecutor(1) as thread:
            far = self._far = thread.submit(_new_namespace).result()
            with IPRoute(groups=0) as netlink:
                netlink.link("add", ifname="port", kind="veth", peer={"ifname": "far", "net_ns_fd": far})
            _bring_up("port", host=0)
            thread.submit(_bring_up, "far", host=1).result()
            self._listener = thread.submit(socket.create_server, ("", 5000)).result()
            self._far_sender = thread.submit(_sender_through_port).result()

    @contextmanager
    def queue(self, queue, shaper=SHAPER, *, scaling=_UNSCALED, jobs=1):
        attachment = Attachment(queue, shaper, "port", HERE, scaling=scaling, jobs=jobs)
        attachment.start()
        try:
            yield attachment
            assert attachment.failure is None
            assert attachment.matches(attachment.read())
        finally:
            attachment.stop()

    def connect(self, *, mark=None, job=0, accepted=False, segment_bytes=None, port=0):
        """An accepted connection has its job's address at this end, and otherwise at the far one."""
        near = socket.socket()
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if mark is not None:
            near.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos_of(mark))
        if segment_bytes:
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment_bytes)
        ends = (job_byte(job), HOST_ITSELF) if accepted else (HOST_ITSELF, job_byte(job))
        near.bind((address(0, 0, ends[0]), port))
        near.connect((address(0, 1, ends[1]), 5000))
        return Connection(near, self._listener.accept()[0])

    def set_link(self, end, state):
        """Set the end "port" or "far" "up" or "down"."""
        with (
            linux.in_network(HERE if end == "port" else f"/proc/self/fd/{self._far}"),
            IPRoute(groups=0) as netlink,
        ):
            netlink.link("set", index=socket.if_nametoindex(end), state=state)

    def burst(self, packets):
        """Datagrams that are forwarded, as on a switch, so that no sender waits for room in the queue."""
        next_hop, _ = self.connect().near.getpeername()
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # of the sandbox
        with IPRoute(groups=0) as netlink:
            netlink.route("add", dst=f"{_BEYOND}/32", gateway=next_hop)
        for _ in range(packets):
            self._far_sender.sendto(bytes(1400), (_BEYOND, 5000))


def shares(connections, total_bytes=12e6, after_bytes=4e6):
    """Each one's part of the next bytes to arrive, once TCP has had some to open its windows."""

    def after(size):
        target = size + sum(connection.received for connection in connections)
        wait_until(lambda: sum(connection.received for connection in connections) >= target)
        return [connection.received for connection in connections]

    first = after(after_bytes)
    gains = [last - early for last, early in zip(after(total_bytes), first, strict=True)]
    return [gain / sum(gains) for gain in gains]


def jain(values):
    return sum(values) ** 2 / len(values) / sum(value**2 for value in values)


def _new_namespace():
    linux.unshare(linux.CLONE_NEWNET)
    return os.open(HERE, os.O_RDONLY)


def _sender_through_port():
    with IPRoute(groups=0) as netlink:
        netlink.route("add", dst=f"{_BEYOND}/32", gateway=address(0, 0, HOST_ITSELF))
    return socket.socket(type=socket.SOCK_DGRAM)


def _bring_up(interface, host):
    index = socket.if_nametoindex(interface)
    with IPRoute(groups=0) as netlink:
        for last_byte in (HOST_ITSELF, *map(job_byte, range(_JOBS))):
            netlink.addr("add", index=index, address=address(0, host, last_byte), prefixlen=16)
        netlink.link("set", index=index, state="up")
