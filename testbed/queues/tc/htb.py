"""Sets and reads back the kernel's tree for one port.

An HTB class shapes the port. The leaves are its children, or the classes of a prio or drr qdisc under it, and each
has a byte-limited FIFO. Any other qdisc under it is the only leaf. u32 filters send a flow, a mark or a job to its
leaf. Reading a tree needs no privilege.
"""

import fcntl
import itertools
import socket
import struct
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from testbed.core.errors import RunError
from testbed.queues.base import LEVELS, FlowInfo, Queue, tos_of
from testbed.queues.tc import options
from testbed.queues.tc.marking import Markers
from testbed.queues.tc.netlink import ROOT, Entry, Tc, Traffic, Verb, attribute, attributes
from testbed.queues.tc.options import HtbClass
from testbed.schema.queue_tree import QUANTUM_BYTES, Counters, Flow, Leaf, LeafState, Qdisc, Shaper, TreeState
from testbed.schema.scaling import Scaling
from testbed.topology.placement import job_byte

_QDISC, _INNER = 0x1_0000, 0x2_0000
_ROOT_CLASS = _QDISC | 1
_FIRST_LEAF = 0x10
_CLASSFUL = ("prio", "drr")
_FIRST_TABLE, _LAST_FILTER = 0x800 << 20, 0xFFF
_ETH_P_ALL, _ETH_P_IP = 0x0003, 0x0800
# Leaves borrow all that they send, so that their levels decide. They own next to no rate.
_LEAF_BYTES_PER_S = 100
# Offsets into an IPv4 header without options.
_TOS_WORD, _SOURCE, _TARGET, _PORTS = 0, 12, 16, 20
_WORD, _LAST_BYTE, _CLASS_SELECTOR = 0xFFFF_FFFF, 0xFF, 0xE0 << 16
_CLASS, _SELECTOR = 1, 5
_TERMINAL = 1
_HEAD_BYTES = _KEY_BYTES = 16
_SIOCGIFADDR = 0x8915

DEFAULT_LEAF = Leaf(flow=None, level=0)


class Key(NamedTuple):
    offset: int
    mask: int
    value: int


Selector = tuple[Key, ...]
"""The keys of one u32 filter. A packet must match every key."""

_EVERYTHING: Selector = (Key(0, 0, 0),)


def leaf_class(position: int) -> int:
    """The handle of one of HTB's own leaves."""
    return _QDISC | _FIRST_LEAF + position


