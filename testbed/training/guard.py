"""Hear of a parameter's next use, wherever that is.

A guarded parameter has another class for a while, whose every operation first calls back. Hooks on modules would
miss tied weights, a weight that another module reads, and the user's own code.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

_callbacks: dict[int, Callable[[], None]] = {}

_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "is_cuda", "is_meta")
_METHODS = ("size", "dim", "numel", "element_size", "stride", "is_floating_point", "__len__")
_BLIND_TO_VALUES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES]
    + [getattr(torch.Tensor, name) for name in _METHODS]
)


class Guarded(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _BLIND_TO_VALUES:
            _touch_within((args, kwargs))
            if any(kind is not Guarded and kind is not torch.Tensor for kind in types):
                return function(*args, **kwargs or {})  # another subclass has a say, now that these have none
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    # These two would make their copy of this class.
    def __deepcopy__(self, memo: Any) -> Any:
        touch(self)
        return nn.Parameter.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        touch(self)
        return nn.Parameter.__reduce_ex__(self, protocol)  # type: ignore[no-untyped-call]


def guard(parameters: Iterable[torch.Tensor], callback: Callable[[], None]) -> None:
    """`callback` must release them, or raise."""
    for parameter in parameters:
        _callbacks[id(parameter)] = callback
        parameter.__class__ = Guarded


def release(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if _callbacks.pop(id(parameter), None):
            parameter.__class__ = nn.Parameter


def touch(parameter: object) -> None:
    if callback := _callbacks.get(id(parameter)):
        callback()


def touch_own(module: nn.Module, inputs: object) -> None:
    """A forward pre-hook, for modules whose compiled extensions read a parameter without torch's knowledge."""
    for parameter in module._parameters.values():
        touch(parameter)


def _touch_within(value: object) -> None:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _touch_within(item)
    else:
        touch(value)
