"""Demote flows packet by packet, with an nftables table for one interface.

Each threshold has a set of flows, whose elements count bytes and expire when idle. In nft's words, with a
rule pair for each threshold, in rising order:

    oif PORT tcp ip length >  256 update @sent0 { FLOW quota over THRESHOLD } meta priority set CLASS
    oif PORT tcp ip length <= 256 FLOW @sent0 meta priority set CLASS

Only data enters a flow in a set, so one of ACKs or "ready" messages never sinks. The second rule keeps the
short packets of a flow that has sunk from overtaking its long ones.
"""

import socket
import struct
from collections.abc import Sequence

from testbed.core.errors import RunError
from testbed.queues.tc import netlink
from testbed.queues.tc.htb import leaf_class
from testbed.queues.tc.netlink import Message, Netlink, attribute, attributes, each_attribute
from testbed.queues.tc.sniffer import BULK_BYTES

# The numbers are those of linux/netfilter/nf_tables.h.
_NETLINK_NETFILTER, _NFTABLES, _BATCH_BEGIN, _BATCH_END = 12, 10, 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE, _GET_RULE, _NEW_SET = 0, 2, 3, 6, 7, 9
_POSTROUTING = 4
_TIMES_OUT, _UPDATED_BY_PACKETS = 0x10, 0x20
_META_PRIORITY, _META_OUTPUT, _META_PROTOCOL = 2, 5, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_EQUAL, _AT_MOST, _ABOVE = 0, 3, 4
_REGISTER = 8
_UPDATE, _OVER = 1, 1
_FLOW_BYTES, _MAX_FLOWS = 12, 65535
_ETHERNET_BYTES = 14
_CHAIN = "demote"


class Demotion(Netlink):
    """The nftables table of one interface."""

    def __init__(self, interface: str) -> None:
        self._index = socket.if_nametoindex(interface)
        self._table = attribute(1, f"testbed{self._index}")
        super().__init__(_NETLINK_NETFILTER)

    def create(self, thresholds_bytes: Sequence[int], idle_s: float) -> None:
        """Add the table, which sends a flow beyond the nth threshold to the nth leaf after the default one."""
        hook = _nest(4, _u32(1, _POSTROUTING), _u32(2, 0))
        messages = [
            self._message(_NEW_TABLE, netlink.CREATE | netlink.EXCLUSIVE),
            self._message(_NEW_CHAIN, netlink.CREATE, attribute(3, _CHAIN), hook, attribute(7, "filter")),
        ]
        for number, threshold in enumerate(thresholds_bytes):
            name = f"sent{number}"
            quota = attribute(1, "quota") + _nest(2, _u64(1, threshold), _u32(2, _OVER))
            count = _step("dynset", attribute(1, name), _u32(3, _UPDATE), _u32(4, _REGISTER), _nest(7, quota))
            look_up = _step("lookup", attribute(1, name), _u32(2, _REGISTER))
            messages += [
                self._set(name, number, max(1, round(idle_s * 1000))),
                self._rule(_ABOVE, count, leaf_class(number + 1)),
                self._rule(_AT_MOST, look_up, leaf_class(number + 1)),
            ]
        self._commit(messages)

    def delete(self) -> None:
        self._commit([self._message(_DELETE_TABLE, 0)])

    def read(self) -> tuple[int, ...]:
        """Read the thresholds back from the kernel's rules."""
        thresholds = []
        for rule in self.ask(self._message(_GET_RULE, netlink.DUMP)):
            for _, data in each_attribute(attributes(rule[4:])[4]):
                step = attributes(data)
                if step[1] == b"dynset\0":
                    quota = attributes(attributes(step[2])[7])[2]
                    thresholds.append(int.from_bytes(attributes(quota)[1]))
        return tuple(thresholds)

    def _set(self, name: str, number: int, idle_ms: int) -> Message:
        return self._message(
            _NEW_SET, netlink.CREATE,
            attribute(2, name), _u32(3, _TIMES_OUT | _UPDATED_BY_PACKETS), _u32(5, _FLOW_BYTES),
            _nest(9, _u32(1, _MAX_FLOWS)), _u32(10, number), _u64(11, idle_ms),
            _u32(12, 4 * idle_ms),  # collect often, as a flow's expired elements pile up in one hash chain
        )  # fmt: skip

    def _rule(self, length_test: int, is_over: bytes, target: int) -> Message:
        steps = (
            _load_meta(_META_OUTPUT),
            _compare(_EQUAL, struct.pack("I", self._index)),
            _load_meta(_META_PROTOCOL),
            _compare(_EQUAL, bytes([socket.IPPROTO_TCP])),
            _load(_REGISTER, _NETWORK_HEADER, offset=2, size=2),
            _compare(length_test, struct.pack("!H", BULK_BYTES - _ETHERNET_BYTES)),
            _load(_REGISTER, _NETWORK_HEADER, offset=12, size=8),
            _load(_REGISTER + 2, _TRANSPORT_HEADER, offset=0, size=4),
            is_over,
            _step("immediate", _u32(1, _REGISTER), _nest(2, attribute(1, struct.pack("I", target)))),
            _step("meta", _u32(2, _META_PRIORITY), _u32(3, _REGISTER)),
        )
        return self._message(_NEW_RULE, netlink.CREATE | netlink.APPEND, attribute(2, _CHAIN), _nest(4, *steps))

    def _message(self, kind: int, flags: int, *parts: bytes) -> Message:
        body = b"".join([struct.pack("B3x", socket.AF_INET), self._table, *parts])
        return Message(_NFTABLES << 8 | kind, flags, body)

    def _commit(self, messages: Sequence[Message]) -> None:
        """Send messages as one batch. Errors arrive ahead of the one acknowledgement that is asked for."""
        *others, last = messages
        subsystem = struct.pack("!2xH", _NFTABLES)
        batch = [Message(_BATCH_BEGIN, 0, subsystem), *others, last._replace(flags=last.flags | netlink.ACK)]
        try:
            self.ask(*batch, Message(_BATCH_END, 0, subsystem))
        except OSError as error:
            raise RunError(f"the kernel refused an nftables table: {error.strerror or error}") from error


def _u32(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!I", min(value, 2**32 - 1)))


def _u64(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!Q", value))


def _nest(kind: int, *parts: bytes) -> bytes:
    return attribute(kind | netlink.NESTED, b"".join(parts))


def _step(name: str, *parts: bytes) -> bytes:
    return _nest(1, attribute(1, name), _nest(2, *parts))


def _load_meta(key: int) -> bytes:
    return _step("meta", _u32(1, _REGISTER), _u32(2, key))


def _load(register: int, header: int, *, offset: int, size: int) -> bytes:
    return _step("payload", _u32(1, register), _u32(2, header), _u32(3, offset), _u32(4, size))


def _compare(test: int, value: bytes) -> bytes:
    return _step("cmp", _u32(1, _REGISTER), _u32(2, test), _nest(3, attribute(1, value)))
