"""What a script can do with gradients in flight without waiting for them.

It can fetch `.grad`, zero or drop it, and multiply it by a number. Under a policy that exchanges the norms first,
it can also take its 2-norm. That is all that clipping needs, be it torch's `clip_grad_norm_`, the pair of functions
beneath that, or the script's own. Any other use waits, and sees the averaged gradient.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from testbed.runtime.training import guard
from testbed.runtime.training.clipping import HalvedGradients
from testbed.runtime.training.updates import Operation, Parameters, Place, defer, defer_zeroing, places

_USUAL = {"ord": (2,), "p": (2, "fro"), "dim": (None,), "keepdim": (False,), "dtype": (None,), "out": (None,)}


def install() -> None:
    attribute: Any = torch.Tensor.grad
    data: Any = torch.Tensor.data
    norms = (torch.linalg.vector_norm, torch.norm, torch.Tensor.norm)
    guard.shortcuts.update(dict.fromkeys(norms, _norm))
    guard.shortcuts.update(dict.fromkeys((torch.Tensor.detach, data.__get__), _alias))
    guard.shortcuts.update({torch.Tensor.zero_: _zero, torch.Tensor.requires_grad_: _keep_without_gradient})
    guard.shortcuts.update(dict.fromkeys((torch.Tensor.mul_, torch.Tensor.__imul__), _scale_one))
    guard.shortcuts.update(
        {
            attribute.__get__: _fetch,
            attribute.__set__: _assign,
            data.__set__: _assign_data,
            torch._foreach_norm: _norms,
            torch._foreach_mul_: _scale,
        }
    )


def _fetch(parameter: torch.Tensor) -> Any:
    """Where this rank has no gradient, or a policy may hold it back, only the exchange tells if there is one."""
    if not (place := _in_flight(parameter)) or place.parameter is not parameter:
        return NotImplemented
    if id(parameter) in place.pending.dropped:
        return None
    return parameter.grad if place.pending.lossless and parameter.grad is not None else NotImplemented


def _assign(parameter: torch.Tensor, gradient: Any) -> Any:
    """`p.grad *= factor` ends by assigning the gradient that is there already."""
    if not (place := _in_flight(parameter)) or place.parameter is not parameter:
        return NotImplemented
    if gradient is None:
        return defer_zeroing([parameter], set_to_none=True)
    return None if _of_gradient(gradient) and gradient is parameter.grad else NotImplemented


def _assign_data(gradient: torch.Tensor, values: Any) -> Any:
    """So does `p.grad.data *= factor`, with an alias."""
    place = _of_gradient(gradient)
    return None if place and _in_flight(gradient) and _of_gradient(values) is place else NotImplemented


def _zero(gradient: torch.Tensor) -> Any:
    if not (place := _of_gradient(gradient)) or not _in_flight(gradient):
        return NotImplemented
    defer_zeroing([place.parameter], set_to_none=False)
    return gradient


def _keep_without_gradient(gradient: torch.Tensor, requires_grad: bool = True) -> Any:
    """A module's `zero_grad` says this of each gradient, of which it is true already."""
    return gradient if _of_gradient(gradient) and not (requires_grad or gradient.requires_grad) else NotImplemented


def _alias(gradient: torch.Tensor) -> Any:
    """Scripts often take the norm of `.grad.data` or `.grad.detach()`."""
    place = _of_gradient(gradient)
    return place.pending.alias(place.bucket, gradient) if place and place.pending.watching else NotImplemented


def _scale(*args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2:
        return NotImplemented
    gradients, factor = args
    if type(factor) is torch.Tensor and not factor.dim() and not factor.requires_grad:
        factor = factor.clone()
    elif type(factor) not in (int, float):
        return NotImplemented
    later = {id(each): place.parameter for each in gradients if (place := _of_gradient(each)) and _in_flight(each)}
    now = [each for each in gradients if id(each) not in later]
    if not later or len({*map(id, later.values())}) + len(now) != len(gradients):  # one of them comes twice
        return NotImplemented
    if now:
        guard.touch_within(now)
        torch._foreach_mul_(now, factor)
    defer(Operation(partial(scale_gradients, factor)), later.values())
    return None


def _scale_one(*args: Any, **kwargs: Any) -> Any:
    return args[0] if args and _scale(args[:1], *args[1:], **kwargs) is None else NotImplemented


def scale_gradients(factor: Any, parameters: Parameters) -> None:
    if isinstance(factor, torch.Tensor) and factor.is_cpu and factor == 1:
        return
    if gradients := [each.grad for each in parameters if each.grad is not None]:
        torch._foreach_mul_(gradients, factor)


def _norms(gradients: Sequence[torch.Tensor] = (), *args: Any, **kwargs: Any) -> Any:
    usual = all(isinstance(each, int | float | str | None) for each in (*args, *kwargs.values()))
    if not usual or args not in ((), (2,)) or any(each not in _USUAL.get(key, ()) for key, each in kwargs.items()):
        return NotImplemented
    known = [_exchanged_norm(each) for each in gradients]
    if all(norm is None for norm in known):
        return NotImplemented
    guard.touch_within([each for each, norm in zip(gradients, known, strict=True) if norm is None])
    return tuple(
        torch.linalg.vector_norm(each)
        if norm is None
        else torch.scalar_tensor(norm, dtype=each.dtype, device=each.device)
        for each, norm in zip(gradients, known, strict=True)
    )


def _norm(*args: Any, **kwargs: Any) -> Any:
    found = _norms(args[:1], *args[1:], **kwargs)
    return found if found is NotImplemented else found[0]


def _exchanged_norm(gradient: torch.Tensor) -> float | None:
    """The norm that the ranks have found together, if the gradient is still the average that they exchanged.

    A rank that has already waited for the gradient takes that one too. Its own would be rounded otherwise, and the
    ranks' models would drift apart. After a step it no longer can, so then no rank does. The norms travel in single
    precision.
    """
    if not (place := _of_gradient(gradient)):
        return None
    pending, bucket, parameter = place
    pending.norm_asked = True
    halved = pending.gradients
    if not isinstance(halved, HalvedGradients) or not halved.finds_norms:
        return None
    if pending.step_begun or gradient.dtype == torch.float64:
        return None
    if id(parameter) in pending.changed:
        pending.settle([bucket])
    if bucket not in pending:
        average = pending.averages.get(id(parameter))
        if average is None or not torch.equal(gradient, average.to(gradient.dtype)):
            return None
    if not halved.norms:
        pending.wait_until(lambda: bool(halved.norms))
    return halved.norms[id(parameter)]


def _in_flight(tensor: torch.Tensor) -> Place | None:
    place = places.get(id(tensor))
    return place if place and place.bucket in place.pending else None


def _of_gradient(tensor: torch.Tensor) -> Place | None:
    """The place of the parameter whose `.grad` this is, or is an alias of, and that will keep it."""
    if not (place := places.get(id(tensor))) or id(place.parameter) in place.pending.dropped:
        return None
    return place if place.parameter.grad is place.pending.original(place.bucket, tensor) else None
