"""Hear of a tensor's next use, wherever that is, so that nobody can read values that are out of date.

Hooks on modules would miss tied weights, a weight that another module reads, and the user's own code. So the guard
is on the tensor itself, and has three layers:

1. A guarded tensor has another class for a while, whose every Python operation first calls back.
2. A withheld tensor also has another dispatch key, which calls back from any operator: those of TorchScript, of
   `torch.tensor`, and of compiled extensions too.
3. And it has no memory. Whatever passes both and asks for its address gets an error from torch.

Only another tensor on the same memory is out of reach. `is_shared` tells of those, which must
be guarded too, or else the update is not deferred.
"""

import copy
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

shortcuts: dict[object, Callable[..., Any]] = {}
"""Functions that may be answered without a use of their guarded tensors. A shortcut may return NotImplemented."""

_guards: dict[int, tuple[torch.Tensor, Callable[[], None]]] = {}
_withheld: dict[int, torch.Tensor] = {}

# torch keeps this key for a library of its own, and has no kernel for it. It comes before autograd's.
_KEY = "DeferredInit"
_KEYS = torch._C.DispatchKeySet(cast(Any, torch._C._parse_dispatch_key(_KEY)))

_ATTRIBUTES = (
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "is_cpu", "is_cuda", "is_meta",
    "is_sparse", "grad_fn", "itemsize", "nbytes",
)  # fmt: skip
_METHODS = ("size", "dim", "numel", "element_size", "stride", "is_floating_point", "is_complex", "__len__")
_BLIND_TO_VALUES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES]
    + [getattr(torch.Tensor, name) for name in _METHODS]
)


def uncompiled(function: Function, *, recursive: bool = True) -> Function:
    """Keep torch.compile out of a function. Unless that is recursive, it still compiles what the function calls."""
    return cast(Function, torch._disable_dynamo(function, recursive))


@uncompiled
def _hear_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if shortcut := shortcuts.get(function):
        with torch._C.DisableTorchFunctionSubclass():
            if (answer := shortcut(*args, **kwargs)) is not NotImplemented:
                return answer
    if function not in _BLIND_TO_VALUES:
        touch_within((args, kwargs))
        if any(kind not in (Guarded, GuardedTensor, torch.Tensor) for kind in types):
            # Another subclass has a say, now that these have none.
            args, kwargs = tree_map_only(GuardedTensor, _plain, (args, kwargs))
            return function(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


class Guarded(nn.Parameter):
    __torch_function__: Any = classmethod(_hear_function)

    # These two would make their copy of this class.
    def __deepcopy__(self, memo: Any) -> Any:
        touch(self)
        return nn.Parameter.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        touch(self)
        return nn.Parameter.__reduce_ex__(self, protocol)  # type: ignore[no-untyped-call]


class GuardedTensor(torch.Tensor):
    """A gradient, or a part of an optimizer's state."""

    __torch_function__: Any = classmethod(_hear_function)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    touch(tensor)
    return alias_of(tensor)


_GUARDED_CLASS: dict[type, type] = {nn.Parameter: Guarded, torch.Tensor: GuardedTensor}
_PLAIN_CLASS = {guarded: plain for plain, guarded in _GUARDED_CLASS.items()}
CLASSES = frozenset((*_GUARDED_CLASS, *_PLAIN_CLASS))
"""The classes of the tensors that can be guarded."""
# torch chooses its kernels by exact class, and must choose the same ones as without a guard.
for _module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
    importlib.import_module(_module)._foreach_supported_types.extend(_PLAIN_CLASS)


def guard(tensors: Iterable[torch.Tensor], callback: Callable[[], None]) -> None:
    """Call back before each use of these tensors, until they are released."""
    for tensor in tensors:
        _guards[id(tensor)] = tensor, callback
        tensor.__class__ = _GUARDED_CLASS.get(type(tensor), type(tensor))


def withhold(tensors: Iterable[torch.Tensor]) -> None:
    """Take the values of these guarded tensors away. Their callback must restore or release them, or raise."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        for tensor in tensors:
            if id(tensor) not in _withheld:
                _withheld[id(tensor)] = tensor.data
                tensor.data = _stand_in(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def restore(tensors: Iterable[torch.Tensor]) -> None:
    """Give them their values back. Python's operations still call back, as another thread's must."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        for tensor in tensors:
            if (values := _withheld.pop(id(tensor), None)) is not None:
                tensor.data = values


def release(tensors: Iterable[torch.Tensor]) -> None:
    restore(tensors := list(tensors))
    for tensor in tensors:
        if _guards.pop(id(tensor), None):
            tensor.__class__ = _PLAIN_CLASS.get(type(tensor), type(tensor))


def touch(tensor: object) -> None:
    """Act as if it were used."""
    if found := _guards.get(id(tensor)):
        found[1]()


@uncompiled
def touch_within(value: object) -> None:
    within = [value]
    for each in within:
        if isinstance(each, list | tuple | dict):
            within += each.values() if isinstance(each, dict) else each
        else:
            touch(each)


def touch_all(*_: object) -> None:
    touch_within([tensor for tensor, _ in _guards.values()])


def is_shared(memory: int, known: int = 1) -> bool:
    """True if more than these many tensors are on this memory, such as a view or a NumPy array."""
    return torch._C._storage_Use_Count(memory) >= _USUAL_USERS + known


def memory_of(tensor: torch.Tensor) -> int:
    """The identity of the storage that holds its values."""
    return cast(int, _withheld.get(id(tensor), tensor).untyped_storage()._cdata)


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """Another tensor on its values as they are now, without a guard."""
    with torch._C.DisableTorchFunctionSubclass():
        return _withheld.get(id(tensor), tensor).detach()


# The count includes torch's own references, which differ between its releases.
_probe = torch.zeros(1, device="cpu")
_USUAL_USERS = torch._C._storage_Use_Count(memory_of(_probe))


class _Hollow(torch.Tensor):
    """Only a subclass with this method can be made without memory. It is never called."""

    __torch_dispatch__: Any = classmethod(lambda *_, **__: NotImplemented)


@functools.cache
def _stand_in(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A plain tensor of this kind, with the guard's dispatch key and no memory."""
    with _disable_current_modes(), torch.inference_mode(False), torch._C._DisableTorchDispatch():
        plain = torch.empty(0, dtype=dtype, device=device)
        plain.data = _Hollow._make_wrapper_subclass(
            _Hollow, shape, strides, dtype=dtype, device=device, _extra_dispatch_keys=_KEYS
        )
    torch._C._set_throw_on_mutable_data_ptr(plain)
    return plain


@uncompiled
def _hear_operator(operator: Any, *args: Any, **kwargs: Any) -> Any:
    touch_within((args, kwargs))
    # Were a tensor still withheld, torch would now refuse to read it.
    with torch._C.DisableTorchFunctionSubclass(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        return operator(*args, **kwargs)


_library: Any = torch.library.Library("_", "IMPL")  # type: ignore[no-untyped-call]
_library.fallback(_hear_operator, _KEY)
