"""Give every rank the first rank's buffers, such as batch-norm statistics, before each forward pass, as DDP does.

DDP broadcasts them at that moment. Without a barrier they would then wait behind gradients, and hold up the first
layer. So they leave at the end of the forward pass before, when the link is idle.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from testbed.errors import InputError

_AHEAD, _CHANGED = 1, 2


class ModuleBuffers:
    def __init__(self, module: nn.Module, group: Any) -> None:
        self._module = module
        self._group = group
        self._sent: tuple[Any, torch.Tensor] | None = None
        self._own = torch.empty(0)
        self._versions: list[tuple[int, int]] = []

    def after_forward(self) -> None:
        if buffers := list(self._module.buffers()):
            self._own, self._versions = pack(buffers), _versions(buffers)
            self._sent = self._broadcast(self._own, _AHEAD)

    def before_forward(self) -> None:
        if not self._sent:
            return
        sent, self._sent = self._sent, None
        buffers, values = list(self._module.buffers()), _received(*sent, _AHEAD)
        now = pack(buffers)
        if _versions(buffers) != self._versions or not torch.equal(now, self._own):  # as by load_state_dict
            values = _received(*self._broadcast(now, _CHANGED), _CHANGED)
        if self._group.rank() != 0:
            unpack(values, buffers)

    def _broadcast(self, values: torch.Tensor, kind: int) -> tuple[Any, torch.Tensor]:
        message = torch.cat([values, torch.tensor([kind], dtype=torch.uint8)])
        return self._group.broadcast(message, 0), message


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their bytes, on the CPU."""
    parts = [tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in tensors]
    return torch.cat([part.to(parts[0].device) for part in parts]).cpu()


def unpack(values: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    for tensor, part in zip(tensors, torch.split(values, [tensor.nbytes for tensor in tensors]), strict=True):
        arrived = part.clone().view(tensor.dtype).view(tensor.shape).to(tensor.device)
        target = tensor.data  # an earlier forward pass may have saved it for its backward pass
        for dimension, stride in enumerate(tensor.stride()):
            if stride == 0 and tensor.numel():  # it was expanded
                target, arrived = target.narrow(dimension, 0, 1), arrived.narrow(dimension, 0, 1)
        target.copy_(arrived)


def _received(work: Any, message: torch.Tensor, kind: int) -> torch.Tensor:
    work.wait()
    if message[-1] != kind:
        raise InputError(
            "only some ranks changed the model's buffers between two forward passes. Change them on all ranks, "
            "or pass broadcast_buffers=False."
        )
    return message[:-1]


def _versions(buffers: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]
