"""A wire gives links their delay, jitter and loss: with netem where the kernel has it, and else with the relay."""

import functools
import os
import select
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST
from pyroute2.netlink.rtnl import RTM_NEWQDISC, TC_H_ROOT
from pyroute2.netlink.rtnl.tcmsg import tcmsg
from pyroute2.netlink.rtnl.tcmsg.common import tick_in_usec

from testbed.core import linux
from testbed.core.errors import RunError
from testbed.schema.scaling import MAX_PACKET_BYTES
from testbed.schema.topology import Impairment, Method, WireReport


class Wire(ABC):
    """A wire carries frames between the two interfaces of each hop. Any thread may call it."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Take the wire away, also if it has not started."""

    @abstractmethod
    def set(self, hop: int, impairment: Impairment) -> None:
        """Impair the packets that arrive at this hop from now on. Each hop starts unimpaired."""

    @abstractmethod
    def report(self) -> WireReport:
        """Report what the wire has carried, within a few seconds whatever has happened to it."""

    def begin(self) -> None:  # noqa: B027
        """Forget the lateness so far, if the wire measures any."""

    def check(self) -> None:  # noqa: B027
        """Raise RunError if no packet will ever cross again. The check is cheap, and disturbs nothing."""


@contextmanager
def open_wire(
    namespace: str,
    hops: Sequence[tuple[str, str]],
    *,
    seed: int,
    largest_bytes: int = MAX_PACKET_BYTES,
    method: Method | None = None,
) -> Iterator[Wire]:
    """Join the two interfaces of each hop, in the network namespace at this path, until the block ends.

    The interfaces must be up. Only the relay takes the seed and the largest packet's size. `method` is for tests.
    """
    netem = method == "netem" if method else has_netem()
    with closing(Netem(namespace, hops) if netem else Relay(namespace, hops, seed, largest_bytes)) as wire:
        wire.start()
        yield wire


_HANDLE = 0x1_0000
_LOOPBACK = 1
_SEQUENCE = 1
_BRIDGE_GROUP = 1
_MAX_U32 = 2**32 - 1
# netem counts overflow and loss as one, so the limit is out of reach: 64 MB of the smallest frames, 16 times over.
_LIMIT_PACKETS = 2**24
# Jitter reorders packets unless a rate is set. The highest that fits is 34 Gbit/s, which a guest's links may
# exceed. So every packet counts as one cell of one byte.
_NO_LIMIT = {"rate": _MAX_U32, "cell_size": 2**20, "cell_overhead": 1 - 2**20}