class Htb:
    """The tree of one interface, in the network namespace of the thread that made this."""

    def __init__(self, interface: str | Tc, parent: int = ROOT) -> None:
        """The tree hangs from `parent`, which is the interface itself or a class of another qdisc."""
        self._tc = Tc(interface) if isinstance(interface, str) else interface
        self._parent = parent
        self.qdisc: Qdisc | None = None
        """The qdisc that was put under the shaper, if any."""
        self._filters: dict[Selector, tuple[int, int]] = {}
        self._markers = Markers(self._tc)

    def close(self) -> None:
        self._tc.close()

    def create(self, shaper: Shaper, qdisc: Qdisc | None = None) -> None:
        """Add the root and the default class, without which traffic would leave unshaped."""
        self.qdisc, self._filters, self._markers = qdisc, {}, Markers(self._tc)
        self._tc.put("add", Entry("qdisc", "htb", _QDISC, self._parent, options.htb_root(_FIRST_LEAF)))
        try:
            self._put_shaper("add", shaper)
            if qdisc:
                self._put_qdisc("add", shaper, qdisc, _INNER, leaf_class(0))
            self.update(shaper, (), (DEFAULT_LEAF,))
            if self._kind == "drr":  # it has no default class, and drops what no filter takes
                self._put_filter("add", _EVERYTHING, _LAST_FILTER, self._class(0))
        except BaseException:
            self.delete()
            raise

    def update(self, shaper: Shaper, old: Sequence[Leaf], new: Sequence[Leaf]) -> None:
        """Add or remove leaves at the end, and change the others. A new level applies once its leaf has emptied."""
        wanted = {selector for leaf in new for selector in selectors(leaf)}
        for selector in self._filters.keys() - wanted:
            number, _ = self._filters.pop(selector)
            self._tc.delete("filter", _FIRST_TABLE | number, self._sorter, info=self._priority_and_protocol)
        used = {number for number, _ in self._filters.values()}
        unused = (number for number in itertools.count(1) if number not in used)
        for position, leaf in enumerate(new):
            added = position >= len(old)
            if added or (old[position].level, old[position].weight) != (leaf.level, leaf.weight):
                self._put_class("add" if added else "change", shaper, position, leaf)
            if added:
                self._put_fifo("add", shaper, position)
            for selector in selectors(leaf):
                number, target = self._filters.get(selector) or (next(unused), 0)
                if target != self._class(position):
                    self._put_filter("change" if target else "add", selector, number, self._class(position))
                    self._filters[selector] = number, self._class(position)
        for position in range(len(new), len(old)):
            self._markers.retire(self._holder(position))
            self._tc.delete("class", self._class(position), 0)

    def reshape(self, shaper: Shaper, qdisc: Qdisc | None, leaves: Sequence[Leaf]) -> None:
        """Change the rate and the buffers in place, which keeps the packets and the counters."""
        self._put_shaper("change", shaper)
        if qdisc and qdisc != self.qdisc and qdisc.kind != "sfq":  # the kernel cannot change an sfq
            self._put_qdisc("change", shaper, qdisc, _INNER, leaf_class(0))
            self.qdisc = qdisc
        for position, leaf in enumerate(leaves):
            self._put_class("change", shaper, position, leaf)
            self._put_fifo("change", shaper, position)

    def delete(self) -> None:
        self._tc.delete("qdisc", _QDISC, self._parent)

    def backlog_bytes(self, position: int | None = None) -> int:
        """The bytes that wait in one leaf, or in the whole tree."""
        return self._tc.qdisc(_QDISC if position is None else self._holder(position)).backlog_bytes

    def traffic(self, leaves: int) -> list[Traffic]:
        """The counters of so many of HTB's own leaves, all read at once."""
        found = self._tc.traffic(_QDISC)
        try:
            return [found[leaf_class(position)] for position in range(leaves)]
        except KeyError:
            raise RunError("something removed the HTB tree of a port") from None

    def count(self) -> Counters:
        """Read only the counters, which is much quicker than `read`. The default class counts as unranked."""
        default = self._tc.qdisc(self._holder(0))
        return Counters(sent_bytes=self._tc.qdisc(_QDISC).sent_bytes, unranked_bytes=default.sent_bytes)

    def read(self) -> TreeState:
        # Before the leaves, so that they never seem to have sent less than the port.
        root = self._tc.qdisc(_QDISC)
        classes = {item.handle: HtbClass.decode(item.options) for item in self._tc.entries("class", _QDISC)}
        shaper = classes.pop(_ROOT_CLASS)
        inner = self._tc.qdisc(_INNER) if self.qdisc else None
        if self._kind == "prio":
            turns = [(band, QUANTUM_BYTES) for band, _ in enumerate(self._tc.entries("class", _INNER))]
        elif self._kind == "drr":
            turns = [(0, options.drr_quantum(item.options)) for item in sorted(self._tc.entries("class", _INNER))]
        else:
            turns = [(leaf.level, leaf.quantum_bytes) for _, leaf in sorted(classes.items())]
        leaves = tuple(self._read_leaves(turns))
        return TreeState(
            rate_bps=min(shaper.bytes_per_s, *(leaf.ceiling_bytes_per_s for leaf in classes.values())) * 8,
            burst_bytes=shaper.burst_bytes,
            quantum_bytes=shaper.quantum_bytes,
            sent_bytes=root.sent_bytes,
            sent_packets=root.sent_packets,
            # The root hears of an inner qdisc's drops too, but may do so late.
            drops=max(root.drops, inner.drops if inner else 0),
            ecn_marks=self._markers.retired_marks + sum(leaf.ecn_marks for leaf in leaves),
            leaves=leaves,
            unranked_bytes=leaves[0].sent_bytes,
            qdisc=options.decode(inner.kind, inner.options) if inner else None,
        )

    def _read_leaves(self, turns: Sequence[tuple[int, int]]) -> Iterator[LeafState]:
        selectors: defaultdict[int, list[Selector]] = defaultdict(list)
        for item in self._tc.entries("filter", self._sorter):
            if found := decode(item.options):
                selectors[found[1]].append(found[0])
        for position, (level, quantum_bytes) in enumerate(turns):
            takes, holder = selected(selectors[self._class(position)]), self._tc.qdisc(self._holder(position))
            limit = options.decode("bfifo", holder.options).options["limit"] if holder.kind == "bfifo" else 0
            marking = self._markers.read(self._holder(position), holder)
            yield LeafState(
                flow=takes.flow,
                mark=takes.mark,
                job=takes.job,
                level=level,
                weight=quantum_bytes / QUANTUM_BYTES,
                buffer_bytes=limit,
                sent_bytes=holder.sent_bytes,
                drops=holder.drops,
                ecn_bytes=marking.threshold_bytes,
                ecn_marks=marking.marks,
            )

    @property
    def has_fifos(self) -> bool:
        return self._kind in ("htb", *_CLASSFUL)

    @property
    def _kind(self) -> str:
        return self.qdisc.kind if self.qdisc else "htb"

    @property
    def _sorter(self) -> int:
        """The qdisc that has the filters."""
        return _INNER if self._kind in _CLASSFUL else _QDISC

    @property
    def _priority_and_protocol(self) -> int:
        return 1 << 16 | socket.htons(_ETH_P_ALL if self._kind == "drr" else _ETH_P_IP)

    def _class(self, position: int) -> int:
        return _INNER | position + 1 if self._kind in _CLASSFUL else leaf_class(position)

    def _holder(self, position: int) -> int:
        """The qdisc in which a leaf's packets wait."""
        return (_FIRST_LEAF + position) << 16 if self.has_fifos else _INNER

    def _put_shaper(self, verb: Verb, shaper: Shaper) -> None:
        rate, burst = rate_and_burst(shaper)
        root = HtbClass(rate, burst, rate, burst, QUANTUM_BYTES, level=0)
        self._tc.put(verb, Entry("class", "htb", _ROOT_CLASS, _QDISC, root.encode()))
        if self.qdisc:
            self._tc.put(verb, _borrower(shaper, 0, DEFAULT_LEAF))

    def _put_class(self, verb: Verb, shaper: Shaper, position: int, leaf: Leaf) -> None:
        if self._kind == "htb":
            self._tc.put(verb, _borrower(shaper, position, leaf))
        elif self._kind == "drr":
            turn = options.drr_class(quantum(leaf))
            self._tc.put(verb, Entry("class", "drr", self._class(position), _INNER, turn))

    def _put_fifo(self, verb: Verb, shaper: Shaper, position: int) -> None:
        if self.has_fifos:
            fifo = Qdisc(kind="bfifo", options={"limit": shaper.buffer_bytes})
            self._put_qdisc(verb, shaper, fifo, self._holder(position), self._class(position))

    def _put_qdisc(self, verb: Verb, shaper: Shaper, qdisc: Qdisc, handle: int, parent: int) -> None:
        if qdisc.kind not in _CLASSFUL:
            parent = self._markers.put(verb, shaper.ecn_bytes, handle, parent)
        self._tc.put(verb, Entry("qdisc", qdisc.kind, handle, parent, options.encode(qdisc)))

    def _put_filter(self, verb: Verb, selector: Selector, number: int, target: int) -> None:
        handle, info = _FIRST_TABLE | number, self._priority_and_protocol
        self._tc.put(verb, Entry("filter", "u32", handle, self._sorter, encode(selector, target), info))


