"""Refuse the models that could not be trained correctly."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from testbed.errors import InputError, MachineError
from testbed.training.guard import Guarded


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name. A tied weight comes once."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def fingerprint(model: nn.Module) -> list[tuple[object, ...]]:
    """What must stay as it was when the model was wrapped. Freezing a parameter later only leaves it unused."""
    return [(id(each), each.dtype, each.device, each.shape) for each in model.parameters() if each.requires_grad]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if problem := _module_problem(module):
            raise InputError(f"{f'the module {name!r}' if name else 'the model'} {problem}")
    parameters = trainable(model)
    if not parameters:
        raise InputError("the model has no parameter that needs a gradient")
    for name, parameter in parameters.items():
        if type(parameter) not in (nn.Parameter, Guarded):
            raise InputError(
                f"the parameter {name!r} is a {type(parameter).__name__}, and only plain ones are supported. "
                "If its module is lazy, run one forward pass first."
            )
        if not parameter.is_floating_point() or parameter.layout != torch.strided or not parameter.numel():
            raise InputError(f"the parameter {name!r} is complex, sparse or empty, which is not supported")
    devices = {parameter.device for parameter in parameters.values()}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = ", ".join(sorted(map(str, devices)))
        raise InputError(f"the parameters must all be on the CPU, or all on one CUDA device, and are on {found}")


def device_for(kind: str, number: int = 0) -> torch.device:
    """Ranks are dealt out over the GPUs, and share them if there are too few."""
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        build = "sees none" if torch.version.cuda else "was built without CUDA"
        raise MachineError(f"--device cuda needs a GPU, and torch {torch.__version__} {build}: use --device cpu")
    device = torch.device("cuda", number % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _module_problem(module: nn.Module) -> str | None:
    kind = type(module).__name__
    if isinstance(module, DistributedDataParallel) or kind in ("Replica", "FullyShardedDataParallel"):
        return f"is already distributed, as a {kind}: pass the plain model"
    if isinstance(module, torch.jit.ScriptModule) or kind == "OptimizedModule" or module._compiled_call_impl:
        return "is scripted or compiled, which hides when its parameters are used: pass the plain model"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
        return "has sparse gradients, which are not supported: set sparse=False"
    return None
