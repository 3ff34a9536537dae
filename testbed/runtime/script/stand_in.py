"""Within a script under `testbed wrap`: DistributedDataParallel builds the policy's wrapper, and steps are timed.

DDP's name is not rebound. Its `__new__` is set, so it does not matter how or when a library imported the class.
"""

import functools
import itertools
import os
import statistics
import time
import weakref
from array import array
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from testbed.runtime.script.launch import Order, answer, tell

UNTIMED_STEPS = 4
"""These hold the tracing, the planning, and the first steps by the plan, which have less to wait for."""


def install(order: Order) -> None:
    stand_in = StandIn(order)
    DistributedDataParallel.__new__ = staticmethod(stand_in.build)  # type: ignore[assignment, method-assign]
    register_optimizer_step_post_hook(stand_in.after_step)


class StandIn:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._clocks: list[StepClock] = []
        self._warned = False

    def build(self, asked: type, *arguments: Any, **keywords: Any) -> Any:
        """Make an empty instance, which Python then initialises with the script's arguments."""
        by_hand = any(each.__module__.startswith("testbed.") for each in asked.__mro__)
        if not arguments and not keywords and (by_hand or asked is DistributedDataParallel):
            return object.__new__(asked)  # a copy, or one that is unpickled
        model: Any = object.__new__(asked if by_hand else _with_policy(asked, self._order.settings["buckets"]))
        if not self._clocks:
            answer(self._order)
            if _is_first_rank():
                Finalize(None, self._report, exitpriority=0)  # unlike atexit, also in a forked rank
        self._clocks.append(StepClock(model, "the script's own testbed.wrap" if by_hand else self._name))
        return model

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        for clock in self._clocks:
            clock.after_step(optimizer)
        if not self._clocks and not self._warned and _is_first_rank():
            self._warned = True
            tell(f"The script trains without DistributedDataParallel so far, so {self._name} is not in use.")

    def _report(self) -> None:
        for clock in self._clocks:
            if clock.steps:
                tell(clock.summary())
        if not any(clock.steps for clock in self._clocks):
            tell("No optimizer of torch's stepped a DistributedDataParallel model, so there are no step times.")

    @property
    def _name(self) -> str:
        return str(self._order.settings["name"])


@functools.cache
def _with_policy(asked: type, buckets: str) -> type:
    """The class that takes this one's place. A script's own subclass of DDP keeps its methods."""
    from testbed.runtime.training.wrap import ddp_class  # which is slow, and most processes never need

    wrapper = ddp_class(buckets=buckets)
    return wrapper if asked is DistributedDataParallel else type(asked.__name__, (asked, wrapper), {})


def _is_first_rank() -> bool:
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


class StepClock:
    """Times one model's steps, from the return of an optimizer's step to that of its next."""

    def __init__(self, model: DistributedDataParallel, policy: str) -> None:
        self._model, self._policy = weakref.ref(model), policy
        self._own: weakref.WeakKeyDictionary[Optimizer, array[float] | None] = weakref.WeakKeyDictionary()
        self._marks: list[array[float]] = []
        """When each of the model's optimizers made its steps."""
        self._name = ""
        self._deferred: int | None = None

    def after_step(self, optimizer: Optimizer) -> None:
        if (model := self._model()) is None:
            return
        if optimizer not in self._own:
            updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
            self._own[optimizer] = None
            if not updated.isdisjoint(map(id, model.parameters())):
                self._marks.append(array("d"))
                self._own[optimizer] = self._marks[-1]
                self._name = type(getattr(model.module, "_orig_mod", model.module)).__name__
        if (marks := self._own[optimizer]) is not None:
            marks.append(time.perf_counter())
            self._deferred = getattr(model, "deferred_steps", None)

    @property
    def steps(self) -> int:
        return max(map(len, self._marks), default=0)

    def summary(self) -> str:
        text = f"{self._name} made {self.steps} step{'s' * (self.steps != 1)} under {self._policy}"
        if self._deferred is not None:
            text += f", and {self._deferred} of them overlapped the next forward pass"
        marks_s = max(self._marks, key=len)[UNTIMED_STEPS - 1 :]
        if not (times_ms := [1000 * (later - earlier) for earlier, later in itertools.pairwise(marks_s)]):
            return f"{text}. The first {UNTIMED_STEPS} are not timed."
        return (
            f"{text}. After the first {UNTIMED_STEPS}, the median step took {statistics.median(times_ms):.1f} ms "
            f"(mean {statistics.fmean(times_ms):.1f}, from {min(times_ms):.1f} to {max(times_ms):.1f})."
        )
