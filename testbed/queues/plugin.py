"""Guard a user's queue, so that a wrong answer is reported with its own line, and never carried out."""

import math
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any

from testbed.core.errors import InputError
from testbed.plugins import PluginError, blaming, fault, own_files, where
from testbed.queues.base import LEVELS, UNRANKED, Burst, FlowInfo, Placement, Queue
from testbed.schema.queue_tree import Flow, Leaf


@cache
def guarded(kind: type[Queue]) -> type[Queue]:
    """The same queue, with each answer of `place` checked."""
    if kind.place is Queue.place:
        raise PluginError(f"{where(kind)}: {kind.__name__} needs a method place(self, flow)")
    if kind.__init__ is not Queue.__init__:
        raise PluginError(
            f"{where(kind, '__init__')}: a queue has no __init__, and keeps nothing between calls. Declare a "
            "setting as a field, such as `limit: int = 3`, and derive from ByHistory to see a flow's past"
        )

    def place(self: Queue, flow: FlowInfo) -> Placement:
        try:
            placement = kind.place(self, flow)
        except Exception as error:
            doing = f"{kind.__name__}.place({_shown(flow)})"
            raise fault(error, doing, *own_files(kind), fallback=where(kind, "place")) from error
        if problem := _flaw(placement):
            answer = f"{kind.__name__}.place({_shown(flow)}) returned {placement!r:.80}"
            raise PluginError(f"{_returned_at(kind, self, flow)}: {answer}, but {problem}")
        return placement

    def placed(self: Queue, flow: FlowInfo) -> Placement:
        try:
            return kind.placed(self, flow)
        except PluginError:
            raise
        except InputError as error:
            raise PluginError(f"{_returned_at(kind, self, flow)}: {error}") from None

    members = {"place": place, "placed": placed, "__module__": kind.__module__, "__wrapped__": kind}
    return type(kind.__name__, (kind,), members)


def check_queue(queue: Queue) -> None:
    """Raise PluginError unless a guarded queue places usual connections, each in the same way every time."""
    blaming(type(queue), "place", _check)(queue)


def _check(queue: Queue) -> None:
    flows = list(_usual_flows(queue))
    for flow, first in reversed([(flow, queue.placed(flow)) for flow in flows]):
        if (again := queue.placed(flow)) != first:
            raise PluginError(
                f"{where(type(queue), 'place')}: place({_shown(flow)}) gave {first} and then {again}. It must "
                "depend on the flow and the settings alone: the simulator and each port ask at different times."
            )
    found = [Flow("10.0.0.254", 40000 + number, "10.0.1.1", 5000) for number in range(3 * queue.watches)]
    if queue.leaves(found, FlowInfo(jobs=2))[:1] != [Leaf(flow=None, level=UNRANKED.level)]:
        raise PluginError(f"{where(type(queue), 'leaves')}: the first leaf must be the default class, at level 0")


def _flaw(placement: object) -> str | None:
    if not isinstance(placement, Placement):
        return "it must return a Placement"
    level, group, weight = placement.level, placement.group, placement.weight
    if not isinstance(level, int) or not 0 <= level < LEVELS:
        return f"a level is an int from 0 to {LEVELS - 1}"
    if not isinstance(group, int | None):
        return "a group is an int or None"
    if not isinstance(weight, int | float) or not 0 < weight < math.inf:
        return "a weight is a number above 0"
    return None


def _usual_flows(queue: Queue) -> Iterator[FlowInfo]:
    """Connections such as any port meets, with each field varied that the queue sees."""
    earlier = (Burst(4e6, -0.2, -0.19), Burst(4e6, -0.1, -0.09))
    for count in (1, 2, LEVELS, LEVELS + 1, 32):
        yield FlowInfo(flows=count)
        for at in range(count):
            jobs, sending = min(count, 3), at % 2
            varied = {
                "id": at,
                "job": at % jobs,
                "jobs": jobs,
                "mark": at % LEVELS if count > 1 else None,
                "now_s": at / 3,
                "sent_bytes": 2.0**at * sending,
                "started_s": at / 4 if sending else None,
                "bursts": earlier[: at % 3],
            }
            seen: dict[str, Any] = {key: value for key, value in varied.items() if key in queue.sees}
            yield FlowInfo(position=at, flows=count, **seen)


def _shown(flow: FlowInfo) -> str:
    told = (f"{key}={value!r}" for key, value in flow._asdict().items() if value != flow._field_defaults[key])
    return f"FlowInfo({', '.join(told)})"


def _returned_at(kind: type[Queue], queue: Queue, flow: FlowInfo) -> str:
    """Ask again, and watch which line gives the answer."""
    files, places = {str(path) for path in own_files(kind)}, [where(kind, "place")]

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame.f_code.co_filename in files:
            places.append(f"{frame.f_code.co_filename}, line {frame.f_lineno}")

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        kind.place(queue, flow)
    finally:
        sys.setprofile(before)
    return places[-1]
