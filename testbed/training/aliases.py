"""Find out whether values can be read past a guard, through another tensor or an older reference."""

import sys

import torch


def shares_memory(parameter: torch.Tensor) -> bool:
    """True if a view, a NumPy array or a state_dict of it is alive."""
    return _storage_users(parameter) > _USUAL_USERS


def gradient_is_kept(parameter: torch.Tensor) -> bool:
    """True if someone else holds its `.grad`."""
    return parameter.grad is not None and _gradient_references(parameter) > _USUAL_REFERENCES


def _storage_users(parameter: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(parameter.untyped_storage()._cdata)


def _gradient_references(parameter: torch.Tensor) -> int:
    return sys.getrefcount(parameter.grad)


# Both counts include torch's own references, which differ between its releases.
with torch.inference_mode(False):
    _probe = torch.nn.Parameter(torch.zeros(1, device="cpu"))
    _probe.grad = torch.zeros(1, device="cpu")
_USUAL_USERS, _USUAL_REFERENCES = _storage_users(_probe), _gradient_references(_probe)