@contextmanager
def open_htb(interface: str) -> Iterator[Htb]:
    with closing(Htb(interface)) as htb:
        yield htb


def is_ours(entries: Iterable[Entry]) -> bool:
    """Tell whether these entries make a tree that this module built."""
    return any(
        (entry.thing, entry.kind, entry.handle) == ("class", "htb", leaf_class(0))
        and HtbClass.decode(entry.options).bytes_per_s == _LEAF_BYTES_PER_S
        for entry in entries
    )


def quantum(leaf: Leaf) -> int:
    return round(leaf.weight * QUANTUM_BYTES)


def _borrower(shaper: Shaper, position: int, leaf: Leaf) -> Entry:
    rate, burst = rate_and_burst(shaper)
    own = HtbClass(_LEAF_BYTES_PER_S, 1, rate, 2 * burst, quantum(leaf), leaf.level)
    return Entry("class", "htb", leaf_class(position), _ROOT_CLASS, own.encode())


def rate_and_burst(shaper: Shaper) -> tuple[int, int]:
    bytes_per_s = max(1, round(shaper.rate_bps / 8))
    return bytes_per_s, round(max(bytes_per_s * shaper.burst_s, shaper.burst_packets * shaper.packet_bytes))


def selectors(leaf: Leaf) -> list[Selector]:
    """Return the filters that send a leaf its flow, its mark or its job."""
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
    """Return the leaf that has exactly these selectors, or else one that takes nothing. Its level is left at 0."""
    candidates = [Leaf(flow=None, level=0, mark=mark) for mark in range(LEVELS)]
    for keys in found:
        if len(keys) == 3:
            headers = struct.pack("!III", *(key.value for key in keys))
            candidates.append(Leaf(flow=Flow.unpacked(*struct.unpack("!4s4sHH", headers)), level=0))
        elif keys and keys[0].mask == _LAST_BYTE:
            candidates.append(Leaf(flow=None, level=0, job=keys[0].value - job_byte(0)))
    return next((leaf for leaf in reversed(candidates) if set(selectors(leaf)) == set(found)), DEFAULT_LEAF)


