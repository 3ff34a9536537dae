"""Carry a GPU's tensors over gloo by way of pinned host memory, so that gloo sees only CPU tensors.

gloo's own handling of CUDA tensors will not do. It has no sends or receives for them, and it calls back only once
the default stream has run all that is queued on it, which is the rest of the backward pass. A scheduler that starts
one transfer when another ends would stand still until then.

Here a bucket is *downloaded* to its mirror on the host as soon as the GPU has computed it. A transfer starts when
its own buckets have landed, and its sums are *uploaded* when it ends. Both copies have streams of their own, so
neither they nor a transfer wait for later kernels. On the CPU nothing is copied, and a transfer starts at once.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from testbed.collectives import algorithm_of
from testbed.collectives.base import ScatteredSum
from testbed.core.actions import Transfer
from testbed.runtime.lanes import Done, Heard, Lanes

Event = Any

RUNTIMES: dict[str, Any] = {"cuda": torch.cuda}
"""For each type of device that computes behind the thread that feeds it, the module with its streams and events."""


class Streams:
    """The copies between one GPU and the host, and the threads that wait for them.

    Every call names the device. A new thread begins on GPU 0, where a mere call would make a context.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, RUNTIMES[device.type]
        self._down, self._up, self._aside = (self._runtime.Stream(device, priority=-1) for _ in range(3))
        self._turns: dict[int, queue.SimpleQueue[Callable[[], None]]] = {}

    def mirror(self, values: torch.Tensor) -> torch.Tensor:
        """Room for these values on the host. Only pinned memory is copied in the background."""
        with self._runtime.device(self._device):
            return torch.zeros(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)

    def event(self) -> Event:
        return self._runtime.Event(blocking=True)  # or a thread that waits for it would spin

    def download(self, values: torch.Tensor, mirror: torch.Tensor, landed: Event) -> None:
        """Copy the values as they are after the kernels that the caller has queued so far."""
        computing = self._runtime.current_stream(self._device)
        with self._on(self._down):
            self._down.wait_stream(computing)
            mirror.copy_(values, non_blocking=True)
            landed.record(self._down)

    def upload(self, mirror: torch.Tensor, values: torch.Tensor, returned: Iterable[Event]) -> None:
        with self._on(self._up):
            values.copy_(mirror, non_blocking=True)
            for event in returned:
                event.record(self._up)

    def hold_until(self, event: Event) -> None:
        """Make the caller's later kernels wait for the event. The caller itself goes on."""
        with self._runtime.device(self._device):
            self._runtime.current_stream(self._device).wait_event(event)

    def catch_up(self) -> None:
        with self._runtime.device(self._device):
            self._runtime.current_stream(self._device).synchronize()

    def aside(self) -> AbstractContextManager[None]:
        """Kernels within this wait for none of the model's."""
        return self._on(self._aside)

    def in_turn(self, lane: int, events: Sequence[Event], start: Callable[[], object], failed: Done) -> None:
        """Have the lane's thread call `start` after these events.

        So a lane's collectives start in the same order on every rank, and no lane holds up another.
        """

        def run() -> None:
            try:
                with self._runtime.device(self._device):
                    for event in events:
                        event.synchronize()
                start()
            except Exception as error:  # noqa: BLE001  (or the model would wait for ever)
                failed(error)

        if lane not in self._turns:
            # A thread pool would refuse work during exit, when the last exchange is still to be finished.
            self._turns[lane] = queue.SimpleQueue()
            threading.Thread(target=_run_each, args=(self._turns[lane],), daemon=True).start()
        self._turns[lane].put(run)

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        with self._runtime.device(self._device), self._runtime.stream(stream):
            yield


def _run_each(turns: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        turns.get()()


def streams_of(device: torch.device) -> Streams | None:
    """New streams on this device, or None for the CPU."""
    return Streams(device) if device.type in RUNTIMES else None


class Staging:
    """The way from flat buffers of gradients to the lanes and back. On the CPU, gloo works on the buffers."""

    def __init__(self, flats: Mapping[str, torch.Tensor], lanes: Lanes) -> None:
        self.on_host = flats
        """For each buffer, the tensor that gloo works on."""
        self._lanes = lanes

    def claim(self, buffer: str, bucket: int) -> None:
        """The caller is about to read or write this bucket, whose transfers have ended."""

    def publish(self, buffer: str, bucket: int) -> None:
        """The caller has written this bucket, and its next transfers must carry those values."""

    def start(self, transfer: Transfer, where: slice, done: Done) -> None:
        """Begin a transfer of this part of its buffer."""
        self._lanes.start(transfer, self.on_host[transfer.buffer][where], done)

    def tell(self, transfer: Transfer, heard: Heard) -> None:
        self._lanes.tell(transfer, heard)


class MirroredStaging(Staging):
    """The buffers are on a GPU, and gloo works on their mirrors."""

    def __init__(
        self, flats: Mapping[str, torch.Tensor], lanes: Lanes, edges: Sequence[int], streams: Streams
    ) -> None:
        """`edges` are where the buckets begin and end in each buffer."""
        super().__init__({name: streams.mirror(flat) for name, flat in flats.items()}, lanes)
        self._flats, self._edges, self._streams = flats, edges, streams
        self._landed: defaultdict[tuple[str, int], Event] = defaultdict(streams.event)
        self._returned: defaultdict[tuple[str, int], Event] = defaultdict(streams.event)

    def claim(self, buffer: str, bucket: int) -> None:
        self._streams.hold_until(self._returned[buffer, bucket])

    def publish(self, buffer: str, bucket: int) -> None:
        where = slice(*self._edges[bucket : bucket + 2])
        self._streams.download(
            self._flats[buffer][where], self.on_host[buffer][where], self._landed[buffer, bucket]
        )

    def start(self, transfer: Transfer, where: slice, done: Done) -> None:
        keys = [(transfer.buffer, piece.bucket) for piece in transfer.slices]
        mirror, returned = self.on_host[transfer.buffer][where], [self._returned[key] for key in keys]

        def ended(error: BaseException | None) -> None:
            try:
                # After a first half, the second is still to change the mirror.
                if not error and not isinstance(algorithm_of(transfer.kind), ScatteredSum):
                    self._streams.upload(mirror, self._flats[transfer.buffer][where], returned)
            except RuntimeError as failure:  # torch would only log it
                error = failure
            done(error)

        landed = [self._landed[key] for key in keys]
        self._streams.in_turn(transfer.lane, landed, partial(self._lanes.start, transfer, mirror, ended), done)

    def tell(self, transfer: Transfer, heard: Heard) -> None:
        self._streams.in_turn(transfer.lane, (), partial(self._lanes.tell, transfer, heard), heard)


def staging_for(flats: Mapping[str, torch.Tensor], lanes: Lanes, edges: Sequence[int]) -> Staging:
    streams = streams_of(next(iter(flats.values())).device)
    return MirroredStaging(flats, lanes, edges, streams) if streams else Staging(flats, lanes)
