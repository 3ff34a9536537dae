"""Calls into code that must find its parameters unguarded: compiled graphs, and extensions that take addresses.

torch.compile checks the class of each parameter before it runs a graph, and would compile it again for a guarded
one. So a compiled submodule's parameters count as used when it is called. Those of any other graph count as used
when the forward pass begins.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from testbed.runtime.training import guard

_IN_A_GRAPH = "_dynamo_static_input_type"
"""torch.compile gives this attribute to each parameter that it has made an input of a graph."""


class OpaqueCalls:
    """Finds such calls within a model, and hears of them from `open` until `close`."""

    def __init__(self, model: nn.Module) -> None:
        from torch._dynamo import callback_handler  # it is slow to import

        if guard.touch_all not in callback_handler.start_callbacks:  # a graph that is being made may read anything
            callback_handler.register_start_callback(guard.touch_all)
        self._found: list[tuple[nn.Module, Any, list[nn.Parameter]]] = []
        self.at_once: list[torch.Tensor] = []
        """The parameters that are needed from the start."""
        if _is_compiled(model):
            self.at_once += model.parameters()
        else:
            self._visit(model, set())

    def open(self) -> None:
        """torch calls this attribute in a module's place. A hook would be compiled along with the module."""
        for module, call, parameters in self._found:
            vars(module)["_compiled_call_impl"] = partial(_enter, parameters, call or module._call_impl)

    def close(self) -> None:
        for module, call, _ in self._found:
            if call:
                vars(module)["_compiled_call_impl"] = call
            else:
                del vars(module)["_compiled_call_impl"]

    def _visit(self, module: nn.Module, seen: set[int]) -> None:
        seen.add(id(module))
        if _is_compiled(module):
            self._found.append((module, module._compiled_call_impl, list(module.parameters())))
            return
        own = [each for _, each in module._parameters.items() if each is not None]  # a scripted one has no values()
        if any(_IN_A_GRAPH in vars(each) for each in own):
            self.at_once += own
        elif own and not type(module).__module__.startswith("torch."):  # it may hand them to an extension
            self._found.append((module, None, own))
        for _, child in module._modules.items():
            if child is not None and id(child) not in seen:
                self._visit(child, seen)


@partial(guard.uncompiled, recursive=False)
def _enter(parameters: list[nn.Parameter], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    guard.touch_within(parameters)
    return call(*args, **kwargs)


def _is_compiled(module: nn.Module) -> bool:
    """As by `module.compile()`, `torch.compile(module)` or `torch.compile(module.forward)`."""
    if isinstance(module, torch._dynamo.OptimizedModule) or module._compiled_call_impl:
        return True
    return hasattr(vars(module).get("forward"), "get_compiler_config")
