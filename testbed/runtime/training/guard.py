"""Hear of a parameter's next use, wherever that is.

A guarded parameter has another class for a while, whose every operation first calls back. Hooks on modules would
miss tied weights, a weight that another module reads, and the user's own code.

Values can still be read past a guard, through another tensor or an older reference. `shares_memory` and
`kept_gradients` find those cases, in which an update must not be deferred.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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
    """Call back before the next use of any of these parameters. The callback must release them, or raise."""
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


def shares_memory(parameter: torch.Tensor) -> bool:
    """True if a view, a NumPy array or a state_dict of this parameter is alive."""
    return _storage_users(parameter) > _USUAL_USERS


def kept_gradients(parameters: Sequence[torch.Tensor]) -> set[int]:
    """The ids of the parameters whose `.grad` someone else holds, or has a view of."""
    # Gradients may share memory with each other, as when their parameters were concatenated.
    storages = {id(each): each.grad.untyped_storage()._cdata for each in parameters if each.grad is not None}
    sharers = Counter(storages.values())
    return {
        id(each)
        for each in parameters
        if each.grad is not None
        and (
            _gradient_references(each) > _USUAL_REFERENCES
            or _storage_users(each.grad) >= _USUAL_USERS + sharers[storages[id(each)]]
        )
    }


def _storage_users(parameter: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(parameter.untyped_storage()._cdata)


def _gradient_references(parameter: torch.Tensor) -> int:
    return sys.getrefcount(parameter.grad)


# Both counts include torch's own references, which differ between its releases.
with torch.inference_mode(False):
    _probe = torch.nn.Parameter(torch.zeros(1, device="cpu"))
    _probe.grad = torch.zeros(1, device="cpu")
_USUAL_USERS, _USUAL_REFERENCES = _storage_users(_probe), _gradient_references(_probe)
