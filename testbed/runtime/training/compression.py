"""Top-k on real gradients: the tensor code of the schedulers in `schedulers/topk`.

What is not sent stays in a *residual*, which is added to the next gradient (error feedback). Messages are on the
CPU, and all else is on the model's device.
"""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from testbed.core import actions
from testbed.core.actions import Compress, Compressed, Move, Transfer, Update
from testbed.runtime.lanes import Heard, Lanes
from testbed.runtime.training.gradients import Gradients
from testbed.runtime.training.staging import Staging, streams_of
from testbed.schedulers.base import Plan
from testbed.schedulers.topk import selection
from testbed.schema.workload import CompressionTime

_MOST_TIMED = 2**24


class CompressedGradients(Gradients):
    """Gradients of which only the top k travel.

    No flags travel, so a parameter that no rank used gets zeros where dense averaging gives it nothing.
    """

    def __init__(self, plan: Plan, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes, rank: int) -> None:
        super().__init__(plan, buckets, lanes)
        self._rank, self._streams = rank, streams_of(self._device)
        self._dense = [
            part[: -len(bucket)] for part, bucket in zip(self._parts[actions.GRADIENT], buckets, strict=True)
        ]
        self._codecs = [Codec(len(dense), self._device) for dense in self._dense]
        self._messages: list[dict[str, torch.Tensor]] = [{} for _ in buckets]
        self._arrived: dict[int, str] = {}

    def compress(self, asked: Compress) -> Compressed:
        if self._streams:  # or the backward pass would be timed with it
            self._streams.catch_up()
        began = time.perf_counter()
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            squared_norm, gain = self._codecs[asked.bucket].compress(self._dense[asked.bucket], asked.keep)
        if self._streams:  # the messages are made on another stream
            self._streams.catch_up()
        self._messages[asked.bucket].clear()
        return Compressed(time.perf_counter() - began, squared_norm, gain)

    def send(self, transfer: Transfer, done: Heard) -> None:
        if transfer.buffer == actions.NUMBERS:
            self._lanes.tell(transfer, done)
        elif transfer.buffer == actions.PADDING:
            self._lanes.start(transfer, torch.zeros(transfer.bytes, dtype=torch.uint8, device="cpu"), done)
        else:
            messages = self._messages[transfer.slices[0].bucket]
            gain = None
            if transfer.buffer not in messages:
                with self._streams.aside() if self._streams else nullcontext():
                    messages[transfer.buffer] = self._message(transfer, messages)
                if transfer.buffer == actions.VALUES:
                    gain = self._codecs[transfer.slices[0].bucket].gain(messages[actions.VALUES])
            numbers = () if gain is None else (gain,)
            self._lanes.start(transfer, messages[transfer.buffer], lambda error: done(error, numbers))

    def apply(self, action: Move | Update) -> None:
        assert isinstance(action, Update)
        self._arrived.update(dict.fromkeys(action.buckets, action.buffer))

    def averages(self, bucket: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        buffer, codec = self._arrived.pop(bucket), self._codecs[bucket]
        unpack = codec.unpack_pairs if buffer == actions.PAIRS else codec.unpack_sums
        unpack(self._messages[bucket][buffer], self._dense[bucket])
        pairs = zip(self.buckets[bucket], self._views[actions.GRADIENT][bucket], strict=True)
        return [(parameter, average) for parameter, average in pairs if parameter.requires_grad]

    def state(self) -> list[torch.Tensor]:
        return [codec.residual for codec in self._codecs]

    def _stage(self) -> Staging:
        """The dense gradients never travel, so they need no mirror."""
        return Staging({}, self._lanes)

    def _message(self, transfer: Transfer, earlier: dict[str, torch.Tensor]) -> torch.Tensor:
        codec = self._codecs[transfer.slices[0].bucket]
        if transfer.buffer == actions.INDICES:
            return codec.indices()
        if transfer.buffer != actions.PAIRS:
            return codec.values(earlier[actions.INDICES])
        own = codec.pairs()
        gathered = own.new_empty(len(transfer.members), len(own))
        gathered[transfer.members.index(self._rank)] = own
        return gathered.view(-1)


class Codec:
    """Top-k with error feedback, on one bucket of one rank.

    The residual changes only once the exchange has proved finite on every rank. A rank whose gradient is not finite
    sends NaN. So all ranks see what dense averaging would show them, and every residual stays as it was.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.residual = torch.zeros(count, dtype=torch.float32, device=device)
        self._work = torch.zeros_like(self.residual)
        self._top = torch.zeros(0, dtype=torch.int64, device=device)
        self._finite = True
        self._whole = 0.0

    def compress(self, gradient: torch.Tensor, keep: int) -> tuple[float, float | None]:
        """Add the residual and find the top k. Return their squared norm, and that as a share of the whole."""
        torch.add(self.residual, gradient, out=self._work)
        self._whole = float(self._work @ self._work)
        self._finite = math.isfinite(self._whole) or bool(self._work.isfinite().all())
        if not self._finite:
            self._top = torch.arange(keep, device=self._work.device)
            return 0.0, None
        self._top = top_k(self._work, keep)
        top = self._work[self._top]
        return float(top @ top), self.gain(top)

    def gain(self, sent: torch.Tensor) -> float | None:
        return min(1.0, float(sent @ sent) / self._whole) if 0 < self._whole < math.inf else None

    def indices(self) -> torch.Tensor:
        return self._top.to("cpu", torch.int32)

    def values(self, indices: torch.Tensor) -> torch.Tensor:
        """This rank's values at the leader's positions."""
        self._top = indices.to(self._work.device, torch.int64)
        return self._values()

    def pairs(self) -> torch.Tensor:
        """This rank's indices and then its values, as 32-bit words."""
        return torch.cat([self.indices(), self._values().view(torch.int32)])

    def unpack_sums(self, sums: torch.Tensor, into: torch.Tensor) -> None:
        into.zero_()
        into[self._top] = sums.to(into)
        self._settle(sums)

    def unpack_pairs(self, gathered: torch.Tensor, into: torch.Tensor) -> None:
        """Add up the gathered pairs rank by rank, so that every rank rounds alike, on a GPU too."""
        indices, words = gathered.view(-1, 2, len(self._top)).unbind(1)
        values = words.view(torch.float32)
        into.zero_()
        for own, added in zip(indices.to(into.device), values.to(into), strict=True):
            into.index_add_(0, own, added)
        self._settle(values)

    def _values(self) -> torch.Tensor:
        values = self._work[self._top].cpu()
        return values if self._finite else values.fill_(math.nan)

    def _settle(self, arrived: torch.Tensor) -> None:
        if arrived.isfinite().all():
            self._work[self._top] = 0
            self.residual, self._work = self._work, self.residual
        else:
            warnings.warn(
                "a gradient was not finite. The residual of top-k is kept, in the scale that it had: if a "
                "GradScaler now changes the loss scale, later updates will be wrong. Train without one.",
                RuntimeWarning,
                stacklevel=1,
            )


def top_k(values: torch.Tensor, keep: int) -> torch.Tensor:
    """The positions of the largest magnitudes among finite float32 values."""
    if values.device.type == "cpu":
        return torch.from_numpy(selection.top_k(values.numpy(), keep))
    return top_k_on_device(values, keep)


def top_k_on_device(values: torch.Tensor, keep: int) -> torch.Tensor:
    """Find a top k as `selection.top_k` does, in whole-tensor operations."""
    magnitudes = values.abs()
    if sample := selection.sample_of(len(values), keep):
        stride, above = sample
        threshold = magnitudes[::stride].topk(above + 1, sorted=False).values.min()
        passed = (magnitudes > threshold).nonzero().squeeze(1)
        if len(passed) >= keep:
            return passed[magnitudes[passed].topk(keep, sorted=False).indices]
    return magnitudes.topk(keep, sorted=False).indices


def compression_time(count: int, device: torch.device) -> CompressionTime:
    """Time the codec on this many normal values. A large count is timed in part."""
    timed = min(count, _MOST_TIMED)
    gradient = torch.randn(timed, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    codec, dense = Codec(timed, device), torch.empty_like(gradient)

    def measure_s(ratio: float) -> float:
        times_s = []
        for _ in range(5):
            began = time.perf_counter()
            codec.compress(gradient, max(1, round(ratio * timed)))
            codec.unpack_sums(codec.values(codec.indices()), dense)
            float(dense[0])  # which waits for a GPU
            times_s.append(time.perf_counter() - began)
        return sorted(times_s)[2] * count / timed

    return CompressionTime.through(measure_s)
