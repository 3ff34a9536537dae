"""Buckets whose exchange is in flight, and what the user has already asked to be done with their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from testbed.executors.gradients import Gradients
from testbed.executors.walker import Walker
from testbed.training import aliases, guard

Parameters = Sequence[torch.Tensor]


class Operation(NamedTuple):
    """Such as an optimizer's step. It may be run on any part of the parameters, once for each."""

    run: Callable[[Parameters], None]
    changes_values: bool = False
    drops: frozenset[int] = frozenset()
    """The ids of the parameters whose `.grad` it sets to None."""


class Pending:
    """A pending bucket is guarded. Its first use waits for the exchange, and catches up with what was deferred."""

    def __init__(self, gradients: Gradients, walker: Walker) -> None:
        self._gradients = gradients
        self._walker = walker
        self._deferred: dict[int, list[Operation]] = {}
        self.in_forward = False
        self.aliased = False
        """Whether an alias has ever kept an update from being deferred."""

    def __bool__(self) -> bool:
        return bool(self._deferred)

    @property
    def outdated(self) -> set[int]:
        """The buckets whose values still lack a step."""
        return {bucket for bucket, deferred in self._deferred.items() if any(op.changes_values for op in deferred)}

    def begin(self) -> None:
        """All buckets have been handed over."""
        kept = aliases.kept_gradients([parameter for bucket in self._gradients.buckets for parameter in bucket])
        for bucket, parameters in enumerate(self._gradients.buckets):
            self._deferred[bucket] = []
            guard.guard(parameters, partial(self._use, bucket))
            if not kept.isdisjoint(map(id, parameters)):
                self.aliased = True
                self.settle(bucket)

    def defer(self, operation: Operation, parameters: Parameters) -> None:
        """Run it now on those that are not pending, and on the others when they are next used."""
        if operation.changes_values:
            with torch._C.DisableTorchFunctionSubclass():
                shared = [
                    at for at in self._deferred if any(map(aliases.shares_memory, self._gradients.buckets[at]))
                ]
            for bucket in shared:
                self.aliased = True
                self.settle(bucket)
        later = {id(parameter) for bucket in self._deferred for parameter in self._gradients.buckets[bucket]}
        if now := [parameter for parameter in parameters if id(parameter) not in later]:
            operation.run(now)
        for deferred in self._deferred.values():
            deferred.append(operation)

    def settle_all(self) -> None:
        for bucket in list(self._deferred):
            self.settle(bucket)

    def settle(self, bucket: int) -> None:
        self._walker.wait_for_update(bucket)
        parameters, deferred = self._gradients.buckets[bucket], self._deferred.pop(bucket)
        guard.release(parameters)
        # The use that led here may lie in any mode, and none of them is the optimizer's.
        with (
            temporarily_clear_interpreter_stack(),
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(parameters[0].device.type, enabled=False),
        ):
            dropped = deferred[-1].drops if deferred else ()
            for parameter, average in self._gradients.averages(bucket):
                if id(parameter) in dropped and average.dtype == parameter.dtype:
                    parameter.grad = average  # nobody will see that it is a view of the buffer
                elif parameter.grad is None:
                    parameter.grad = average.to(parameter.dtype, copy=True)
                else:
                    parameter.grad.copy_(average)
            for operation in deferred:
                operation.run(parameters)

    def _use(self, bucket: int) -> None:
        if self.in_forward:
            self._walker.reach("forward", bucket)
        self.settle(bucket)
