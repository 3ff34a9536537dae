"""The module that stands in for DistributedDataParallel, and the broadcast of its buffers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from testbed.core.errors import InputError
from testbed.runtime.training import guard
from testbed.runtime.training.exchange import GradientExchange, Origin
from testbed.runtime.training.parameters import pack, unpack
from testbed.runtime.training.updates import defer_zeroing

_AHEAD, _CHANGED = 1, 2
"""The last byte of a broadcast of buffers says why it was sent, so that ranks notice if they disagree."""


class Replica(nn.Module):
    """One rank's model. As with DDP, the plain one is its `module`."""

    def __init__(
        self,
        module: nn.Module,
        exchange: Callable[[], GradientExchange] | None,
        buffers: "ModuleBuffers | None" = None,
        *,
        before_forward: Callable[[], None] = lambda: None,
        step: Callable[[], None] = lambda: None,
        on_loss: Callable[[torch.Tensor | float], None] = lambda _: None,
    ) -> None:
        """`exchange` gives the current one, and is None for a rank that trains alone. `flush` calls `step`."""
        super().__init__()
        self.module = module
        self.training = module.training
        self._exchange = exchange
        self._shared_buffers = buffers
        self._before_forward = before_forward
        self._step = step
        self._on_loss = on_loss
        self._fingerprint = set(_fingerprint(module))
        self._origin = Origin()
        if exchange:
            exchange().backward.origin = self._origin

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            raise InputError("a wrapped model cannot be compiled, as that hides when its parameters are used")
        self._origin.wrapped |= torch.is_grad_enabled()
        if not self._exchange or torch._C._current_graph_task_id() != -1:  # a checkpoint computes it again
            return self.module(*args, **kwargs)
        exchange = self._exchange()
        if torch.is_grad_enabled():
            exchange.between_steps()
        if self._shared_buffers:
            self._shared_buffers.before_forward()
        if not torch.is_grad_enabled():
            self.synchronize()
            return self.module(*args, **kwargs)
        self._check(exchange)
        self._before_forward()
        exchange.backward.exchanging = not self._origin.in_no_sync
        with register_module_forward_pre_hook(guard.touch_own):
            exchange.pending.in_forward = True
            try:
                outputs = self.module(*args, **kwargs)
            finally:
                exchange.pending.in_forward = False
        exchange.backward.watch(outputs)
        if self._shared_buffers and not self._origin.in_no_sync:
            self._shared_buffers.after_forward()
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
            self._exchange().pending.settle_all()

    def flush(self) -> None:
        """Apply what a lossy policy still holds back. Every rank must call it, after an optimizer's step."""
        if self._exchange:
            self._exchange().flush(self._step)

    def report_loss(self, loss: torch.Tensor | float) -> None:
        """Call it before `loss.backward()`, for the guard of `deft`, which needs to know the size of the loss."""
        self._on_loss(loss.detach() if isinstance(loss, torch.Tensor) else loss)

    def train(self, mode: bool = True) -> Self:
        if not mode:  # torch's fused inference kernels would pass a guarded parameter by
            self.synchronize()
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._exchange:
            defer_zeroing(self._exchange().pending, list(self.parameters()), set_to_none)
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

    def _check(self, exchange: GradientExchange) -> None:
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
