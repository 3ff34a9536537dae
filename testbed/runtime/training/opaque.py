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
    """From its making until `close`, it hears of such calls within a model."""

    def __init__(self, model: nn.Module) -> None:
        from torch._dynamo import callback_handler  # it is slow to import

        if guard.touch_all not in callback_handler.start_callbacks:  # a graph that is being made may read anything
            callback_handler.register_start_callback(guard.touch_all)
        self._replaced: list[tuple[nn.Module, object]] = []
        self.at_once: list[torch.Tensor] = []
        """The parameters that are needed from the start."""
        if _is_compiled(model):
            self.at_once += model.parameters()
        else:
            self._visit(model, set())
        guard.touch_within(self.at_once)

    def close(self) -> None:
        for module, call in self._replaced:
            if call:
                vars(module)["_compiled_call_impl"] = call
            else:
                del vars(module)["_compiled_call_impl"]

    def _visit(self, module: nn.Module, seen: set[int]) -> None:
        seen.add(id(module))
        if _is_compiled(module):
            self._hear(module, list(module.parameters()))
            return
        own = [each for _, each in module._parameters.items() if each is not None]  # noqa: PERF102 - a scripted one's
        if any(_IN_A_GRAPH in vars(each) for each in own):
            self.at_once += own
        elif own and not type(module).__module__.startswith("torch."):  # it may hand them to an extension
            self._hear(module, own)
        for _, child in module._modules.items():  # noqa: PERF102
            if child is not None and id(child) not in seen:
                self._visit(child, seen)

    def _hear(self, module: nn.Module, parameters: list[nn.Parameter]) -> None:
        """torch calls this attribute in a module's place. A hook would be compiled along with the module."""
        call = module._compiled_call_impl
        self._replaced.append((module, call))
        vars(module)["_compiled_call_impl"] = partial(_enter, parameters, call or module._call_impl)


@partial(guard.uncompiled, recursive=False)
def _enter(parameters: list[nn.Parameter], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    guard.touch_within(parameters)
    return call(*args, **kwargs)


def _is_compiled(module: nn.Module) -> bool:
    """As by `module.compile()`, `torch.compile(module)` or `torch.compile(module.forward)`."""
    if isinstance(module, torch._dynamo.OptimizedModule) or module._compiled_call_impl:
        return True
    return hasattr(vars(module).get("forward"), "get_compiler_config")
