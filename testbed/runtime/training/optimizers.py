"""Change one of torch's own optimizers so that its `step` and `zero_grad` wait for each bucket alone."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from testbed.runtime.training import guard
from testbed.runtime.training.updates import Operation, Parameters, PendingBuckets, defer, defer_zeroing

# Each of these updates a parameter from its own gradient and state alone. A subclass may not.
_BY_PARAMETER = (
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop",
    "Rprop", "SGD",
)  # fmt: skip


def defer_steps(optimizer: Optimizer) -> bool:
    """Change it in place, so that schedules and other holders of it go on working.

    False if its steps cannot be deferred. It then waits for all gradients when it reads them.
    """
    patched = vars(optimizer).get("step")
    if (patched and not hasattr(patched, "_wrapped_by_lr_sched")) or any(
        group.get("differentiable") for group in optimizer.param_groups
    ):
        return False
    if any(type(optimizer) is getattr(torch.optim, name, None) for name in _BY_PARAMETER):
        vars(optimizer).pop("step", None)
        optimizer.__class__ = _deferring(type(optimizer))
    return hasattr(type(optimizer), "_defers_steps")


def _deferring(stock: Any) -> type[Optimizer]:
    """A class for one optimizer."""
    owing: set[PendingBuckets] = set()

    def settle() -> None:
        while owing:
            owing.pop().settle_all()

    class Deferring(stock):  # type: ignore[misc]
        _defers_steps = True

        @Optimizer.profile_hook_step
        def step(self, closure: Callable[[], Any] | None = None) -> Any:
            self._opt_called = True  # a learning-rate schedule looks for this
            with torch.enable_grad():
                loss = closure() if closure else None
            owing.update(_defer_step(self, stock))
            return loss

        @guard.uncompiled
        def zero_grad(self, set_to_none: bool = True) -> None:
            defer_zeroing(parameters_of(self), set_to_none)

        @property
        def state(self) -> Any:
            settle()
            return vars(self)["state"]

        @state.setter
        def state(self, state: Any) -> None:
            settle()
            self.__dict__["state"] = state

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (stock,), self.__getstate__()

        def load_state_dict(self, state_dict: Any) -> None:
            settle()
            super().load_state_dict(state_dict)

    # With these marks, neither torch nor a schedule wraps the step again.
    vars(Deferring.step).update(hooked=True, _wrapped_by_lr_sched=True)
    Deferring.__name__ = Deferring.__qualname__ = stock.__name__
    return Deferring


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@guard.uncompiled
def _defer_step(optimizer: Optimizer, stock: type[Optimizer]) -> set[PendingBuckets]:
    step = _Step(optimizer, stock)
    return defer(Operation(step.run, changes=step.held_state), parameters_of(optimizer))


class _Step:
    """One step, with the settings of its moment. It makes a stock optimizer for any part of the parameters."""

    def __init__(self, optimizer: Optimizer, stock: Any) -> None:
        self._optimizer, self._stock = optimizer, stock
        self._bare_step = stock.step.__wrapped__ if getattr(stock.step, "hooked", False) else stock.step
        self._attributes = {**vars(optimizer), "state": None, "_optimizer_step_pre_hooks": OrderedDict()}
        self._attributes["_optimizer_step_post_hooks"] = OrderedDict()
        groups = optimizer.param_groups
        self._settings = [
            {key: _kept(value) for key, value in group.items() if key != "params"} for group in groups
        ]
        self._group = {id(parameter): at for at, group in enumerate(groups) for parameter in group["params"]}

    def run(self, parameters: Parameters) -> None:
        groups: dict[int, list[torch.Tensor]] = {}
        for parameter in parameters:
            groups.setdefault(self._group[id(parameter)], []).append(parameter)
        part, own = object.__new__(self._stock), [{**self._settings[at], "params": groups[at]} for at in groups]
        vars(part).update(self._attributes, param_groups=own, state=vars(self._optimizer)["state"])
        self._bare_step(part)

    def held_state(self, parameters: Parameters) -> list[torch.Tensor]:
        """The state of those parameters where the script could read it without asking the optimizer again."""
        attributes, held = vars(self._optimizer), list[torch.Tensor]()
        whole, state = _is_held(attributes, "state"), attributes["state"]
        for parameter in filter(state.__contains__, parameters):
            all_own = whole or _is_held(state, parameter)
            own = state[parameter]
            held += [
                own[key]
                for key in own
                if isinstance(own[key], torch.Tensor)
                and (all_own or _is_held(own, key) or guard.shares_memory(own[key]))
            ]
        return held


def _references(holder: Any, key: object) -> int:
    return sys.getrefcount(holder[key])


_USUAL_REFERENCES = _references([[]], 0)


def _is_held(holder: Any, key: object) -> bool:
    """Whether anything else refers to this entry."""
    return _references(holder, key) > _USUAL_REFERENCES


def _kept(setting: object) -> object:
    """A copy of a setting. A schedule changes a learning rate in place if it is a tensor."""
    if isinstance(setting, tuple):
        return tuple(map(_kept, setting))
    return setting.clone() if isinstance(setting, torch.Tensor) else copy.copy(setting)
