"""Find out whether values can be read past a guard, through another tensor or an older reference."""

import sys
from collections import Counter
from collections.abc import Sequence

import torch


def shares_memory(parameter: torch.Tensor) -> bool:
    """True if a view, a NumPy array or a state_dict of it is alive."""
    return _storage_users(parameter) > _USUAL_USERS


def kept_gradients(parameters: Sequence[torch.Tensor]) -> set[int]:
    """The ids of those whose `.grad` someone else holds, or has a view of."""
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
