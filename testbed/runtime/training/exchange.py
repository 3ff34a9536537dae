"""The exchange of one model's gradients under one plan.

`BackwardHooks` say when each bucket's gradients are complete, and `GradientExchange` then hands the bucket to the
executor. Between two steps, it also takes the `Checkpoints` that a scheduler asks for.
"""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from testbed.core.errors import InputError
from testbed.core.program import Step
from testbed.runtime.lanes import Lanes
from testbed.runtime.training.compression import CompressedGradients
from testbed.runtime.training.executor import UNPACED, Pacing, TrainingExecutor
from testbed.runtime.training.gradients import DelayedGradients, Gradients
from testbed.runtime.training.parameters import in_buckets
from testbed.runtime.training.updates import PendingBuckets
from testbed.schedulers.base import Plan
from testbed.schedulers.topk.base import TopkPlan

_engine: Any = torch.autograd.Variable._execution_engine


class GradientExchange:
    """Connects a model's backward pass to a plan. Start its `executor` before the first pass."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        layers: Sequence[Sequence[torch.Tensor]],
        lanes: Lanes,
        program: Iterable[Step],
        *,
        checkpoints: "Checkpoints",
        pacing: Pacing = UNPACED,
        after_backward: Callable[[], None] = lambda: None,
    ) -> None:
        """`layers` has the parameters of each of the plan's layers."""
        buckets = in_buckets(plan, layers)
        self._gradients = _gradients_for(plan, rank, buckets, lanes)
        self._checkpoints = checkpoints
        self._after_backward = after_backward
        self.executor = TrainingExecutor(program, plan.start(rank), self._gradients, pacing)
        self.pending = PendingBuckets(self._gradients, self.executor)
        self.backward = BackwardHooks(buckets, on_begin=self._begin, on_bucket=self._hand_over, on_end=self._end)

    def between_steps(self) -> None:
        """Save or restore what is due. Call it after the optimizer's step, and before anything random follows."""
        for checkpoint in self.executor.take_checkpoints():
            self.pending.settle_all()
            (self._checkpoints.restore if checkpoint.restore else self._checkpoints.save)(self._gradients.state())

    def flush(self, step: Callable[[], None]) -> None:
        """Apply the gradients that the scheduler holds back. `step` is called with each update in `.grad`."""
        self.pending.settle_all()
        self.executor.flush()
        self.between_steps()
        while self._gradients.has_update(0):
            for bucket in range(len(self.executor.buckets)):
                for parameter, average in self._gradients.averages(bucket):
                    parameter.grad = average.to(parameter.dtype, copy=True)
            step()

    def _begin(self) -> set[int]:
        # autograd adds to `.grad` past the guards.
        outdated = self.pending.outdated
        self.pending.settle_all()
        self._gradients.before_backward()
        return outdated

    def _hand_over(self, bucket: int, used: list[bool]) -> None:
        self._gradients.fill(bucket, used)
        self.executor.hand_over(bucket)

    def _end(self) -> None:
        self.pending.begin()
        self._after_backward()


def _gradients_for(plan: Plan, rank: int, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes) -> Gradients:
    """The tensor code for this plan. Any scheduler that all-reduces its buffers is served by the last two."""
    if isinstance(plan, TopkPlan):
        return CompressedGradients(plan, buckets, lanes, rank)
    return (DelayedGradients if len(plan.buffers) > 1 else Gradients)(plan, buckets, lanes)


@dataclass
class Origin:
    """What the wrapped model knows of the next backward pass."""

    wrapped: bool = False
    """Whether it belongs to a forward pass of the wrapped model, as opposed to the plain one."""
    in_no_sync: bool = False


