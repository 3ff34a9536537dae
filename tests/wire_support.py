"""Two hosts with a wire between them, in a sandbox of the test's own."""

import faulthandler
import functools
import os
import socket
import struct
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from pyroute2 import IPRoute

from testbed.backends.machine import machine_lock
from testbed.backends.network import namespaces
from testbed.backends.network.wire import open_wire
from testbed.core import linux

_PERMANENT = 0x80
_PASSED = "passed"
_DEADLINE_S = 60


def sandboxed(test):
    """Run the test in a child process, in the sandbox. It has no real root, as most users do not."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        with machine_lock(print):
            (lifeline, held), (outcome, told) = os.pipe(), os.pipe()
            if not (child := os.fork()):
                try:
                    os.close(held)
                    _drop_real_root()
                    namespaces.enter(lifeline)
                    faulthandler.dump_traceback_later(_DEADLINE_S, exit=True, file=told)
                    test(*arguments, **fixtures)
                    os.write(told, _PASSED.encode())
                except BaseException:  # noqa: BLE001
                    os.write(told, traceback.format_exc().encode())
                finally:
                    os._exit(0)
            os.close(told)
            try:
                with os.fdopen(outcome) as pipe:
                    outcome_text = pipe.read()
            finally:
                os.close(held)
                os.close(lifeline)
                os.waitpid(child, 0)
        if outcome_text != _PASSED:
            pytest.fail(outcome_text or "the sandbox ended before the test did", pytrace=False)

    return run


def _drop_real_root():
    if os.geteuid() == 0:
        group = os.getegid()
        linux.unshare(linux.CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text("0 0 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")


class Namespace:
    def __init__(self):
        with linux.in_network("/proc/thread-self/ns/net"):
            linux.unshare(linux.CLONE_NEWNET)
            self.descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            with suppress(FileNotFoundError):
                Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"

    @contextmanager
    def netlink(self):
        with linux.in_network(self.path), IPRoute(groups=0) as netlink:
            yield netlink

    def socket(self, kind):
        with linux.in_network(self.path):
            opened = socket.socket(type=kind)
        opened.settimeout(20)
        return opened


class Bench:
    """On hop N, host 0 is 10.0.N.1 and host 1 is 10.0.N.2. Nothing is sent but what a test sends."""

    def __init__(self, hops=1):
        self.hosts = Namespace(), Namespace()
        self.middle = Namespace()
        self.hops = [(f"a{hop}", f"b{hop}") for hop in range(hops)]
        for hop, names in enumerate(self.hops):
            for side, name in enumerate(names):
                with self.middle.netlink() as netlink:
                    host = self.hosts[side].descriptor
                    peer = {"ifname": name, "address": _mac(hop, side), "mtu": 9000, "net_ns_fd": host}
                    netlink.link("add", kind="veth", ifname=name, mtu=9000, peer=peer)
                    netlink.link("set", index=socket.if_nametoindex(name), state="up")
                with self.hosts[side].netlink() as netlink:
                    index = socket.if_nametoindex(name)
                    netlink.link("set", index=index, state="up")
                    netlink.addr("add", index=index, address=_ip(hop, side), prefixlen=24)
                    netlink.neigh(
                        "add", ifindex=index, dst=_ip(hop, 1 - side), lladdr=_mac(hop, 1 - side), state=_PERMANENT
                    )

    def open(self, method, seed=1):
        return open_wire(self.middle.path, self.hops, seed=seed, method=method)

    def datagrams(self, hop=0):
        """A connected UDP socket in each host."""
        ends = [host.socket(socket.SOCK_DGRAM) for host in self.hosts]
        for side, end in enumerate(ends):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
            end.bind((_ip(hop, side), 0))
        for end, other in (ends, ends[::-1]):
            end.connect(other.getsockname())
        return ends

    def stream(self, hop=0):
        """The two ends of a TCP connection."""
        with self.hosts[1].socket(socket.SOCK_STREAM) as listener:
            listener.bind((_ip(hop, 1), 0))
            listener.listen()
            near = self.hosts[0].socket(socket.SOCK_STREAM)
            near.connect(listener.getsockname())
            return near, listener.accept()[0]


def cross(sender, receiver, sizes=(16,), gap_s=0.0):
    """Send numbered datagrams. Returns the number and the delay of each, in the order of arrival."""

    def receive():
        stamps = [(struct.unpack_from("qd", receiver.recv(9000)), time.monotonic()) for _ in sizes]
        return [(number, arrived - sent) for (number, sent), arrived in stamps]

    with ThreadPoolExecutor() as pool:
        arrivals = pool.submit(receive)
        for number, size in enumerate(sizes):
            sender.send(struct.pack("qd", number, time.monotonic()).ljust(size))
            time.sleep(gap_s)
        return arrivals.result()


def settled(wire, packets):
    """The report, once it accounts for this many packets."""
    deadline = time.monotonic() + 20
    while True:
        report = wire.report()
        if report.forwarded + report.lost + report.overflowed >= packets or time.monotonic() > deadline:
            return report
        time.sleep(0.02)


def _ip(hop, side):
    return f"10.0.{hop}.{side + 1}"


def _mac(hop, side):
    return f"02:00:00:00:{hop:02x}:{side:02x}"
