"""Encodes and decodes the options of qdiscs and classes, in the layouts of linux/pkt_sched.h."""

import struct
from typing import NamedTuple

from testbed.queues.tc.netlink import attribute, attributes, number
from testbed.schema.queue_tree import Qdisc

_STRUCTS = {
    "bfifo": ("I", ("limit",)),
    "prio": ("i16x", ("bands",)),  # a map of zeros sends what no filter takes to the first band
    "sfq": ("I4xIIII48x", ("quantum", "limit", "divisor", "flows", "depth")),
}
_ATTRIBUTES: dict[str, dict[str, int]] = {
    "drr": {},
    "fq": {
        "limit": 1,
        "flow_limit": 2,
        "quantum": 3,
        "initial_quantum": 4,
        "pacing": 5,
        "max_bytes_per_s": 7,
        "refill_delay_us": 9,
    },
    "fq_codel": {"target_us": 1, "limit": 2, "interval_us": 3, "memory_bytes": 9},
    "cake": {
        "bytes_per_s": 2,
        "diffserv_mode": 3,
        "flow_mode": 5,
        "rtt_us": 7,
        "target_us": 8,
        "memory_bytes": 10,
        "split_gso": 17,
    },
}
_WIDE = {"bytes_per_s"}
_CODEL_TICK_US = 2

_HTB_PARAMETERS, _HTB_INIT, _HTB_RATE, _HTB_CEILING = 1, 2, 6, 7
_HTB_CLASS = struct.Struct("xB6xI xB6xI III4xI")
_HTB_VERSION, _ETHERNET = 3, 1
_TICK_S = 64e-9
_DRR_QUANTUM = 1
MAX_U32 = 2**32 - 1


def encode(qdisc: Qdisc) -> bytes:
    if qdisc.kind in _STRUCTS:
        layout, names = _STRUCTS[qdisc.kind]
        return struct.pack(layout, *(min(qdisc.options[name], MAX_U32) for name in names))
    data = b""
    for name, value in qdisc.options.items():
        packed = struct.pack("Q", value) if name in _WIDE else struct.pack("I", min(value, MAX_U32))
        data += attribute(_ATTRIBUTES[qdisc.kind][name], packed)
    return data


def decode(kind: str, data: bytes) -> Qdisc:
    if kind in _STRUCTS:
        layout, names = _STRUCTS[kind]
        return Qdisc(kind=kind, options=dict(zip(names, struct.unpack_from(layout, data), strict=True)))
    found, known = attributes(data), _ATTRIBUTES.get(kind, {})
    return Qdisc(kind=kind, options={name: number(found[at]) for name, at in known.items() if at in found})


def same(asked: Qdisc | None, found: Qdisc | None) -> bool:
    """Tell whether two qdiscs are the same, but for the kernel's rounding of times."""
    if asked is None or found is None:
        return asked is found
    return (asked.kind, asked.options.keys()) == (found.kind, found.options.keys()) and all(
        abs(min(value, MAX_U32) - found.options[name]) <= (_CODEL_TICK_US if name.endswith("_us") else 0)
        for name, value in asked.options.items()
    )


class HtbClass(NamedTuple):
    bytes_per_s: int
    burst_bytes: int
    ceiling_bytes_per_s: int
    ceiling_burst_bytes: int
    quantum_bytes: int
    level: int

    def encode(self) -> bytes:
        rate, ceiling = self.bytes_per_s, self.ceiling_bytes_per_s
        parameters = _HTB_CLASS.pack(
            _ETHERNET, min(rate, MAX_U32), _ETHERNET, min(ceiling, MAX_U32),
            _ticks(self.burst_bytes, rate), _ticks(self.ceiling_burst_bytes, ceiling),
            self.quantum_bytes, self.level,
        )  # fmt: skip
        wide = attribute(_HTB_RATE, struct.pack("Q", rate)) + attribute(_HTB_CEILING, struct.pack("Q", ceiling))
        return attribute(_HTB_PARAMETERS, parameters) + wide

    @classmethod
    def decode(cls, data: bytes) -> "HtbClass":
        found = attributes(data)
        _, rate, _, ceiling, ticks, ceiling_ticks, quantum, level = _HTB_CLASS.unpack(found[_HTB_PARAMETERS])
        rate = number(found.get(_HTB_RATE, b"")) or rate
        ceiling = number(found.get(_HTB_CEILING, b"")) or ceiling
        burst, ceiling_burst = round(ticks * _TICK_S * rate), round(ceiling_ticks * _TICK_S * ceiling)
        return cls(rate, burst, ceiling, ceiling_burst, quantum, level)


def htb_root(default_minor: int, rate_to_quantum: int = 10) -> bytes:
    return attribute(_HTB_INIT, struct.pack("III8x", _HTB_VERSION, rate_to_quantum, default_minor))


def drr_class(quantum_bytes: int) -> bytes:
    return attribute(_DRR_QUANTUM, struct.pack("I", quantum_bytes))


def drr_quantum(data: bytes) -> int:
    return number(attributes(data)[_DRR_QUANTUM])


def _ticks(size_bytes: int, bytes_per_s: int) -> int:
    return min(round(size_bytes / bytes_per_s / _TICK_S), MAX_U32)