class BackwardHooks:
    """Follow a backward pass, and report each bucket when its gradients are complete.

    Buckets are reported from the last to the first, so that all ranks agree. Those with a parameter that gets no
    gradient are reported when the pass ends.
    """

    def __init__(
        self,
        buckets: Sequence[Sequence[torch.Tensor]],
        *,
        on_bucket: Callable[[int, list[bool]], None],
        on_begin: Callable[[], set[int]] = set,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_bucket` also hears which of its parameters were used. `on_begin` returns the outdated buckets."""
        self._sizes = [len(bucket) for bucket in buckets]
        self._on_bucket, self._on_begin, self._on_end = on_bucket, on_begin, on_end
        self._used = [[False] * size for size in self._sizes]
        self._arrived: list[set[int]] = []
        self._outdated: set[int] = set()
        self._next = 0
        self.running = False
        self.exchanging = True
        """Whether buckets are reported. Otherwise gradients only accumulate."""
        self.origin: Origin | None = None
        self._handles = [
            handle
            for number, bucket in enumerate(buckets)
            for position, parameter in enumerate(bucket)
            for handle in (
                parameter.register_hook(self._begin),  # type: ignore[no-untyped-call]
                parameter.register_post_accumulate_grad_hook(partial(self._arrive, number, position)),  # type: ignore[no-untyped-call]
            )
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def watch(self, outputs: object) -> None:
        """Begin at the outputs' gradients, as reentrant checkpoints run further passes within the outermost."""
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.register_hook(self._begin_at_output)  # type: ignore[no-untyped-call]

    def _begin_at_output(self, gradient: object) -> None:
        if self.origin:
            self.origin.wrapped = True
        self._begin(gradient)

    def _begin(self, _: object) -> None:
        if not self.running:
            self.running = True
            self._arrived, self._next = [set() for _ in self._sizes], len(self._sizes) - 1
            _engine.queue_callback(self._end)
            for handle in self._handles[1::2]:  # the user's hooks may change a gradient, so these must come last
                if len(hooks := handle.hooks_dict_ref() or {}) > 1 and handle.id in hooks:
                    hooks[handle.id] = hooks.pop(handle.id)
            self._outdated = self._on_begin()

    def _arrive(self, bucket: int, position: int, parameter: torch.Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        if bucket in self._outdated:
            raise InputError(
                "this backward pass belongs to parameters from before the last optimizer.step(). Either its "
                "forward pass came before that step, or an extension read a parameter outside its own module. In "
                "that case, call model.synchronize() first."
            )
        if gradient.layout != torch.strided or gradient.requires_grad:
            raise InputError("sparse gradients and backward(create_graph=True) are not supported")
        if bucket > self._next:
            raise InputError(
                "a parameter got a second gradient after its first was sent. This happens when reentrant "
                "checkpoints share a weight: pass use_reentrant=False."
            )
        self._used[bucket][position] = True
        if self.origin and not self.origin.wrapped:
            if self.origin.in_no_sync:
                return
            raise InputError(
                "this backward pass did not go through the wrapped model, so the other ranks may not expect its "
                "exchange. Call the model itself, or keep these gradients local with model.no_sync()."
            )
        self._arrived[bucket].add(position)
        while self.exchanging and self._next >= 0 and len(self._arrived[self._next]) == self._sizes[self._next]:
            self._report()

    def _end(self) -> None:
        self.running = False
        if self.origin and any(self._arrived):
            self.origin.wrapped = False
        if self.exchanging and any(self._arrived):  # torch.autograd.grad accumulates nothing
            while self._next >= 0:
                self._report()
            self._on_end()

    def _report(self) -> None:
        bucket, self._next = self._next, self._next - 1
        used, self._used[bucket] = self._used[bucket], [False] * self._sizes[bucket]
        self._on_bucket(bucket, used)


class Checkpoints:
    """A state in memory to go back to: model, optimizer, residuals and random generators."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, schedule: Any = None) -> None:
        """Without the schedule, learning rates are left alone: whatever sets them has moved on."""
        self._model, self._optimizer, self._schedule = model, optimizer, schedule
        self._device = next(model.parameters()).device
        self._saved: dict[str, Any] = {}

    def save(self, residuals: Sequence[torch.Tensor]) -> None:
        self._saved = {
            "tensors": [tensor.detach().clone() for tensor in self._tensors(residuals)],
            "optimizer": _copied(self._optimizer.state),
            "random": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
            "device": torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None,
        }
        if self._schedule:
            groups = self._optimizer.param_groups
            settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
            self._saved["schedule"] = copy.deepcopy((self._schedule.state_dict(), settings))

    def restore(self, residuals: Sequence[torch.Tensor]) -> None:
        with torch.no_grad():
            for tensor, saved in zip(self._tensors(residuals), self._saved["tensors"], strict=True):
                tensor.copy_(saved)
        self._optimizer.state.clear()
        self._optimizer.state.update(_copied(self._saved["optimizer"]))
        python, numpy, own = self._saved["random"]
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)
        if self._saved["device"] is not None:
            torch.cuda.set_rng_state(self._saved["device"], self._device)
        if self._schedule:
            state, settings = copy.deepcopy(self._saved["schedule"])
            self._schedule.load_state_dict(state)
            for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
                group.update(saved)

    def _tensors(self, residuals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [*self._model.parameters(), *self._model.buffers(), *residuals]


def _copied(state: dict[torch.Tensor, Any]) -> dict[torch.Tensor, Any]:
    return {parameter: copy.deepcopy(own) for parameter, own in state.items()}
