"""Know the tensors of a model's state_dicts, so that they can be guarded along with their parameters.

They share the parameters' memory, and many scripts keep their last checkpoint in a variable until they end.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from testbed.runtime.training import guard

_views = defaultdict[int, WeakValueDictionary[int, torch.Tensor]](WeakValueDictionary)


def note_state_dicts(model: nn.Module) -> None:
    for module in model.modules():
        if module._parameters:
            module._state_dict_hooks[-1] = _Hook()  # torch's own keys count up from 0


def views_of(parameter: torch.Tensor) -> list[torch.Tensor]:
    """The tensors of live state_dicts that show this parameter's values."""
    if not (views := _views.get(id(parameter))):
        return []
    memory = guard.memory_of(parameter)
    return [view for view in views.values() if guard.memory_of(view) == memory]


class _Hook:
    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, _: object) -> None:
        for name, parameter in module._parameters.items():
            if type(view := state.get(prefix + name)) is torch.Tensor:
                _views[id(parameter)][id(view)] = view

    def __reduce__(self) -> Any:
        """A saved model must load without this package. It gets a function of four arguments that does nothing."""
        return getattr, (nullcontext, "__exit__")
