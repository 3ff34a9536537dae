"""What a wrapped model must offer, and must refuse, to be taken for a DistributedDataParallel."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from testbed.core.errors import InputError
from testbed.runtime.training.guard import uncompiled

_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
_HONOURED = (
    "self", "module", "device_ids", "broadcast_buffers", "forward_sync_buffers", "init_sync", "process_group",
    "bucket_cap_mb",
)  # fmt: skip
# Each of these only tunes DDP's own exchange, or is not used by DDP either.
_HARMLESS = (
    "output_device", "dim", "find_unused_parameters", "check_reduction", "gradient_as_bucket_view", "static_graph",
    "skip_all_reduce_unused_params", "batched_grad_copy",
)  # fmt: skip
_INHERITED = ("no_sync", "scatter", "to_kwargs", "gather", "_inside_ddp_forward")
"""The methods of DDP that need nothing of its exchange."""


class Wrapper(DistributedDataParallel):
    """What `wrap` returns under every policy, so that a script need not change with its policy."""

    def synchronize(self) -> None:
        """Wait for the exchanges in flight, and apply the updates that waited for them."""

    def flush(self, max_norm: float | None = None) -> None:
        """Apply what a lossy policy holds back, clipped to this norm. Every rank must call it, after a step."""

    def report_loss(self, loss: torch.Tensor | float) -> None:
        """Call it before `loss.backward()`, for the guard of `deft`, which needs to know the size of the loss."""

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip all gradients as torch's function of this name does, and return their norm from before that."""
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":  # without it, `prepare` puts a second DDP round this one
            return _suits_accelerate()
        return super().__getattr__(name)

    def take_signature(self) -> None:
        """Give `forward` the model's own signature, from which a Trainer learns its inputs and labels."""
        kind = type(self)
        inherited: Callable[..., Any] = kind.forward

        def forward(self: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            return inherited(self, *args, **kwargs)

        with suppress(ValueError):  # a scripted model tells none
            own = inspect.signature(self.module.forward)
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            signed = uncompiled(forward, recursive=False)
            vars(signed)["__signature__"] = own.replace(parameters=[first, *own.parameters.values()])
            self.__class__ = type(kind.__name__, (kind,), {"forward": signed, "__module__": kind.__module__})


def _suits_accelerate() -> bool:
    """accelerate passes a prepared model by, so it would not put that under autocast."""
    state = sys.modules.get("accelerate.state")
    if state and state.AcceleratorState._shared_state and state.AcceleratorState().mixed_precision != "no":
        raise InputError(
            "accelerate cannot add mixed precision to a model that is already wrapped. Give it the plain model, "
            "and start the script with `testbed wrap`."
        )
    return True


def ddp_arguments(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Each of DDP's arguments by name, with its default if it is not given."""
    try:
        bound = _SIGNATURE.bind(None, *args, **kwargs)
    except TypeError as error:
        raise InputError(f"DistributedDataParallel {error}") from None
    bound.apply_defaults()
    return bound.arguments


def refuse_options(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _HONOURED + _HARMLESS and value is not _SIGNATURE.parameters[name].default:
            raise unsupported(f"option {name}")


def refuse_inherited(kind: type) -> None:
    """Make each method of DDP that this class does not replace, and that would not work, say so."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise unsupported(f"{name}()")

        return refuse

    for name, value in vars(DistributedDataParallel).items():
        if inspect.isfunction(value) and name not in vars(kind) and name not in _INHERITED:
            setattr(kind, name, refusal(name))


def unsupported(what: str) -> InputError:
    return InputError(f"DistributedDataParallel's {what} is supported only under the policy ddp")
