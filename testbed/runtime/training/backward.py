"""Follow a backward pass, and tell when each bucket's gradients are complete."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.parallel.distributed import _find_tensors
from torch.utils._pytree import tree_leaves

from testbed.core.errors import InputError
from testbed.runtime.training.guard import uncompiled

_engine: Any = torch.autograd.Variable._execution_engine


@dataclass
class Origin:
    """What the wrapped model knows of the next backward pass."""

    wrapped: bool = False
    """Whether it belongs to a forward pass of the wrapped model, as opposed to the plain one."""
    in_no_sync: bool = False


class BackwardHooks:
    """Follow a backward pass, and report each bucket when its gradients are complete.

    Buckets are reported from the last to the first, so that all ranks agree. Those with a parameter that gets no
    gradient are reported when the pass ends.
    """

    def __init__(
        self,
        buckets: Sequence[Sequence[torch.Tensor]],
        on_bucket: Callable[[int, list[bool]], None],
        on_begin: Callable[[], set[int]] = set,
        on_end: Callable[[], None] = lambda: None,
        origin: Origin | None = None,
    ) -> None:
        """`on_bucket` also hears which of its parameters were used. `on_begin` returns the outdated buckets."""
        self._sizes = [len(bucket) for bucket in buckets]
        self._on_bucket, self._on_begin, self._on_end, self._origin = on_bucket, on_begin, on_end, origin
        self._used = [[False] * size for size in self._sizes]
        self._arrived: list[set[int]] = []
        self._outdated: set[int] = set()
        self._next = 0
        self.running = False
        self.exchanging = True
        """Whether buckets are reported. Otherwise gradients only accumulate."""
        self._handles = [
            handle
            for number, bucket in enumerate(buckets)
            for position, parameter in enumerate(bucket)
            for handle in (
                parameter.register_hook(self._begin),  # type: ignore[no-untyped-call]
                parameter.register_post_accumulate_grad_hook(partial(self._arrive, number, position)),  # type: ignore[no-untyped-call]
            )
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def watch(self, outputs: object, *, exchanged: bool = False) -> None:
        """Begin at the outputs' gradients, as reentrant checkpoints run further passes within the outermost.

        A pass through outputs that are `exchanged` is reported, even if a later forward pass asked to accumulate.
        """
        for output in _find_tensors(tree_leaves(outputs)):  # type: ignore[no-untyped-call]
            if output.grad_fn is not None:
                output.register_hook(partial(self._begin_at_output, exchanged))

    @uncompiled
    def _begin_at_output(self, exchanged: bool, gradient: object) -> None:
        self.exchanging |= exchanged
        if self._origin:
            self._origin.wrapped = True
        self._begin(gradient)

    @uncompiled
    def _begin(self, _: object) -> None:
        if not self.running:
            self.running = True
            self._arrived, self._next = [set() for _ in self._sizes], len(self._sizes) - 1
            _engine.queue_callback(self._end)
            for handle in self._handles[1::2]:  # the user's hooks may change a gradient, so these must come last
                if len(hooks := handle.hooks_dict_ref() or {}) > 1 and handle.id in hooks:
                    hooks[handle.id] = hooks.pop(handle.id)
            self._outdated = self._on_begin()

    @uncompiled
    def _arrive(self, bucket: int, position: int, parameter: torch.Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        if bucket in self._outdated:
            raise InputError(
                "this backward pass belongs to parameters from before the last optimizer.step(). Its "
                "forward pass must come after that step."
            )
        if gradient.layout != torch.strided or gradient.requires_grad:
            raise InputError("sparse gradients and backward(create_graph=True) are not supported")
        if bucket > self._next:
            raise InputError(
                "a parameter got a second gradient after its first was sent. This happens when reentrant "
                "checkpoints share a weight: pass use_reentrant=False."
            )
        self._used[bucket][position] = True
        if self._origin and not self._origin.wrapped:
            if self._origin.in_no_sync:
                return
            raise InputError(
                "this backward pass did not go through the wrapped model, so the other ranks may not expect its "
                "exchange. Call the model itself, or keep these gradients local with model.no_sync()."
            )
        self._arrived[bucket].add(position)
        while self.exchanging and self._next >= 0 and len(self._arrived[self._next]) == self._sizes[self._next]:
            self._report()

    @uncompiled
    def _end(self) -> None:
        self.running = False
        if self._origin and any(self._arrived):
            self._origin.wrapped = False
        if self.exchanging and any(self._arrived):  # torch.autograd.grad accumulates nothing
            while self._next >= 0:
                self._report()
            self._on_end()

    def _report(self) -> None:
        bucket, self._next = self._next, self._next - 1
        used, self._used[bucket] = self._used[bucket], [False] * self._sizes[bucket]
        self._on_bucket(bucket, used)
