"""Guard a user's scheduler, so that a wrong action or a deadlock is reported with the line that caused it."""

import difflib
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from testbed.collectives import algorithm_of
from testbed.core.actions import Action, Dependent, Transfer
from testbed.core.errors import InputError, RunError
from testbed.plugins import PluginError, blaming, fault, own_files, plugin_of, where
from testbed.schedulers.buckets import merge
from testbed.schema.workload import Layer

_EVENTS = (
    "on_iteration",
    "on_phase_start",
    "on_phase_end",
    "on_gradient",
    "on_compressed",
    "on_transfer_done",
    "on_finish",
)
_REMEMBERED_ACTIONS = 2**14
_EMITTED: defaultdict[str, OrderedDict[str, tuple[str, Dependent]]] = defaultdict(OrderedDict)
"""For each guarded class, its latest actions by name, each with the file and line that gave it."""


class ScheduleError(RunError):
    """A scheduler has broken a rule. `names` are the actions that show it, if those are known."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


@cache
def guarded(kind: type) -> Any:
    """The same scheduler, with each action checked. It passes for the class itself in a plan."""
    members = {name: value for name, value in vars(kind).items() if name[0] != "_"}  # some are not inherited
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__wrapped__": kind}
    members |= {name: blaming(kind, name, getattr(kind, name)) for name in ("__init__", "hear", "lane_of")}
    members |= {name: _event(kind, name) for name in _EVENTS}
    return type(kind.__name__, (kind,), members)


def check_events(kind: type) -> None:
    """Refuse a method whose name is nearly an event's, since nothing would ever call it."""
    for name in (name for name in vars(kind) if name.startswith("on_") and name not in _EVENTS):
        for event in difflib.get_close_matches(name, _EVENTS, n=1, cutoff=0.7):
            raise PluginError(f"{where(kind, name)}: there is no event {name}. Did you mean {event}?")


def check_plans(kind: type, plans: Sequence[Any], base: type, layers: Sequence[Layer]) -> None:
    """Refuse plans that are not of these layers, or that no other process could read. `base` is their type."""
    for plan in plans or [None]:
        if problem := _plan_flaw(plan, base, layers):
            raise PluginError(f"{where(kind, 'plan')}: {problem}")


def _plan_flaw(plan: Any, base: type[Any], layers: Sequence[Layer]) -> str | None:
    if not isinstance(plan, base):
        return f"a plan comes from Plan.of(cls, context), and {plan!r:.60} is none"
    if "<locals>" in plan.scheduler + type(plan).__qualname__:
        return "the classes of a plan and its scheduler must be at the top of their file"
    edges = [0, *itertools.accumulate(bucket.layers for bucket in plan.buckets)]
    if edges[-1] != len(layers):
        return f"the plan's buckets must hold all layers, but they have {edges[-1]} of {len(layers)}"
    for at, (own, due) in enumerate(zip(plan.buckets, merge(layers, edges), strict=True)):
        if not all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(own, due, strict=True)):
            return f"buckets are runs of layers in the model's order, so bucket {at} must be {due}, and not {own}"
    if not (plan.lanes and all(lane and set(lane) <= set(range(len(plan.roles))) for lane in plan.lanes)):
        return f"a plan needs lanes, each a tuple of ranks such as context.workers, and not {plan.lanes!r:.60}"
    return None


@contextmanager
def answerable(kinds: Iterable[type]) -> Iterator[None]:
    """Blame a broken rule on the first of these schedulers that is a user's own, if one is."""
    own = [kind for kind in kinds if plugin_of(kind.__module__)]
    for kind in own:
        _EMITTED[_key(kind)].clear()
    try:
        yield
    except ScheduleError as error:
        if not own:
            raise
        raise blame(own[0], error) from None


def blame(kind: type, error: ScheduleError) -> PluginError:
    emitted = _EMITTED[_key(kind)]
    shown = [emitted[name] for name in error.names if name in emitted]
    for place, action in shown:
        if absent := [name for name in action.after if name not in emitted]:
            return PluginError(f"{place}: {error}. {action.name!r} comes after {absent[0]!r}, which never came.")
    return PluginError(f"{shown[0][0] if shown else where(kind, 'on_gradient')}: {error}")


def _key(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _event(kind: type, name: str) -> Callable[..., Iterator[Action]]:
    method, title, emitted = getattr(kind, name), f"{kind.__name__}.{name}", _EMITTED[_key(kind)]
    files, beginning = own_files(kind), where(kind, name)
    own = {str(path) for path in files}

    def event(self: Any, *arguments: Any) -> Iterator[Action]:
        try:
            answer = method(self, *arguments)
            for action in [answer] if isinstance(answer, Action) else () if answer is None else answer:
                frame = getattr(answer, "gi_frame", None)  # a generator knows at which `yield` it stands
                file = frame and frame.f_code.co_filename
                place = f"{file}, line {frame.f_lineno}" if frame and file in own else beginning
                if problem := _flaw(action, self.planned):
                    raise PluginError(f"{place}: {title} gave {action!r:.200}, but {problem}")
                if isinstance(action, Dependent):
                    emitted[action.name] = place, action
                    if len(emitted) > _REMEMBERED_ACTIONS:
                        emitted.popitem(last=False)
                yield action
        except PluginError:
            raise
        except Exception as error:
            raise fault(error, title, *files, fallback=beginning) from error

    return event


def _flaw(action: object, plan: Any) -> str | None:
    if not isinstance(action, Action):
        return "an event gives only actions, such as a Transfer or an Update"
    if not isinstance(action, Dependent):
        return None
    if isinstance(action.after, str) or not all(isinstance(name, str) for name in action.after):
        return "`after` is a tuple of the names of actions"
    buckets = [piece.bucket for piece in action.slices] if isinstance(action, Transfer) else action.buckets
    if not all(0 <= bucket < len(plan.buckets) for bucket in buckets):
        return f"the plan's buckets are 0 to {len(plan.buckets) - 1}"
    return _transfer_flaw(action, plan) if isinstance(action, Transfer) else None


def _transfer_flaw(transfer: Transfer, plan: Any) -> str | None:
    if not 0 <= transfer.lane < len(plan.lanes):
        return f"the plan's lanes are 0 to {len(plan.lanes) - 1}"
    try:
        collective = not algorithm_of(transfer.kind).point_to_point
    except InputError as error:
        return f"that is an {error}"
    if collective and sorted(transfer.members) != sorted(plan.lanes[transfer.lane]):
        return f"a collective's members are those of its lane, {plan.lanes[transfer.lane]}"
    inside = (0 <= start <= stop <= plan.buckets[bucket].bytes for bucket, start, stop in transfer.slices)
    if transfer.buffer in plan.buffers and not (transfer.slices and all(inside)):
        return "it needs slices, and each must lie within its bucket"
    return None
