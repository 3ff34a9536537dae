"""Striping: any plan, with each of its all-reduces cut over several lanes at once.

Where a host limits each connection, more connections are more bandwidth, whatever is scheduled. So the rivals may
stripe, and are not beaten by connections alone. `Striped` is the control that stripes and schedules nothing.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from testbed.core.actions import Action, Hold, Slice, Transfer
from testbed.core.program import Phase
from testbed.schedulers.base import Plan, PlanContext, Scheduler, Yardstick
from testbed.schedulers.baselines import Lanes, Overlap, OverlapLanes
from testbed.schedulers.pieces import has_startup
from testbed.schedulers.priority import MORE_LANES

_LEAST_STRIPE_BYTES = 2**12
"""A smaller all-reduce takes fewer lanes, as its time is that of its messages and not of its bytes."""


class StripedPlan(Plan):
    """Each lane of the `whole` plan has become `stripes` neighbouring lanes."""

    whole: Plan
    stripes: int

    def start(self, rank: int) -> Scheduler:
        return _Striping(self, rank)

    def marks(self, hint: Literal["layer", "size"] | None, levels: int) -> tuple[int, ...]:
        return tuple(mark for mark in self.whole.marks(hint, levels) for _ in range(self.stripes))


def striped(plan: Plan, stripes: int) -> Plan:
    fields = {name: getattr(plan, name) for name in Plan.model_fields}
    fields["lanes"] = tuple(lane for lane in plan.lanes for _ in range(stripes))
    fields["chosen"] = {**plan.chosen, "stripes": stripes}
    return StripedPlan(**fields, whole=plan, stripes=stripes)


def network_lanes(context: PlanContext) -> int:
    """The number of lanes that the shipped network policies get."""
    return len(Lanes.plan(context, Lanes.Settings()).lanes)


def rivals_plans(scheduler: type[Scheduler], context: PlanContext, settings: Any) -> Iterator[Plan]:
    """A rival's candidates on hosts that limit each connection, with up to as many lanes as the network gets.

    It stripes as widely as fills the links, and more widely for the pieces that it does not keep in flight
    together. It also stripes less widely, which leaves it all of its lanes to hide start-ups.
    """
    route, most = context.route, network_lanes(context)
    assert route
    needed = math.ceil(route.connection_s_per_byte / context.seconds_per_byte)
    for stripes in sorted({1, most // max(MORE_LANES) or 1, min(needed, most), min(2 * needed, most), most}):

        def wrapped(plan: Plan, stripes: int = stripes) -> Plan:
            return striped(plan, stripes) if stripes > 1 else plan

        own = replace(
            context,
            most_lanes=most // stripes if stripes > 1 else None,
            seconds_per_byte=max(context.seconds_per_byte, route.connection_s_per_byte / stripes),
            alone_s=lambda size, stripes=stripes: route.alone_s(size / stripes, stripes),  # type: ignore[misc]
            curves=context.curves if stripes == 1 else (route.curve(0, stripes),),
            trial_s=lambda plan, wrapped=wrapped: context.trial_s(wrapped(plan)),  # type: ignore[misc]
        )
        plans = scheduler.candidates(own, settings)
        yield from (wrapped(plan) for plan in plans if stripes == 1 or stripes * len(plan.lanes) <= most)


class Striped(Overlap):
    """The baseline's order and barrier, on as many lanes as `Lanes` has."""

    yardstick: ClassVar[Yardstick] = "striped"
    in_stages = True

    @classmethod
    def plan(cls, context: PlanContext, settings: Any) -> Plan:
        return striped(Plan.of(cls, context), network_lanes(context))

    @classmethod
    def candidates(cls, context: PlanContext, settings: Any) -> list[Plan]:
        """A rival also uses its lanes to hide each start-up behind other transfers, which is not scheduling either.

        So the further plans have several buckets in flight, each on fewer of the lanes.
        """
        if not has_startup(context):
            return [cls.plan(context, settings)]
        most = network_lanes(context)
        counts = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        wholes = (OverlapLanes.plan(context, Lanes.Settings(max_lanes=count)) for count in counts)
        return [cls.plan(context, settings), *(striped(whole, most // len(whole.lanes)) for whole in wholes)]


class _Striping(Scheduler):
    """This runs the real scheduler, for which a transfer is done once all of its stripes are."""

    def __init__(self, plan: StripedPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._own, self._stripes = plan.whole.start(rank), plan.stripes
        self._names: dict[str, tuple[str, ...]] = {}
        self._flying: dict[str, tuple[Transfer, set[str]]] = {}

    def on_iteration(self, iteration: int) -> Iterator[Action]:
        self._names.clear()
        return self._cut(self._own.on_iteration(iteration))

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterator[Action]:
        return self._cut(self._own.on_phase_start(iteration, phase))

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        return self._cut(self._own.on_phase_end(iteration, phase))

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        return self._cut(self._own.on_gradient(iteration, bucket))

    def on_transfer_done(self, transfer: Transfer) -> Iterator[Action]:
        whole, left = self._flying.pop(transfer.name)
        left.remove(transfer.name)
        return self._cut(() if left else self._own.on_transfer_done(whole))

    def on_finish(self) -> Iterator[Action]:
        return self._cut(self._own.on_finish())

    def _cut(self, actions: Iterable[Action]) -> Iterator[Action]:
        for action in actions:
            if not isinstance(action, Transfer):
                yield action
                continue
            count = min(self._stripes, max(1, action.bytes // _LEAST_STRIPE_BYTES))
            names = self._names[action.name] = tuple(f"{action.name}/stripe{number}" for number in range(count))
            self._flying.update(dict.fromkeys(names, (action, set(names))))
            # By their own names, since with parameter servers a transfer waits for less than an update does.
            after = tuple(name for whole in action.after for name in self._names.get(whole, (whole,)))
            for number, name in enumerate(names):
                part = _between(action.slices, action.bytes * number // count, action.bytes * (number + 1) // count)
                yield action._replace(
                    name=name, lane=action.lane * self._stripes + number, slices=part, after=after
                )
            # A scheduler may wait only for the last of a chain, whose few stripes say nothing of the other lanes.
            yield Hold(action.name, (), (*names, *action.after))


def _between(slices: Sequence[Slice], first: int, last: int) -> tuple[Slice, ...]:
    """These bytes of some slices, counted through all of them."""
    found = []
    for bucket, start, stop in slices:
        if (begin := start + max(0, first)) < (end := min(stop, start + last)):
            found.append(Slice(bucket, begin, end))
        first, last = first - (stop - start), last - (stop - start)
    return tuple(found)
