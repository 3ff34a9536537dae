"""Defer the optimizer's work on each bucket until its exchange has ended, so that a step needs no barrier.

`PendingBuckets` remembers what the user has asked to be done with gradients that are still in flight. `defer_steps`
changes one of torch's own optimizers so that its `step` and `zero_grad` go there.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from testbed.runtime.training import guard
from testbed.runtime.training.executor import TrainingExecutor
from testbed.runtime.training.gradients import Gradients

Parameters = Sequence[torch.Tensor]


class Operation(NamedTuple):
    """Deferred work, such as an optimizer's step. It may be run on any part of the parameters, once for each."""

    run: Callable[[Parameters], None]
    changes_values: bool = False
    drops: frozenset[int] = frozenset()
    """The ids of the parameters whose `.grad` it sets to None."""


class PendingBuckets:
    """The buckets whose exchange may be in flight.

    A pending bucket is guarded. Its first use waits for the exchange, and catches up with what was deferred.
    """

    def __init__(self, gradients: Gradients, executor: TrainingExecutor) -> None:
        self._gradients = gradients
        self._executor = executor
        self._deferred: dict[int, list[Operation]] = {}
        self.in_forward = False
        self.aliased = False
        """Whether an alias has ever kept an update from being deferred."""

    def __bool__(self) -> bool:
        return bool(self._deferred)

    def before_backward(self) -> set[int]:
        """Settle all, as autograd adds to `.grad` past the guards. Return the buckets that still lacked a step."""
        outdated = {at for at, deferred in self._deferred.items() if any(op.changes_values for op in deferred)}
        self.settle_all()
        self._gradients.before_backward()
        return outdated

    def hand_over(self, bucket: int, used: list[bool]) -> None:
        self._gradients.fill(bucket, used)
        self._executor.hand_over(bucket)

    def after_backward(self) -> None:
        """Make all buckets pending, once a backward pass has handed them over."""
        kept = guard.kept_gradients([parameter for bucket in self._gradients.buckets for parameter in bucket])
        for bucket, parameters in enumerate(self._gradients.buckets):
            self._deferred[bucket] = []
            guard.guard(parameters, partial(self._use, bucket))
            if not kept.isdisjoint(map(id, parameters)):
                self.aliased = True
                self.settle(bucket)

    def defer(self, operation: Operation, parameters: Parameters) -> None:
        """Run it now on the parameters that are not pending, and on the others when they are next used."""
        if operation.changes_values:
            with torch._C.DisableTorchFunctionSubclass():
                shared = [at for at in self._deferred if any(map(guard.shares_memory, self._gradients.buckets[at]))]
            for bucket in shared:
                self.aliased = True
                self.settle(bucket)
        later = {id(parameter) for bucket in self._deferred for parameter in self._gradients.buckets[bucket]}
        if now := [parameter for parameter in parameters if id(parameter) not in later]:
            operation.run(now)
        for deferred in self._deferred.values():
            deferred.append(operation)

    def settle_all(self) -> None:
        for bucket in list(self._deferred):
            self.settle(bucket)

    def settle(self, bucket: int) -> None:
        """Wait for a bucket's exchange, put its averages in `.grad`, and run what was deferred."""
        self._executor.wait_for_update(bucket)
        parameters, deferred = self._gradients.buckets[bucket], self._deferred.pop(bucket)
        guard.release(parameters)
        # The use that led here may lie in any mode, and none of them is the optimizer's.
        with (
            temporarily_clear_interpreter_stack(),
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(parameters[0].device.type, enabled=False),
        ):
            dropped = deferred[-1].drops if deferred else ()
            for parameter, average in self._gradients.averages(bucket):
                if id(parameter) in dropped and average.dtype == parameter.dtype:
                    parameter.grad = average  # nobody will see that it is a view of the buffer
                elif parameter.grad is None:
                    parameter.grad = average.to(parameter.dtype, copy=True)
                else:
                    parameter.grad.copy_(average)
            for operation in deferred:
                operation.run(parameters)

    def _use(self, bucket: int) -> None:
        if self.in_forward:
            self._executor.reach("forward", bucket)
        self.settle(bucket)


# Each of these updates a parameter from its own gradient and state alone. A subclass may not.
_BY_PARAMETER = (
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop",
    "Rprop", "SGD",
)  # fmt: skip


def can_defer(optimizer: Optimizer) -> bool:
    """Whether its steps can be deferred. Any other optimizer waits for all gradients when it reads them."""
    patched = vars(optimizer).get("step")
    return (
        any(type(optimizer) is getattr(torch.optim, name, None) for name in _BY_PARAMETER)
        and (patched is None or hasattr(patched, "_wrapped_by_lr_sched"))
        and not any(group.get("differentiable") for group in optimizer.param_groups)
    )


def defer_steps(optimizer: Optimizer, pending: Callable[[], PendingBuckets], on_step: Callable[[], None]) -> None:
    """Change the optimizer in place, so that schedules and other holders of it go on working."""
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


def defer_zeroing(pending: PendingBuckets, parameters: Parameters, set_to_none: bool) -> None:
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
    """A copy of a setting. A schedule changes a learning rate in place if it is a tensor."""
    if isinstance(setting, tuple):
        return tuple(map(_kept, setting))
    return setting.clone() if isinstance(setting, torch.Tensor) else copy.copy(setting)
