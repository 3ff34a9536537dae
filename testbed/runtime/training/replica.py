"""The module that stands in for DistributedDataParallel, and what it does around each forward pass."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.distributed.algorithms.join import Joinable
from torch.distributed.utils import _to_kwargs

from testbed.core.errors import InputError
from testbed.runtime.training.backward import Origin
from testbed.runtime.training.ddp_surface import Wrapper, refuse_inherited
from testbed.runtime.training.exchange import GradientExchange
from testbed.runtime.training.guard import uncompiled
from testbed.runtime.training.opaque import OpaqueCalls
from testbed.runtime.training.parameters import ignored_names, trainable
from testbed.runtime.training.updates import defer_zeroing

_OWN = (
    "module", "no_sync", "synchronize", "flush", "report_loss", "require_backward_grad_sync",
    "broadcast_buffers", "device_ids",
)  # fmt: skip
"""The attributes that are the wrapper's even if the model has them too, as its work depends on them."""


class _Absent:
    """Hides an inherited attribute, so that `__getattr__` is asked for it."""

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError


class Replica(Wrapper):
    """One rank's model. As with DDP, the plain one is its `module`. It runs none of DDP's own exchange."""

    device_ids: list[int] | None = None
    output_device: int | None = None
    dim = 0
    find_unused_parameters = require_forward_param_sync = True
    static_graph = gradient_as_bucket_view = False
    bucket_bytes_cap = 25 * 2**20
    """torch.compile cuts a graph into parts of this size, so that their gradients can leave one by one."""

    def __init__(self, module: nn.Module, exchange: GradientExchange | None) -> None:
        """A rank that trains alone has no exchange."""
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.module = module
        self.training = module.training
        self.parameters_to_ignore = ignored_names(module)
        self.device = next(iter(trainable(module).values())).device
        self.device_type = self.device.type
        self.broadcast_buffers = bool(exchange and exchange.buffers)
        self.reducer: Any = _Reducer(exchange)
        self._exchange = exchange
        self._fingerprint = set(_fingerprint(module))
        self._origin = exchange.origin if exchange else Origin()

    @property
    def steps(self) -> int:
        """The number of steps that its optimizers have made with exchanged gradients."""
        return self._exchange.steps if self._exchange else 0

    @property
    def deferred_steps(self) -> int:
        """The number of those steps whose exchange was left to the next forward pass."""
        return self._exchange.deferred_steps if self._exchange else 0

    @property
    def last_barrier(self) -> str:
        """Why a step last waited for the whole exchange, if it is known and the policy itself would not have."""
        return self._exchange.last_barrier if self._exchange else ""

    @property
    def require_backward_grad_sync(self) -> bool:
        """While it is false, gradients of forward passes only accumulate, and are exchanged with the next ones."""
        return not self._origin.in_no_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._origin.in_no_sync = not required

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            (args,), (kwargs,) = _to_kwargs(args, kwargs, self.device, False)
        calls = self._begin_forward()
        try:
            with self._inside_ddp_forward():
                outputs = self.module(*args, **kwargs)
        finally:
            if calls:
                self._leave_forward(calls)
        if calls:
            self._end_forward(outputs)
        return outputs

    forward = uncompiled(_forward, recursive=False)

    @uncompiled
    def _begin_forward(self) -> OpaqueCalls | None:
        """None unless a backward pass may follow that the exchange has yet to hear of."""
        self._origin.wrapped |= torch.is_grad_enabled()
        if not (exchange := self._exchange) or torch._C._current_graph_task_id() != -1:  # a checkpoint, once more
            return None
        if torch.is_grad_enabled():
            exchange.between_steps()
        if exchange.buffers and self.broadcast_buffers:
            exchange.buffers.before_forward()
        if not torch.is_grad_enabled():
            self.synchronize()
            return None
        self._check(exchange)
        exchange.backward.exchanging = self.require_backward_grad_sync
        calls = OpaqueCalls(self.module)
        exchange.before_forward(calls.at_once)
        calls.open()
        exchange.pending.in_forward = True
        return calls

    @uncompiled
    def _leave_forward(self, calls: OpaqueCalls) -> None:
        assert self._exchange
        self._exchange.pending.in_forward = False
        calls.close()

    @uncompiled
    def _end_forward(self, outputs: object) -> None:
        assert self._exchange
        self._exchange.backward.watch(outputs, exchanged=self.require_backward_grad_sync)
        if self._exchange.buffers and self.broadcast_buffers and self.require_backward_grad_sync:
            self._exchange.buffers.after_forward()

    @uncompiled
    def synchronize(self) -> None:
        if self._exchange:
            self._exchange.pending.settle_all()

    def flush(self, max_norm: float | None = None) -> None:
        if self._exchange:
            self._exchange.flush(max_norm)

    def report_loss(self, loss: torch.Tensor | float) -> None:
        if self._exchange:
            self._exchange.loss = loss.detach() if isinstance(loss, torch.Tensor) else loss

    def train(self, mode: bool = True) -> Self:
        if not mode:  # torch's fused inference kernels would pass a guarded parameter by
            self.synchronize()
        return nn.Module.train(self, mode)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        defer_zeroing(self.parameters(), set_to_none)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Lightning asks for it at its end. None of DDP's statistics apply."""
        return {}

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def give_way_to_model(self) -> None:
        """Where the model has an attribute that DDP has too, such as `dim`, show the model's."""
        shared = {name for name in dir(self) if not name.startswith("_") and hasattr(self.module, name)}
        names = shared - {*dir(nn.Module()), *_OWN}
        for name in names:
            vars(self).pop(name, None)
        kind, hidden = type(self), dict.fromkeys(names, _Absent())
        self.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__} | hidden)

    def _check(self, exchange: GradientExchange) -> None:
        if exchange.retired:
            raise InputError(
                "some of this model's parameters have been wrapped again, and only the later wrapper can train "
                "them. If two models share a weight, wrap one module that holds both."
            )
        if exchange.backward.running:
            raise InputError("the last backward pass failed halfway, so the ranks are out of step: start again")
        if not self._fingerprint.issuperset(_fingerprint(self.module)):
            raise InputError(
                "a parameter was added, unfrozen, moved or converted after the model was wrapped, and would not be "
                "exchanged. Do that first, or wrap model.module again."
            )


refuse_inherited(Replica)


class _Reducer:
    """The two calls with which Lightning and accelerate ask DDP to exchange the next backward pass."""

    def __init__(self, exchange: GradientExchange | None) -> None:
        self._exchange = exchange

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        if self._exchange:
            self._exchange.origin.wrapped = self._exchange.backward.exchanging = True


def _fingerprint(model: nn.Module) -> list[tuple[object, ...]]:
    """What must stay as it was when the model was wrapped. Freezing a parameter later only leaves it unused."""
    with torch._C.DisableTorchFunctionSubclass():
        return [(id(each), each.dtype, each.device, each.shape) for each in trainable(model).values()]
