"""Let one of torch's own optimizers step each bucket when its exchange has ended."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from testbed.training.pending import Operation, Parameters, Pending

# Each of these updates a parameter from its own gradient and state alone. A subclass may not.
_BY_PARAMETER = (
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop",
    "Rprop", "SGD",
)  # fmt: skip


def can_defer(optimizer: Optimizer) -> bool:
    """Any other is left as it is. It waits for all gradients when it reads them."""
    patched = vars(optimizer).get("step")
    return (
        any(type(optimizer) is getattr(torch.optim, name, None) for name in _BY_PARAMETER)
        and (patched is None or hasattr(patched, "_wrapped_by_lr_sched"))
        and not any(group.get("differentiable") for group in optimizer.param_groups)
    )


def defer_steps(optimizer: Optimizer, pending: Callable[[], Pending], on_step: Callable[[], None]) -> None:
    """Change it in place, so that schedules and other holders of it go on working."""
    stock: Any = type(optimizer)
    bare_step = stock.step.__wrapped__ if getattr(stock.step, "hooked", False) else stock.step

    class Deferring(stock):  # type: ignore[misc]
        @Optimizer.profile_hook_step
        def step(self, closure: Callable[[], Any] | None = None) -> Any:
            self._opt_called = True  # a learning-rate schedule looks for this
            with torch.enable_grad():
                loss = closure() if closure else None
            on_step()
            part = _Parts(self, stock)
            pending().defer(Operation(lambda some: bare_step(part(some)), changes_values=True), part.parameters)
            return loss

        def zero_grad(self, set_to_none: bool = True) -> None:
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            defer_zeroing(pending(), parameters, set_to_none)

        @property
        def state(self) -> Any:
            pending().settle_all()
            return vars(self)["state"]

        @state.setter
        def state(self, state: Any) -> None:
            pending().settle_all()
            self.__dict__["state"] = state

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (stock,), self.__getstate__()

        def load_state_dict(self, state_dict: Any) -> None:
            pending().settle_all()
            super().load_state_dict(state_dict)

    # With these marks, neither torch nor a schedule wraps the step again.
    vars(Deferring.step).update(hooked=True, _wrapped_by_lr_sched=True)
    Deferring.__name__ = Deferring.__qualname__ = stock.__name__
    vars(optimizer).pop("step", None)
    optimizer.__class__ = Deferring


def defer_zeroing(pending: Pending, parameters: Parameters, set_to_none: bool) -> None:
    chosen = frozenset(map(id, parameters))

    def zero(some: Parameters) -> None:
        for parameter in some:
            if id(parameter) in chosen and parameter.grad is not None:
                if set_to_none:
                    parameter.grad = None
                else:
                    parameter.grad.detach().zero_()

    pending.defer(Operation(zero, drops=chosen if set_to_none else frozenset()), parameters)


class _Parts:
    """Makes stock optimizers for some parameters. They share its state, and keep its settings of this moment."""

    def __init__(self, optimizer: Optimizer, stock: type[Optimizer]) -> None:
        self._stock = stock
        self._attributes = {**vars(optimizer), "_optimizer_step_pre_hooks": OrderedDict()}
        self._attributes["_optimizer_step_post_hooks"] = OrderedDict()
        groups = optimizer.param_groups
        self._settings = [
            {key: _kept(value) for key, value in group.items() if key != "params"} for group in groups
        ]
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self._group = {id(parameter): at for at, group in enumerate(groups) for parameter in group["params"]}

    def __call__(self, parameters: Parameters) -> Optimizer:
        groups: dict[int, dict[str, Any]] = {}
        for parameter in parameters:
            if (at := self._group.get(id(parameter))) is not None:
                groups.setdefault(at, {**self._settings[at], "params": []})["params"].append(parameter)
        part = object.__new__(self._stock)
        vars(part).update(self._attributes, param_groups=list(groups.values()))
        return part


def _kept(setting: object) -> object:
    """A schedule changes a learning rate in place if it is a tensor."""
    if isinstance(setting, tuple):
        return tuple(map(_kept, setting))
    return setting.clone() if isinstance(setting, torch.Tensor) else copy.copy(setting)
