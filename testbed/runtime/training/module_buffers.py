"""Keep a module's buffers, such as batch-norm statistics, alike on all ranks."""

from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import nn

from testbed.core.errors import InputError
from testbed.runtime.training.parameters import pack, unpack
from testbed.runtime.training.staging import streams_of

_AHEAD, _CHANGED = 1, 2
"""The last byte of a broadcast says why it was sent, so that ranks notice if they disagree."""


class ModuleBuffers:
    """Gives every rank the first rank's buffers before each forward pass.

    DDP broadcasts them at that moment. Without a barrier they would then wait behind gradients, and hold up the
    first layer. So they leave at the end of the forward pass before, when the link is idle.

    They are packed and compared on the model's device. From a GPU, another thread sends them once that pass has
    been computed, so nothing else may use the `group`.
    """

    def __init__(self, module: nn.Module, group: Any, ignored: Container[str] = ()) -> None:
        self._module, self._group, self._ignored = module, group, ignored
        self._device = next(each for each in module.parameters() if each.requires_grad).device
        self._streams = streams_of(self._device)
        self._receive: Callable[[], torch.Tensor] | None = None
        self._own = torch.empty(0, device=self._device)
        self._versions: list[tuple[int, int]] = []

    def after_forward(self) -> None:
        if buffers := self._buffers():
            self._own, self._versions = pack(buffers, self._device), _versions(buffers)
            self._receive = self._broadcast(self._own, _AHEAD)

    def before_forward(self) -> None:
        if not self._receive:
            return
        receive, self._receive = self._receive, None
        buffers, values = self._buffers(), receive()
        now = pack(buffers, self._device)
        if _versions(buffers) != self._versions or not torch.equal(now, self._own):  # as by load_state_dict
            values = self._broadcast(now, _CHANGED)()
        if self._group.rank() != 0:
            unpack(values.to(self._device, non_blocking=True), buffers)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for name, buffer in self._module.named_buffers() if name not in self._ignored]

    def _broadcast(self, values: torch.Tensor, kind: int) -> Callable[[], torch.Tensor]:
        """Begin it, and return a function that waits for the first rank's values, on the host."""
        message, work = torch.cat([values, values.new_full((1,), kind)]), Future[Any]()
        on_host = self._streams.mirror(message) if self._streams else message

        def start(_: torch.Tensor) -> None:
            """Its argument keeps the message's memory from other use until it has been copied."""
            work.set_result(self._group.broadcast(on_host, 0))

        if self._streams:
            self._streams.download(message, on_host, landed := self._streams.event())
            self._streams.in_turn(0, [landed], partial(start, message), work.set_exception)
        else:
            start(message)
        return partial(_received, work, on_host, kind)


def _received(work: Future[Any], message: torch.Tensor, kind: int) -> torch.Tensor:
    work.result().wait()
    if message[-1] != kind:
        raise InputError(
            "only some ranks changed the model's buffers between two forward passes. Change them on all ranks, "
            "or pass broadcast_buffers=False."
        )
    return message[:-1]


def _versions(buffers: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]
