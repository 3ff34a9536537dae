"""The module that stands in for DistributedDataParallel, and what it does around each pass.

A `Replica` is what the script calls. Behind it, `BackwardHooks` say when each bucket's gradients are complete, and
the `GradientExchange` sends them by its plan. Between two steps, that also takes the `Checkpoints` that a scheduler
asks for. `ModuleBuffers` keep the ranks' buffers alike.
"""

import copy
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from testbed.core.errors import InputError
from testbed.core.program import Step
from testbed.runtime.lanes import Lanes
from testbed.runtime.training import guard
from testbed.runtime.training.clipping import HalvedGradients
from testbed.runtime.training.compression import CompressedGradients
from testbed.runtime.training.executor import UNPACED, Pacing, TrainingExecutor
from testbed.runtime.training.gradients import gradients_for
from testbed.runtime.training.parameters import Layers, in_buckets, pack, trainable, unpack
from testbed.runtime.training.updates import PendingBuckets, can_defer, defer_steps, defer_zeroing
from testbed.schedulers.base import Plan
from testbed.schedulers.topk.base import TopkPlan

_engine: Any = torch.autograd.Variable._execution_engine
_AHEAD, _CHANGED = 1, 2
"""The last byte of a broadcast of buffers says why it was sent, so that ranks notice if they disagree."""

gradients_for.register(TopkPlan, CompressedGradients)


class Replica(nn.Module):
    """One rank's model. As with DDP, the plain one is its `module`."""

    def __init__(self, module: nn.Module, exchange: "GradientExchange | None") -> None:
        """A rank that trains alone has no exchange."""
        super().__init__()
        self.module = module
        self.training = module.training
        self._exchange = exchange
        self._fingerprint = set(_fingerprint(module))
        self._origin = exchange.origin if exchange else Origin()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            raise InputError("a wrapped model cannot be compiled, as that hides when its parameters are used")
        self._origin.wrapped |= torch.is_grad_enabled()
        if not self._exchange or torch._C._current_graph_task_id() != -1:  # a checkpoint computes it again
            return self.module(*args, **kwargs)
        exchange = self._exchange
        if torch.is_grad_enabled():
            exchange.between_steps()
        if exchange.buffers:
            exchange.buffers.before_forward()
        if not torch.is_grad_enabled():
            self.synchronize()
            return self.module(*args, **kwargs)
        self._check(exchange)
        exchange.before_forward()
        exchange.backward.exchanging = not self._origin.in_no_sync
        with register_module_forward_pre_hook(guard.touch_own):
            exchange.pending.in_forward = True
            try:
                outputs = self.module(*args, **kwargs)
            finally:
                exchange.pending.in_forward = False
        exchange.backward.watch(outputs)
        if exchange.buffers and not self._origin.in_no_sync:
            exchange.buffers.after_forward()
        return outputs

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of the forward passes within it only accumulate, and are exchanged with the next ones."""
        before, self._origin.in_no_sync = self._origin.in_no_sync, True
        try:
            yield
        finally:
            self._origin.in_no_sync = before

    def synchronize(self) -> None:
        """Wait for the exchanges in flight, and apply the updates that waited for them."""
        if self._exchange:
            self._exchange.pending.settle_all()

    def flush(self) -> None:
        """Apply what a lossy policy still holds back. Every rank must call it, after an optimizer's step."""
        if self._exchange:
            self._exchange.flush()

    def report_loss(self, loss: torch.Tensor | float) -> None:
        """Call it before `loss.backward()`, for the guard of `deft`, which needs to know the size of the loss."""
        if self._exchange:
            self._exchange.loss = loss.detach() if isinstance(loss, torch.Tensor) else loss

    def train(self, mode: bool = True) -> Self:
        if not mode:  # torch's fused inference kernels would pass a guarded parameter by
            self.synchronize()
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._exchange:
            defer_zeroing(self._exchange.pending, list(self.parameters()), set_to_none)
        else:
            self.module.zero_grad(set_to_none)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> NoReturn:
        raise InputError("a wrapped model holds connections: copy or save model.module, or a state_dict")

    def _check(self, exchange: "GradientExchange") -> None:
        if exchange.backward.running:
            raise InputError("the last backward pass failed halfway, so the ranks are out of step: start again")
        if not self._fingerprint.issuperset(_fingerprint(self.module)):
            raise InputError(
                "a parameter was added, unfrozen, moved or converted after the model was wrapped, and would not be "
                "exchanged. Do that first. To thaw layers later, wrap them unfrozen and then freeze them."
            )


def _fingerprint(model: nn.Module) -> list[tuple[object, ...]]:
    """What must stay as it was when the model was wrapped. Freezing a parameter later only leaves it unused."""
    return [(id(each), each.dtype, each.device, each.shape) for each in model.parameters() if each.requires_grad]


