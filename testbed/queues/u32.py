"""The u32 filters that send a flow, a mark or a job to its leaf, and the same in reverse."""

import socket
import struct
from collections.abc import Collection
from typing import NamedTuple

from testbed.queues.base import LEVELS, tos_of
from testbed.queues.netlink import attribute, attributes
from testbed.queues.tree import Flow, Leaf
from testbed.spec.addresses import job_byte

# Offsets into an IPv4 header without options.
_TOS_WORD, _SOURCE, _TARGET, _PORTS = 0, 12, 16, 20
_WORD, _LAST_BYTE, _CLASS_SELECTOR = 0xFFFF_FFFF, 0xFF, 0xE0 << 16
_CLASS, _SELECTOR = 1, 5
_TERMINAL = 1
_HEAD_BYTES = _KEY_BYTES = 16


class Key(NamedTuple):
    offset: int
    mask: int
    value: int


Selector = tuple[Key, ...]
"""A packet must match every key."""

EVERYTHING: Selector = (Key(0, 0, 0),)


def selectors(leaf: Leaf) -> list[Selector]:
    if flow := leaf.flow:
        source, target = (int.from_bytes(socket.inet_aton(end)) for end in (flow.source, flow.target))
        ports = flow.source_port << 16 | flow.target_port
        return [(Key(_SOURCE, _WORD, source), Key(_TARGET, _WORD, target), Key(_PORTS, _WORD, ports))]
    if leaf.mark is not None:
        return [(Key(_TOS_WORD, _CLASS_SELECTOR, tos_of(leaf.mark) << 16),)]
    if leaf.job is not None:
        return [(Key(end, _LAST_BYTE, job_byte(leaf.job)),) for end in (_SOURCE, _TARGET)]
    return []


def selected(found: Collection[Selector]) -> Leaf:
    """The leaf that has exactly these selectors, or else one that takes nothing. Its level is left at 0."""
    nothing = Leaf(flow=None, level=0)
    candidates = [Leaf(flow=None, level=0, mark=mark) for mark in range(LEVELS)]
    for keys in found:
        if len(keys) == 3:
            headers = struct.pack("!III", *(key.value for key in keys))
            candidates.append(Leaf(flow=Flow.unpacked(*struct.unpack("!4s4sHH", headers)), level=0))
        elif keys and keys[0].mask == _LAST_BYTE:
            candidates.append(Leaf(flow=None, level=0, job=keys[0].value - job_byte(0)))
    return next((leaf for leaf in reversed(candidates) if set(selectors(leaf)) == set(found)), nothing)


def encode(selector: Selector, target: int) -> bytes:
    keys = b"".join(struct.pack("!II", key.mask, key.value) + struct.pack("i4x", key.offset) for key in selector)
    head = struct.pack("BxB13x", _TERMINAL, len(selector))
    return attribute(_CLASS, struct.pack("I", target)) + attribute(_SELECTOR, head + keys)


def decode(data: bytes) -> tuple[Selector, int] | None:
    """None for the entries that describe hash tables."""
    found = attributes(data)
    if not found.keys() >= {_CLASS, _SELECTOR}:
        return None
    keys = found[_SELECTOR]
    selector = tuple(
        Key(struct.unpack_from("i", keys, at + 8)[0], *struct.unpack_from("!II", keys, at))
        for at in range(_HEAD_BYTES, len(keys), _KEY_BYTES)
    )
    return selector, struct.unpack("I", found[_CLASS])[0]
