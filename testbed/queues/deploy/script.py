"""A queue as plain tc commands. They are the very requests that would go to the kernel, put into words."""

import shlex
import socket
import struct

from testbed.queues.base import FlowInfo, Queue
from testbed.queues.deploy.split import TRAINING, Sharing, Split
from testbed.queues.tc import htb, options
from testbed.queues.tc.htb import DEFAULT_LEAF, Htb
from testbed.queues.tc.netlink import ROOT, Entry, Tc, Verb, attributes
from testbed.queues.tc.options import HtbClass
from testbed.schema.queue_tree import Shaper
from testbed.schema.scaling import Scaling

_WORDS = {
    "bfifo": "limit {limit}",
    "prio": "bands {bands} priomap" + " 0" * 16,
    "sfq": "quantum {quantum} limit {limit} divisor {divisor} flows {flows} depth {depth}",
    "fq": "limit {limit} flow_limit {flow_limit} quantum {quantum} initial_quantum {initial_quantum} nopacing "
    "maxrate {max_bytes_per_s}bps refill_delay {refill_delay_us}us",
    "fq_codel": "limit {limit} target {target_us}us interval {interval_us}us memory_limit {memory_bytes}",
    "cake": "unlimited besteffort flows rtt {rtt_us}us memlimit {memory_bytes} no-split-gso",
}


def commands(queue: Queue, shaper: Shaper, interface: str, jobs: int, sharing: Sharing | None = None) -> list[str]:
    """Write the commands for a queue that needs no watcher and no nftables.

    The first command fails if the interface has somebody else's qdisc.
    """
    transcript = _Transcript(interface)
    if sharing:
        shaper = Split(transcript, sharing.selection).create(shaper, sharing.others_share, watches=False)
    tree = Htb(transcript, TRAINING if sharing else ROOT)
    tree.create(shaper, queue.qdisc(shaper, Scaling()))
    tree.update(shaper, [DEFAULT_LEAF], queue.leaves((), FlowInfo(jobs=jobs)))
    return transcript.lines


class _Transcript(Tc):
    """Notes each request as a command. It opens no socket, so the interface may be another machine's."""

    def __init__(self, interface: str) -> None:
        self._device = shlex.quote(interface)
        self.lines: list[str] = []

    def put(self, verb: Verb, entry: Entry) -> None:
        thing, kind, handle, parent, data, info, _ = entry
        under = "root" if parent == ROOT else f"parent {_handle(parent)}"
        if thing == "filter":
            words = f"handle ::{handle & 0xFFF:x} {_filter(data, info)}"
        elif thing == "class":
            words = f"classid {_handle(handle)} htb {_class(HtbClass.decode(data))}"
        else:
            words = f"handle {_handle(handle)} {kind} {_qdisc(kind, data)}"
        self.lines.append(f"tc {thing} {verb} dev {self._device} {under} {words}")


def _handle(handle: int) -> str:
    major, minor = divmod(handle, 2**16)
    return f"{major:x}:{minor:x}" if minor else f"{major:x}:"


def _qdisc(kind: str, data: bytes) -> str:
    if kind == "htb":
        (settings,) = attributes(data).values()
        return f"default {struct.unpack_from('8xI', settings)[0]:x}"
    return _WORDS[kind].format_map(options.decode(kind, data).options)


def _class(own: HtbClass) -> str:
    return (
        f"rate {8 * own.bytes_per_s}bit burst {own.burst_bytes} ceil {8 * own.ceiling_bytes_per_s}bit "
        f"cburst {own.ceiling_burst_bytes} quantum {own.quantum_bytes} prio {own.level}"
    )


def _filter(data: bytes, info: int) -> str:
    found = htb.decode(data)
    assert found is not None
    keys, target = found
    matches = " ".join(f"match u32 {key.value:#010x} {key.mask:#010x} at {key.offset}" for key in keys)
    protocol = "ip" if socket.ntohs(info & 0xFFFF) == 0x0800 else "all"
    return f"protocol {protocol} prio {info >> 16} u32 {matches} flowid {_handle(target)}"
