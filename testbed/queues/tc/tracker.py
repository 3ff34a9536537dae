"""Follows the flows of one port from the counters of their classes, and moves each to where its history puts it.

HTB changes a class's level only once the class is empty, which that of a busy flow never is. So classes keep their
levels, and a flow's filter moves. A class belongs to one flow until that has left and its packets have too, so
every byte is counted for the right flow. It is then free for another.

A flow that moves down stays in order. One that moves up overtakes its own waiting packets, and TCP sends those
again. So it stays where it is for as long as the others can move beneath it, and HTB's levels keep only the order
of the queue's. If it must move up and its old class is starved, TCP sends no more until that has emptied. Until
then, the flows between its two levels take turns with that class.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from testbed.queues.base import LEVELS, FlowInfo, Placement, in_quanta, job_of
from testbed.queues.history import ByHistory, History, restart
from testbed.queues.tc.htb import DEFAULT_LEAF
from testbed.queues.tc.netlink import Traffic
from testbed.queues.tc.sniffer import BULK_BYTES
from testbed.schema.queue_tree import Flow, Leaf, Shaper
from testbed.schema.scaling import Scaling

_HEADER_BYTES = 66
"""Ethernet, IPv4, and TCP with timestamps."""


@dataclass(eq=False)
class _Class:
    leaf: Leaf
    counters: Traffic = field(default_factory=Traffic)
    sent_bytes: int = 0
    """The bytes on the wire since the look before. `packets` is their number of segments."""
    packets: int = 0
    starved: bool = False
    """Whether it has sent nothing for a whole look, and has not been empty since."""

    def count(self, counters: Traffic) -> None:
        self.sent_bytes = counters.sent_bytes - self.counters.sent_bytes
        self.packets = (counters.sent_packets - self.counters.sent_packets) % 2**32
        waited = bool(self.counters.backlog_bytes and counters.backlog_bytes)
        self.starved = waited and (self.starved or not self.sent_bytes)
        self.counters = counters

    @property
    def payload_bytes(self) -> int:
        return max(0, self.sent_bytes - _HEADER_BYTES * self.packets)

    @property
    def has_data(self) -> bool:
        """Whether more than ACKs and gloo's "ready" messages left the class, or wait in it."""
        return self.sent_bytes > BULK_BYTES * self.packets or self.counters.backlog_bytes > BULK_BYTES

    def give(self, flow: Flow | None, weight: float = 1.0) -> None:
        if (self.leaf.flow, self.leaf.weight) != (flow, weight):
            self.leaf = Leaf(flow=flow, level=self.leaf.level, weight=weight)


@dataclass(eq=False)
class _Followed:
    id: int
    job: int
    history: History = field(default_factory=History)
    classes: list[_Class] = field(default_factory=list)
    """The classes that may hold its packets. New ones go to the last."""
    busy: bool = False
    """Whether it has just sent data, or has anything waiting. One short message holds up all that follows it."""

    @property
    def waits(self) -> bool:
        return any(each.counters.backlog_bytes for each in self.classes)