class Netem(Wire):
    """A bridge for each hop, with netem on both of its ports. It cannot die, nor tell how late it is."""

    def __init__(self, namespace: str, hops: Sequence[tuple[str, str]]) -> None:
        self._namespace = namespace
        with self._netlink() as netlink:
            self._hops = [[socket.if_nametoindex(interface) for interface in hop] for hop in hops]
            self._ports = {port for hop in self._hops for port in hop}
            self._sent_before, self._dropped_before = self._count(netlink)
        self._lossy: set[int] = set()

    def start(self) -> None:
        with self._netlink() as netlink:
            # Where bridge netfilter is loaded, it would filter bridged packets.
            with suppress(FileNotFoundError):
                Path("/proc/sys/net/bridge/bridge-nf-call-iptables").write_text("0")
            for number, hop in enumerate(self._hops):
                name = f"wire-bridge{number}"
                netlink.link(
                    "add", ifname=name, kind="bridge", br_mcast_snooping=0, group=_BRIDGE_GROUP, state="up"
                )
                for port in hop:
                    _apply(netlink, port, Impairment())
                    netlink.link("set", index=port, master=socket.if_nametoindex(name))

    def close(self) -> None:
        with self._netlink() as netlink:
            # One request for the whole group waits for the kernel once, and not once for each bridge.
            with suppress(NetlinkError):  # `start` may have failed before the first
                netlink.link("del", index=0, group=_BRIDGE_GROUP)
            for port in self._qdiscs(netlink):
                netlink.tc("del", index=port, handle=_HANDLE, parent=TC_H_ROOT)

    def set(self, hop: int, impairment: Impairment) -> None:
        ports = self._hops[hop]
        if impairment.loss:
            self._lossy.update(ports)
        with self._netlink() as netlink:
            for port in ports:
                _apply(netlink, port, impairment)
            qdiscs = self._qdiscs(netlink)
        if not all(port in qdiscs and _holds(qdiscs[port], impairment) for port in ports):
            raise RunError(f"netem on hop {hop} does not read back as it was set: {impairment}")

    def report(self) -> WireReport:
        with self._netlink() as netlink:
            drops = {port: qdisc.get_attr("TCA_STATS")["drop"] for port, qdisc in self._qdiscs(netlink).items()}
            sent, dropped = self._count(netlink)
        lost = sum(count for port, count in drops.items() if port in self._lossy)
        return WireReport(
            method="netem",
            forwarded=sent - self._sent_before,
            lost=lost,
            overflowed=sum(drops.values()) - lost + dropped - self._dropped_before,
            failure=None if drops.keys() == self._ports else "something removed netem from a link",
        )

    def _qdiscs(self, netlink: Any) -> dict[int, Any]:
        return {
            qdisc["index"]: qdisc
            for qdisc in netlink.get_qdiscs()
            if qdisc["index"] in self._ports and qdisc.get_attr("TCA_KIND") == "netem"
        }

    def _count(self, netlink: Any) -> tuple[int, int]:
        """Count the packets sent and dropped. The interfaces count a GSO packet once, as the relay does."""
        stats = [link.get_attr("IFLA_STATS64") for link in netlink.link("dump") if link["index"] in self._ports]
        return sum(item["tx_packets"] for item in stats), sum(item["tx_dropped"] for item in stats)

    @contextmanager
    def _netlink(self) -> Iterator[Any]:
        """Open netlink anew, as pyroute2 opens a socket for each thread, in that thread's present namespace."""
        try:
            with linux.in_network(self._namespace), IPRoute(groups=0) as netlink:
                yield netlink
        except (NetlinkError, OSError) as error:
            raise RunError(f"cannot set up netem: {error.args[-1]}") from error


@functools.cache
def has_netem() -> bool:
    """Try netem in a throwaway namespace. This needs the privilege that the sandbox gives."""
    with linux.in_network("/proc/thread-self/ns/net"):
        linux.unshare(linux.CLONE_NEWNET)
        with IPRoute(groups=0) as netlink:
            try:
                _apply(netlink, _LOOPBACK, Impairment())
            except NetlinkError:
                return False
    return True


def _options(impairment: Impairment) -> dict[str, int]:
    return {
        "delay": round(impairment.delay_s * 1e6 * tick_in_usec),
        "jitter": round(impairment.jitter_s * 1e6 * tick_in_usec),
        "loss": round(impairment.loss * _MAX_U32),
        "limit": _LIMIT_PACKETS,
    }


def _apply(netlink: Any, port: int, impairment: Impairment) -> None:
    """Add netem or change it, without `netlink.tc`, which mistakes netem's rate for a rate estimator."""
    options = _options(impairment)
    if max(options.values()) > _MAX_U32:
        raise RunError(f"netem cannot delay for more than {_MAX_U32 / tick_in_usec / 1e6:.0f} s: {impairment}")
    rate = ("TCA_NETEM_RATE", _NO_LIMIT)
    message = tcmsg()
    message.update(index=port, handle=_HANDLE, parent=TC_H_ROOT)
    message["attrs"] = [("TCA_KIND", "netem"), ("TCA_OPTIONS", {**options, "attrs": [rate]})]
    netlink.put(message, RTM_NEWQDISC, NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE, msg_seq=_SEQUENCE)
    list(netlink.get(msg_seq=_SEQUENCE))