def encode(selector: Selector, target: int) -> bytes:
    keys = b"".join(struct.pack("!II", key.mask, key.value) + struct.pack("i4x", key.offset) for key in selector)
    head = struct.pack("BxB13x", _TERMINAL, len(selector))
    return attribute(_CLASS, struct.pack("I", target)) + attribute(_SELECTOR, head + keys)


def decode(data: bytes) -> tuple[Selector, int] | None:
    """Return a filter's selector and target class, or None for the entries that describe hash tables."""
    found = attributes(data)
    if not found.keys() >= {_CLASS, _SELECTOR}:
        return None
    keys = found[_SELECTOR]
    selector = tuple(
        Key(struct.unpack_from("i", keys, at + 8)[0], *struct.unpack_from("!II", keys, at))
        for at in range(_HEAD_BYTES, len(keys), _KEY_BYTES)
    )
    return selector, struct.unpack("I", found[_CLASS])[0]


def interface_with(addresses: Container[str]) -> str:
    """Name the interface whose first IPv4 address is among these, or else return an empty name."""
    with socket.socket() as asking:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(asking, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                own = socket.inet_ntoa(reply[20:24])
                if own in addresses or (own == "127.0.0.1" and "127.0.1.1" in addresses):
                    return name
    return ""


def is_on(queue: Queue, interface: str, *, learnt: bool) -> bool:
    """Tell whether the interface runs this queue. With `learnt`, one that watches must have ranked some flows."""
    wanted = queue.qdisc(Shaper(rate_bps=1e9, buffer_bytes=2**20), Scaling())
    try:
        with open_htb(interface) as htb:
            htb.qdisc = wanted
            state = htb.read()
    except (OSError, RunError, LookupError, ValueError, TypeError, struct.error):  # it is somebody else's tree
        return False
    if wanted and (not state.qdisc or state.qdisc.kind != wanted.kind):
        return False
    if queue.watches and not learnt:
        return True
    flows = [leaf.flow for leaf in state.leaves if leaf.flow]
    if queue.remembers:  # its levels follow from a history that only its watcher knows
        return bool(flows)
    port = FlowInfo(jobs=max(1, sum(leaf.job is not None for leaf in state.leaves)))
    return bool(flows) == queue.watches and _outline(queue.leaves(flows, port)) == _outline(state.leaves)


def _outline(leaves: Sequence[Leaf]) -> list[tuple[object, ...]]:
    return [(leaf.flow, leaf.mark, leaf.job is None, leaf.level) for leaf in leaves]