class Tracker:
    """The histories and the classes of one port. It is told the counters and the time, and touches no kernel."""

    def __init__(self, queue: ByHistory, scaling: Scaling, jobs: int) -> None:
        self.period_s = queue.period * scaling.slow
        """The real time between two looks."""
        self._queue, self._scaling, self._jobs = queue, scaling, jobs
        self._classes = [_Class(DEFAULT_LEAF)]
        self._followed: dict[Flow, _Followed] = {}
        self._newest: list[_Followed] = []
        self._ids = itertools.count()
        self._origin: float | None = None
        self._looked_at: float | None = None
        self._overhang_s = self._busy_s = self._late_s = 0.0
        self._shares = [0.0] * LEVELS
        """Each level's part of the bytes that the port sent last."""

    @property
    def late(self) -> float:
        """The share of the port's busy time in which a look was overdue by more than a period."""
        return self._late_s / self._busy_s if self._busy_s else 0.0

    def until_look_s(self, at: float) -> float:
        """Looks fall on whole periods of `now_s`, so every run and the simulator have them at the same times."""
        return self.period_s - (at - (self._origin or 0.0)) % self.period_s

    def begin(self, at: float) -> None:
        """The timed iterations begin at this `time.monotonic()`."""
        restart([followed.history for followed in self._followed.values()])
        self._origin, self._busy_s, self._late_s = at, 0.0, 0.0

    def look(self, at: float, flows: Sequence[Flow], counters: Sequence[Traffic], shaper: Shaper) -> list[Leaf]:
        """Take the counters of the leaves that the last look gave, and return the leaves for these flows."""
        passed_s, self._looked_at = 0.0 if self._looked_at is None else at - self._looked_at, at
        if flows and self._origin is None:
            self._origin = at
        now_s = max(0.0, at - (at if self._origin is None else self._origin)) / self._scaling.slow
        default = self._classes[0]
        waited_bytes = default.counters.backlog_bytes
        for each, counted in zip(self._classes, counters, strict=True):
            each.count(counted)
        self._record(now_s, passed_s, shaper)
        self._follow(flows, now_s, default.payload_bytes + default.counters.backlog_bytes - waited_bytes)
        places = self._places(now_s)
        self._move(self._levels([place.level for place in places]), [place.weight for place in places])
        return [each.leaf for each in self._classes]

    def _record(self, now_s: float, passed_s: float, shaper: Shaper) -> None:
        slow, thin = self._scaling.slow, self._scaling.thin
        used_s = [0.0] * LEVELS
        for each in self._classes:
            used_s[each.leaf.level] += each.sent_bytes * 8 / shaper.rate_bps
        # A packet is counted at once, but keeps the link busy for a time that can reach into the next look.
        packet_s = shaper.packet_bytes * 8 / shaper.rate_bps
        busy_s = self._overhang_s + sum(used_s)
        self._overhang_s, busy_s = min(max(0.0, busy_s - passed_s), packet_s), min(busy_s, passed_s)
        if any(used_s):
            self._shares = [used / sum(used_s) for used in used_s]
        for followed in self._followed.values():
            has_data = any(each.has_data for each in followed.classes)
            followed.busy = has_data or followed.waits
            if has_data or (followed.busy and followed.history.started_s is not None):
                sent_bytes = thin * sum(each.payload_bytes for each in followed.classes)
                followed.history.busy(sent_bytes, max(0.0, now_s - passed_s / slow), now_s)
            else:
                others_s = busy_s * sum(self._shares[followed.classes[-1].leaf.level :])
                followed.history.silent(
                    self._queue,
                    idle_s=(passed_s - busy_s) / slow,
                    others_s=others_s / slow,
                    packet_s=packet_s / slow,
                )
        if any(followed.busy for followed in self._followed.values()):
            self._busy_s += passed_s
            self._late_s += max(0.0, passed_s - 2 * self.period_s)

    def _follow(self, flows: Sequence[Flow], now_s: float, unranked_bytes: int) -> None:
        """Follow exactly these flows. What enters the default class around a flow's arrival is its start."""
        new = {
            flow: _Followed(next(self._ids), job_of(flow, self._jobs))
            for flow in flows
            if flow not in self._followed
        }
        starting, self._newest = [*self._newest, *new.values()], [*new.values()]
        if unranked_bytes > BULK_BYTES:
            for followed in starting:
                followed.history.busy(self._scaling.thin * unranked_bytes / len(starting), now_s, now_s)
        self._followed = {flow: new.get(flow) or self._followed[flow] for flow in flows}

    def _places(self, now_s: float) -> list[Placement]:
        """Each flow's level and weight, as the queue asks. The busy flows of a group split its weight."""
        flows, asked = self._followed.values(), []
        for position, followed in enumerate(flows):
            flow = FlowInfo(position, len(flows), followed.job, self._jobs, now_s=now_s, id=followed.id)
            asked.append((followed.busy, self._queue.placed(followed.history.shown(flow))))
        members = Counter((level, group) for busy, (level, group, _) in asked if busy)
        return in_quanta(
            [
                Placement(level, None, weight if group is None else weight / (members[level, group] + (not busy)))
                for busy, (level, group, weight) in asked
            ]
        )

    def _levels(self, asked: Sequence[int]) -> list[int]:
        """Each flow's level in HTB."""
        flows, least = self._followed.values(), dict[int, int]()
        for followed, level in zip(flows, asked, strict=True):
            if followed.busy:
                wish = followed.classes[-1].leaf.level if followed.waits else level
                least[level] = max(least.get(level, 0), wish)
        real = in_order(set(asked), least)
        levels = [real[level] for level in asked]
        stuck = [
            (followed, range(level, each.leaf.level))
            for followed, level in zip(flows, levels, strict=True)
            for each in followed.classes
            if each.starved
        ]
        return [
            max([level, *(span.stop for other, span in stuck if own.busy and other is not own and level in span)])
            for own, level in zip(flows, levels, strict=True)
        ]

    def _move(self, levels: Sequence[int], weights: Sequence[float]) -> None:
        for followed in self._followed.values():
            followed.classes[:-1] = [each for each in followed.classes[:-1] if each.counters.backlog_bytes]
        taken = {each for followed in self._followed.values() for each in followed.classes}
        free = [each for each in self._classes[1:] if each not in taken and not each.counters.backlog_bytes]
        given: dict[_Class, tuple[Flow, float]] = {}
        for (flow, followed), level, weight in zip(self._followed.items(), levels, weights, strict=True):
            target = next((each for each in (*followed.classes, *free) if each.leaf.level == level), None)
            if target is None:
                self._classes.append(target := _Class(Leaf(flow=None, level=level)))
            elif target in free:
                free.remove(target)
            followed.classes = [*(each for each in followed.classes if each is not target), target]
            given[target] = flow, weight
        for each in self._classes:
            each.give(*given.get(each, (None, 1.0)))


def in_order(asked: Collection[int], wishes: Mapping[int, int]) -> dict[int, int]:
    """Give each level that is asked for one of HTB's. `wishes` has the busy ones, with where each would stay.

    Busy levels keep their order, and go above their wish only if the other busy ones have no room beneath. Idle
    levels get the room that is left between them, and else share one until their flows begin to send.
    """
    # Each run of idle levels stands for one, with no wish.
    tiers = [next(run) for _, run in itertools.groupby(sorted(asked), lambda level: level in wishes and level + 1)]
    real = _stacked(tiers, wishes)
    if any(real[level] < wish for level, wish in wishes.items()):
        real = _stacked(sorted(wishes), wishes)
        # A flow that must move up anyway goes all the way, which leaves room beneath it for the next time.
        real = _stacked(real, {level: level if real[level] < wish else wish for level, wish in wishes.items()})
    for level in set(asked) - wishes.keys():
        above = max((real[busy] for busy in wishes if busy < level), default=-1)
        below = min((real[busy] for busy in wishes if busy > level), default=LEVELS)
        real[level] = max(0, min(max(level, above + 1), below - 1))
    return real


def _stacked(tiers: Collection[int], wishes: Mapping[int, int]) -> dict[int, int]:
    """Give these tiers one level each, in order: the wish, lower to make room, or higher where the levels end."""
    real, floor = {}, -1
    for number, tier in enumerate(tiers):
        floor = max(floor + 1, wishes.get(tier, 0))
        real[tier] = min(floor, LEVELS - len(tiers) + number)
    return real
