"""Connect a model's backward pass and its optimizers to a plan."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from testbed.core.program import Step
from testbed.runtime.lanes import Lanes
from testbed.runtime.training import guard, lazy_gradients
from testbed.runtime.training.backward import BackwardHooks, Origin
from testbed.runtime.training.checkpoints import Checkpoints
from testbed.runtime.training.clipping import HalvedGradients
from testbed.runtime.training.compression import CompressedGradients
from testbed.runtime.training.executor import UNPACED, Pacing, TrainingExecutor
from testbed.runtime.training.gradients import gradients_for
from testbed.runtime.training.module_buffers import ModuleBuffers
from testbed.runtime.training.optimizers import defer_steps
from testbed.runtime.training.parameters import Layers, in_buckets, trainable
from testbed.runtime.training.updates import Operation, Parameters, PendingBuckets, defer
from testbed.schedulers.base import Plan
from testbed.schedulers.halves import InHalvesPlan
from testbed.schedulers.striping import StripedPlan
from testbed.schedulers.topk.base import TopkPlan

gradients_for.register(TopkPlan, CompressedGradients)
gradients_for.register(InHalvesPlan, HalvedGradients)
gradients_for.register(StripedPlan, lambda plan, *more: gradients_for.dispatch(type(plan.whole))(plan, *more))
lazy_gradients.install()


class GradientExchange:
    """Sends each bucket by the plan when its gradients are complete. Call `follow` before the first pass."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, rank: int, schedule: Any = None) -> None:
        """Without the schedule, a checkpoint leaves learning rates alone: whatever sets them has moved on."""
        self.model, self.rank, self._schedule = model, rank, schedule
        self.optimizers = [optimizer] if optimizer else []
        self.parameters = trainable(model)
        self.origin = Origin()
        self.buffers: ModuleBuffers | None = None
        self.loss: torch.Tensor | float = math.nan
        """The latest loss that the script has reported."""
        self.steps = self.deferred_steps = 0
        self.last_barrier = ""
        """Why a step last waited for the whole exchange, though the plan has no barrier."""
        self.retired = False
        """Whether another wrapper has taken its parameters over."""
        self._checkpoints = Checkpoints(model, self.optimizers, schedule)

    def follow(
        self, plan: Plan, layers: Layers, lanes: Lanes, program: Iterable[Step], pacing: Pacing = UNPACED
    ) -> None:
        """Exchange by this plan, once the new `executor` has been started."""
        buckets = in_buckets(plan, layers, self.parameters)
        self._plan = plan
        self._gradients = gradients_for(plan, buckets, lanes, self.rank)
        self.executor = TrainingExecutor(program, plan.start(self.rank), self._gradients, pacing)
        self.pending = PendingBuckets(self._gradients, self.executor, lossless=len(plan.buffers) == 1)
        self.backward = BackwardHooks(
            buckets, self.pending.hand_over, self.pending.before_backward, self.after_backward, self.origin
        )

    def defer_steps(self) -> None:
        """Let the optimizers' steps wait for each bucket alone, where they allow that."""
        for optimizer in self.optimizers:
            defer_steps(optimizer)

    def before_forward(self, at_once: Sequence[torch.Tensor]) -> None:
        """A forward pass with gradients begins, in which a compiled graph needs these parameters from the start."""
        guard.touch_within(at_once)

    def after_backward(self) -> None:
        """Make the buckets pending, and clip them if the plan's job does."""
        self.pending.after_backward()
        self._clip()

    def between_steps(self) -> None:
        """Save or restore what is due. Call it after the optimizer's step, and before anything random follows."""
        for checkpoint in self.executor.take_checkpoints():
            self.pending.settle_all()
            (self._checkpoints.restore if checkpoint.restore else self._checkpoints.save)(self._gradients.state())

    def flush(self, clip: float | None = None) -> None:
        """Apply the gradients that the scheduler holds back. Each update is in `.grad` for one step."""
        self.pending.settle_all()
        self.executor.flush()
        self.between_steps()
        while self._gradients.has_update(0):
            for bucket in range(len(self.executor.buckets)):
                for parameter, average in self._gradients.averages(bucket):
                    parameter.grad = average.to(parameter.dtype, copy=True)
            if limit := clip or self._plan.clip:
                clip_grad_norm_(self.parameters.values(), limit)
            for optimizer in self.optimizers:
                optimizer.step()
            if self._schedule:
                self._schedule.step()
            self.model.zero_grad()

    def _clip(self) -> None:
        limit, halved = self._plan.clip, self._gradients
        if limit and isinstance(halved, HalvedGradients):

            def scale(some: Parameters) -> None:
                lazy_gradients.scale_gradients(halved.clip_factor(limit), some)

            defer(Operation(scale), self.parameters.values())
        elif limit:
            self.pending.settle_all()
            clip_grad_norm_(self.parameters.values(), limit)
