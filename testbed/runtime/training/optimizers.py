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
    steps = _Steps(stock)

    class Deferring(stock):  # type: ignore[misc]
        _defers_steps = True

        @Optimizer.profile_hook_step
        def step(self, closure: Callable[[], Any] | None = None) -> Any:
            self._opt_called = True  # a learning-rate schedule looks for this
            with torch.enable_grad():
                loss = closure() if closure else None
            steps.defer(self)
            return loss

        @guard.uncompiled
        def zero_grad(self, set_to_none: bool = True) -> None:
            defer_zeroing(parameters_of(self), set_to_none)

        @property
        def state(self) -> Any:
            steps.lend_state()
            return vars(self)["state"]

        @state.setter
        def state(self, state: Any) -> None:
            steps.lend_state()
            self.__dict__["state"] = state

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (stock,), self.__getstate__()

        def load_state_dict(self, state_dict: Any) -> None:
            steps.lend_state()
            super().load_state_dict(state_dict)

    # With these marks, neither torch nor a schedule wraps the step again.
    vars(Deferring.step).update(hooked=True, _wrapped_by_lr_sched=True)
    Deferring.__name__ = Deferring.__qualname__ = stock.__name__
    return Deferring


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Steps:
    """The deferred steps of one optimizer."""

    def __init__(self, stock: type[Optimizer]) -> None:
        self._stock = stock
        self._owing: set[PendingBuckets] = set()
        self._lent = True
        """Whether the script may hold any of the state. To look for that in every step would be slow."""

    @guard.uncompiled
    def defer(self, optimizer: Optimizer) -> None:
        held = _held_state(optimizer) if self._lent else {}
        self._lent = bool(held)

        def changes(some: Parameters) -> Parameters:
            return [tensor for each in some for tensor in held.get(id(each), ())]

        self._owing |= defer(
            Operation(_Step(optimizer, self._stock).run, changes=changes), parameters_of(optimizer)
        )

    def lend_state(self) -> None:
        """Bring the state up to date, for the script is about to get it."""
        self._lent = True
        while self._owing:
            self._owing.pop().settle_all()


class _Step:
    """One step, with the settings of its moment. It makes a stock optimizer for any part of the parameters."""

    def __init__(self, optimizer: Optimizer, stock: Any) -> None:
        self._optimizer, self._stock = optimizer, stock
        self._bare_step = stock.step.__wrapped__ if getattr(stock.step, "hooked", False) else stock.step
        self._attributes: dict[str, Any] = {
            **vars(optimizer),
            "state": None,
            "_optimizer_step_pre_hooks": OrderedDict(),
        }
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


def _held_state(optimizer: Optimizer) -> dict[int, list[torch.Tensor]]:
    """By the id of its parameter, the state that the script could read without asking the optimizer again."""
    attributes, held = vars(optimizer), {}
    whole = _is_held(attributes, "state")
    state = attributes["state"]
    with torch._C.DisableTorchFunctionSubclass():
        for parameter in parameters_of(optimizer):
            all_own = whole or (parameter in state and _is_held(state, parameter))
            own = state.get(parameter, {})
            keys = [key for key in own if isinstance(own[key], torch.Tensor)]
            keys = [
                key for key in keys if all_own or _is_held(own, key) or guard.is_shared(guard.memory_of(own[key]))
            ]
            if keys or all_own:
                held[id(parameter)] = [own[key] for key in keys]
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