class GradientExchange:
    """Connects a model's backward pass and its optimizer to a plan. Call `follow` before the first pass."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, rank: int, schedule: Any = None) -> None:
        """Without the schedule, a checkpoint leaves learning rates alone: whatever sets them has moved on."""
        self.model, self.optimizer, self.rank, self._schedule = model, optimizer, rank, schedule
        self.parameters = trainable(model)
        self.origin = Origin()
        self.buffers: ModuleBuffers | None = None
        self.loss: torch.Tensor | float = math.nan
        """The latest loss that the script has reported."""
        self._checkpoints = Checkpoints(model, optimizer, schedule)

    def follow(
        self, plan: Plan, layers: Layers, lanes: Lanes, program: Iterable[Step], pacing: Pacing = UNPACED
    ) -> None:
        """Exchange by this plan, once the new `executor` has been started."""
        buckets = in_buckets(plan, layers, self.parameters)
        self._clip = plan.clip if plan.waits_to_clip else None
        self._gradients = (
            HalvedGradients(plan, buckets, lanes)
            if plan.scheduler_class.clips
            else gradients_for(plan, buckets, lanes, self.rank)
        )
        self.executor = TrainingExecutor(program, plan.start(self.rank), self._gradients, pacing)
        self.pending = PendingBuckets(self._gradients, self.executor)
        self.backward = BackwardHooks(
            buckets, self.pending.hand_over, self.before_backward, self.after_backward, self.origin
        )

    def defer_steps(self) -> bool:
        """Let the optimizer's steps wait for each bucket alone. False if it does not allow that."""
        if allowed := can_defer(self.optimizer):
            defer_steps(self.optimizer, lambda: self.pending, self.before_step)
        return allowed

    def before_forward(self) -> None:
        """A forward pass with gradients begins."""

    def before_backward(self) -> set[int]:
        """A backward pass begins. Return the buckets that still lacked a step."""
        return self.pending.before_backward()

    def after_backward(self) -> None:
        self.pending.after_backward()
        self._clip_at_barrier()

    def before_step(self) -> None:
        """The optimizer's step is about to be deferred."""

    def between_steps(self) -> None:
        """Save or restore what is due. Call it after the optimizer's step, and before anything random follows."""
        for checkpoint in self.executor.take_checkpoints():
            self.pending.settle_all()
            (self._checkpoints.restore if checkpoint.restore else self._checkpoints.save)(self._gradients.state())

    def flush(self) -> None:
        """Apply the gradients that the scheduler holds back. Each update is in `.grad` for one step."""
        self.pending.settle_all()
        self.executor.flush()
        self.between_steps()
        while self._gradients.has_update(0):
            for bucket in range(len(self.executor.buckets)):
                for parameter, average in self._gradients.averages(bucket):
                    parameter.grad = average.to(parameter.dtype, copy=True)
            self._clip_at_barrier()
            self.optimizer.step()
            if self._schedule:
                self._schedule.step()
            self.model.zero_grad()

    def _clip_at_barrier(self) -> None:
        if self._clip:
            self.pending.settle_all()
            clip_grad_norm_(self.parameters.values(), self._clip)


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
        on_bucket: Callable[[int, list[bool]], None],
        on_begin: Callable[[], set[int]] = set,
        on_end: Callable[[], None] = lambda: None,
        origin: Origin | None = None,
    ) -> None:
        """`on_bucket` also hears which of its parameters were used. `on_begin` returns the outdated buckets."""
        self._sizes = [len(bucket) for bucket in buckets]
        self._on_bucket, self._on_begin, self._on_end, self._origin = on_bucket, on_begin, on_end, origin
        self._used = [[False] * size for size in self._sizes]
        self._arrived: list[set[int]] = []
        self._outdated: set[int] = set()
        self._next = 0
        self.running = False
        self.exchanging = True
        """Whether buckets are reported. Otherwise gradients only accumulate."""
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
        if self._origin:
            self._origin.wrapped = True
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
        if self._origin and not self._origin.wrapped:
            if self._origin.in_no_sync:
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
        if self._origin and any(self._arrived):
            self._origin.wrapped = False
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

    def __init__(self, model: nn.Module, optimizer: Optimizer, schedule: Any) -> None:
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


class ModuleBuffers:
    """Gives every rank the first rank's buffers, such as batch-norm statistics, before each forward pass.

    DDP broadcasts them at that moment. Without a barrier they would then wait behind gradients, and hold up the
    first layer. So they leave at the end of the forward pass before, when the link is idle.
    """

    def __init__(self, module: nn.Module, group: Any) -> None:
        self._module = module
        self._group = group
        self._sent: tuple[Any, torch.Tensor] | None = None
        self._own = torch.empty(0)
        self._versions: list[tuple[int, int]] = []

    def after_forward(self) -> None:
        if buffers := list(self._module.buffers()):
            self._own, self._versions = pack(buffers), _versions(buffers)
            self._sent = self._broadcast(self._own, _AHEAD)

    def before_forward(self) -> None:
        if not self._sent:
            return
        sent, self._sent = self._sent, None
        buffers, values = list(self._module.buffers()), _received(*sent, _AHEAD)
        now = pack(buffers)
        if _versions(buffers) != self._versions or not torch.equal(now, self._own):  # as by load_state_dict
            values = _received(*self._broadcast(now, _CHANGED), _CHANGED)
        if self._group.rank() != 0:
            unpack(values, buffers)

    def _broadcast(self, values: torch.Tensor, kind: int) -> tuple[Any, torch.Tensor]:
        message = torch.cat([values, torch.tensor([kind], dtype=torch.uint8)])
        return self._group.broadcast(message, 0), message


def _received(work: Any, message: torch.Tensor, kind: int) -> torch.Tensor:
    work.wait()
    if message[-1] != kind:
        raise InputError(
            "only some ranks changed the model's buffers between two forward passes. Change them on all ranks, "
            "or pass broadcast_buffers=False."
        )
    return message[:-1]


def _versions(buffers: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]