def _holds(qdisc: Any, impairment: Impairment) -> bool:
    options = qdisc.get_attr("TCA_OPTIONS")
    rate = options.get_attr("TCA_NETEM_RATE")
    return all(rate[name] == value for name, value in _NO_LIMIT.items()) and all(
        options[name] == value for name, value in _options(impairment).items()
    )


_PROGRAM = Path(__file__).with_name("relay_process.py")
_START_S = 30.0
_COMMAND_S = 0.2
_REPORT_S = 2.0
_STOP_S = 0.5


class Relay(Wire):
    """A handle on the relay's process, which answers its start and each line that it is sent with one line.

    The handle never depends on the relay to answer.
    """

    def __init__(self, namespace: str, hops: Sequence[tuple[str, str]], seed: int, largest_bytes: int) -> None:
        interfaces = (name for hop in hops for name in hop)
        command = [sys.executable, "-S", "-I", str(_PROGRAM), str(seed), str(largest_bytes), *interfaces]
        with linux.in_network(namespace):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert process.stdin
        assert process.stdout
        self.pid = process.pid
        self._process = process
        self._hops = range(len(hops))
        self._commands, self._answers = process.stdin, process.stdout
        os.set_blocking(self._commands.fileno(), False)
        self._poll = select.poll()
        self._poll.register(self._answers, select.POLLIN)
        self._lock = threading.Lock()
        self._unanswered = 1
        self._partial = b""
        self._failure: str | None = None
        self._last = WireReport(method="relay")

    def start(self) -> None:
        if not self._wait(_START_S):
            raise RunError(self._failure or f"the relay did not start within {_START_S:g} s")

    def set(self, hop: int, impairment: Impairment) -> None:
        self._command(f"set {self._hops[hop]} {impairment.delay_s} {impairment.jitter_s} {impairment.loss}")

    def begin(self) -> None:
        self._command("begin")

    def check(self) -> None:
        if self._process.poll() is not None:
            raise RunError(f"no packet crosses the delayed links: {self.report().failure}")

    def report(self) -> WireReport:
        with self._lock:
            self._send("report")
            stalled = None if self._wait(_REPORT_S) else f"the relay stalled: no answer within {_REPORT_S:g} s"
            return self._last.model_copy(update={"failure": self._failure or stalled})

    def close(self) -> None:
        with self._lock:
            # It ends sooner by itself than when it is killed, since it closes its sockets side by side.
            self._commands.close()
            if not self._unanswered:
                self._poll.poll(_STOP_S * 1000)
            self._process.kill()
            self._process.wait()
            self._answers.close()

    def _command(self, line: str) -> None:
        with self._lock:
            keeping_up = self._wait(0)
            self._send(line)
            if keeping_up:
                self._wait(_COMMAND_S)

    def _send(self, line: str) -> None:
        try:
            os.write(self._commands.fileno(), f"{line}\n".encode())
        except BlockingIOError:
            self._failure = self._failure or "the relay stalled, and missed a change of its settings"
        except BrokenPipeError:
            pass  # `_wait` finds out why
        self._unanswered += 1

    def _wait(self, limit_s: float) -> bool:
        """Wait for answers, and return whether every line has had one."""
        deadline = time.monotonic() + limit_s
        while self._unanswered and not self._failure:
            if not self._poll.poll(max(deadline - time.monotonic(), 0) * 1000):
                break
            if not (data := os.read(self._answers.fileno(), 65536)):
                status = self._process.wait()
                cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
                self._failure = f"the relay died: it {cause}"
            *lines, self._partial = (self._partial + data).split(b"\n")
            for line in lines:
                self._take(line.decode())
        return not self._unanswered

    def _take(self, line: str) -> None:
        kind, _, rest = line.partition(" ")
        if kind == "error":
            self._failure = f"the relay died: {rest}"
            return
        if kind == "report":
            figures = dict(item.split("=") for item in rest.split())
            self._last = WireReport.model_validate({"method": "relay", **figures})
        self._unanswered -= 1
