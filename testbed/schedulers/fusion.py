"""Wait-free backpropagation on single tensors, and the ways of fusing them: MG-WFBP, ASC-WFBP and a search.

Each decides which tensors share an all-reduce, and which all-reduces run at once. Throughout this file, tensors are
counted in the order in which their gradients are ready.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from testbed.core.actions import Action
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import merge
from testbed.schema.costs import CostCurve

EXACT_TENSORS = 32
"""Up to this many tensors, the search keeps every state that could still win."""
_STATES_KEPT = 4
_MOST_CUTS = 1024
_TIE_S = 1e-9
_WORTH_SHARING = 0.99


class Group(NamedTuple):
    """Tensors that share one all-reduce."""

    stop: int
    """The group holds the tensors from the last group's stop up to this one."""
    together: bool = False
    """Whether the group may start while the one before it is in flight."""


class FusionPlan(Plan):
    """A plan in which each bucket is one group."""

    together: tuple[bool, ...]
    """Whether each group, in the order of readiness, may start while the one before it is in flight."""


class Wfbp(Scheduler):
    """Sends each group when it is ready and its lane is free. The next forward pass waits for all.

    Its own groups are single tensors. The subclasses differ only in their `groupings`.
    """

    own_buckets = True

    @classmethod
    def groupings(cls, ready_s: Sequence[float], sizes: Sequence[int], curve: CostCurve) -> list[list[Group]]:
        """The candidates, given when each tensor is ready, its size, and what all-reduces cost."""
        return [[Group(stop) for stop in range(1, len(sizes) + 1)]]

    @classmethod
    def candidates(cls, context: PlanContext, settings: Any) -> list[Plan]:
        tensors = context.layers[::-1]
        ready_s = list(itertools.accumulate(context.slowest * each.backward_ms / 1000 for each in tensors))
        found = cls.groupings(ready_s, [each.bytes for each in tensors], context.curves[0])
        return [cls._plan(context, groups) for groups in dict.fromkeys(map(tuple, found))]

    @classmethod
    def _plan(cls, context: PlanContext, groups: Sequence[Group]) -> Plan:
        count, together = len(context.layers), [group.together for group in groups]
        buckets = merge(context.layers, [*(count - group.stop for group in reversed(groups)), count])
        lanes, startup_ms = (context.workers,) * (1 + any(together)), 1000 * context.curves[0].startup_s
        chosen = {"startup_ms": startup_ms, "simultaneous": sum(together)} if cls.knows else {}
        return FusionPlan.of(cls, context, buckets=buckets, lanes=lanes, chosen=chosen, together=together)

    def __init__(self, plan: FusionPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._together = plan.together[::-1]
        self._lane = [changes % 2 for changes in itertools.accumulate(map(int, plan.together))][::-1]
        self._last: dict[int, str] = {}

    def lane_of(self, bucket: int) -> int:
        return self._lane[bucket]

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        lane = self.lane_of(bucket)
        after = tuple(name for own, name in self._last.items() if own == lane or not self._together[bucket])
        transfer = self.all_reduce(iteration, bucket, lane, after)
        self._last[lane] = transfer.name
        yield transfer
        if bucket == 0:
            last, self._last = self._last, {}
            yield self.update(iteration, range(len(self.buckets)), tuple(last.values()))


class _Fusing(Wfbp):
    knows = ("layer sizes", "layer times")

    @classmethod
    def links_to_probe(cls, settings: Any) -> int:
        return 1


class MgWfbp(_Fusing):
    """MG-WFBP: it waits for the next tensor if that takes less time than another start-up."""

    @classmethod
    def groupings(cls, ready_s: Sequence[float], sizes: Sequence[int], curve: CostCurve) -> list[list[Group]]:
        return [merged_greedily(ready_s, sizes, curve, curve.startup_s)]


class AscWfbp(_Fusing):
    """ASC-WFBP: it fuses only what is ready anyway, and runs two groups at once where that pays."""

    @classmethod
    def groupings(cls, ready_s: Sequence[float], sizes: Sequence[int], curve: CostCurve) -> list[list[Group]]:
        return [simultaneous(merged_greedily(ready_s, sizes, curve, 0.0), sizes, curve)]


class FusionOptimal(_Fusing):
    """Searches all groupings. The search treats two lanes simply, so the simulator has the last word."""

    @classmethod
    def groupings(cls, ready_s: Sequence[float], sizes: Sequence[int], curve: CostCurve) -> list[list[Group]]:
        searched = [fastest(ready_s, sizes, curve, lanes) for lanes in (2, 1)]
        return [*searched, *MgWfbp.groupings(ready_s, sizes, curve), *AscWfbp.groupings(ready_s, sizes, curve)]


def merged_greedily(
    ready_s: Sequence[float], sizes: Sequence[int], curve: CostCurve, patience_s: float
) -> list[Group]:
    """A tensor joins the open group if it is ready within `patience_s` of when that group could start."""
    groups, end_s, held = [], 0.0, 0
    for index, size in enumerate(sizes):
        held, start_s = held + size, max(end_s, ready_s[index])
        if index + 1 == len(sizes) or ready_s[index + 1] >= start_s + patience_s:
            groups.append(Group(index + 1))
            end_s, held = start_s + curve.alone(held), 0
    return groups


def simultaneous(groups: Sequence[Group], sizes: Sequence[int], curve: CostCurve) -> list[Group]:
    """Let each group run beside the one before, if two at once of the smaller's size beat two in sequence."""
    held = [sum(sizes[start:stop]) for start, stop in itertools.pairwise([0, *(group.stop for group in groups)])]
    smaller = map(min, itertools.pairwise(held))
    worth = [False, *(curve.pair(size) < _WORTH_SHARING * 2 * curve.alone(size) for size in smaller)]
    return [Group(group.stop, together) for group, together in zip(groups, worth, strict=True)]


def fastest(ready_s: Sequence[float], sizes: Sequence[int], curve: CostCurve, lanes: int) -> list[Group]:
    """The grouping that ends first, by dynamic programming.

    A state is a number of tensors sent, and the times at which both lanes fall free. A group that runs beside the
    one before ends after it by at least the time that its bytes take, as no link is faster than a full one.
    """
    import numpy as np  # `predict` need not wait for it under any other policy

    count, sent = len(sizes), np.cumsum([0, *sizes], dtype=np.float64)
    cuts = sorted({-(-step * count // _MOST_CUTS) for step in range(1, _MOST_CUTS + 1)})
    knots = [0.0, *curve.bytes, max(sent[-1], 2.0 * curve.bytes[-1])]
    alone_at, pair_at = np.array([curve.alone(size) for size in knots]), np.array([*map(curve.pair, knots)])
    stops, earlier, last = np.zeros(1, int), np.zeros(1), np.zeros(1)
    history = [(0, Group(0))]
    for stop, following in zip(cuts, [*cuts[1:], count], strict=True):
        size, now_s = sent[stop] - sent[stops], ready_s[stop - 1]
        alone = np.interp(size, knots, alone_at)
        ends = np.maximum(last, now_s) + alone
        together = np.zeros(len(ends), bool)
        if lanes > 1:
            added = np.maximum(np.interp(size, knots, pair_at) - alone, size * curve.seconds_per_byte)
            beside = np.maximum(np.maximum(earlier, now_s) + alone, last + added)
            together = (beside < ends - _TIE_S) & (stops > 0)
            ends = np.where(together, beside, ends)
        ends += _TIE_S  # of equal plans, the one with the fewest messages
        kept = np.array([ends.argmin()])
        if lanes > 1:  # a later end can still win, if it frees the other lane sooner
            free = np.maximum(last, ready_s[following - 1])
            rivals = np.flatnonzero(free < free[kept[0]])
            rivals = rivals[ends[rivals].argsort(kind="stable")]
            sooner = free[rivals] < np.minimum.accumulate(np.append(np.inf, free[rivals]))[:-1]
            kept = np.append(kept, rivals[sooner])[: None if count <= EXACT_TENSORS else _STATES_KEPT]
        best = len(history)
        history += [(int(state), Group(stop, bool(together[state]))) for state in kept]
        stops, earlier = np.append(stops, [stop] * len(kept)), np.append(earlier, last[kept])
        last = np.append(last, ends[kept])
    groups = []
    while best:
        best, group = history[best]
        groups.append(group)
    return groups[::-1]
