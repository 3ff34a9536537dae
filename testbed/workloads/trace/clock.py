"""When the recorded program would have reached each of its points if communication had taken no time.

A point of the program is a time on the CPU. It is *reached* once the CPU is there and the GPU has finished all that
was launched before. Two shifts follow the recording from start to end, one for each processor:

- The GPU gains the time for which it had work in its queue, and yet stood still while a collective ran. It can
  never start work before the CPU has launched it.
- The CPU gains only where it was blocked: by as much as the GPU is ahead, and by its own waits for a collective.
"""

from bisect import bisect_right

import numpy as np
from numpy.typing import ArrayLike

from testbed.core.errors import InputError
from testbed.workloads.trace.events import EVENT, SETTINGS, Events, Floats, Kind, Recording, merged

_LEAST_WAIT_US = 50.0
"""Shorter pauses are the ordinary ones between kernels or operators, and shorter CUDA calls were not blocked."""
_MOST_ON_OTHER_GPUS = 0.05


class Clock:
    """Maps the CPU's times to the times at which the work before them is done."""

    def __init__(self, recording: Recording) -> None:
        work = _main_stream(recording)
        self.on_gpu = bool(len(work))
        collectives = _Spans(recording.of(Kind.HOST_COLLECTIVE, Kind.GPU_COLLECTIVE))
        calls = np.concatenate([recording.of(Kind.CUDA_CALL), _pauses(recording)])
        begins, ends, earlier_until = _work_of(calls, work)
        blocks = np.isin(calls["thread"], recording.training_threads)
        blocks &= calls["end"] - calls["start"] >= _LEAST_WAIT_US
        order = np.flatnonzero(blocks | np.isfinite(ends))
        order = order[np.argsort(calls["start"][order], kind="stable")]
        self._starts = calls["start"][order]
        # Each row has the CPU's shift, and the end of the GPU's work as recorded and as shifted, after one call.
        self._states = np.empty((len(order) + 1, 3))
        cpu_shift = gpu_shift = 0.0
        busy_until = done = earlier_until
        self._states[0] = cpu_shift, busy_until, done
        for row, index in enumerate(order, 1):
            start, end, _, _, synchronises = calls[index].item()
            if ends[index] > -np.inf:
                begin = begins[index]
                gpu_shift += collectives.within(max(busy_until, start), begin)
                gpu_shift = min(gpu_shift, cpu_shift + max(begin - start, 0.0))
                busy_until, done = max(busy_until, ends[index]), max(done, ends[index] - gpu_shift)
            if blocks[index]:
                waited = collectives.within(max(busy_until, start), end) if synchronises else 0.0
                cpu_shift += min(end - start, gpu_shift - cpu_shift + waited)
                gpu_shift = max(gpu_shift, cpu_shift)
            self._states[row] = cpu_shift, busy_until, done

    def without_waits(self, times: ArrayLike) -> Floats:
        state = self._states[np.searchsorted(self._starts, times)]
        return np.asarray(np.maximum(np.asarray(times) - state[..., 0], state[..., 2]))

    def as_recorded(self, times: ArrayLike) -> Floats:
        return np.asarray(np.maximum(times, self._states[np.searchsorted(self._starts, times)][..., 1]))


class _Spans:
    """The times at which at least one of some events runs."""

    def __init__(self, events: Events) -> None:
        starts, ends = merged(events)
        self._starts, self._ends = starts.tolist(), ends.tolist()
        self._before = [0.0, *np.cumsum(ends - starts).tolist()]

    def within(self, start: float, end: float) -> float:
        """How much of a pause they cover."""
        return self._until(end) - self._until(start) if end - start >= _LEAST_WAIT_US else 0.0

    def _until(self, time: float) -> float:
        begun = bisect_right(self._starts, time)
        return float(self._before[begun] - max(self._ends[begun - 1] - time, 0.0)) if begun else 0.0


def _main_stream(recording: Recording) -> Events:
    """The work of the stream that computes most. Where it waits for another stream, that counts as its own time."""
    kernels = recording.of(Kind.KERNEL)
    if not len(kernels):
        # Autograd gives each accelerator a thread, whereas the CPU's backward pass runs in the caller's.
        if len(recording.training_threads) > len(recording.threads(Kind.GRADIENT)):
            raise InputError(f"the model ran on a GPU, but the trace has only the CPU's side. {SETTINGS}")
        return kernels
    lengths = kernels["end"] - kernels["start"]
    stream = np.bincount(kernels["thread"].astype(int), lengths).argmax()
    device = kernels["second"][kernels["thread"] == stream][:1]
    if lengths[kernels["second"] != device].sum() > _MOST_ON_OTHER_GPUS * lengths.sum():
        raise InputError("it computes on several GPUs. Give the trace of one process that has one GPU.")
    work = recording.of(Kind.KERNEL, Kind.MEMORY)
    return np.compress(work["thread"] == stream, work)


def _work_of(calls: Events, work: Events) -> tuple[Floats, Floats, float]:
    """When each call's work begins and ends on the GPU, and when the work from before the recording ends."""
    begins, ends = np.full(len(calls), np.inf), np.full(len(calls), -np.inf)
    launched = np.isin(work["first"], calls["first"])
    if not launched.any():
        if len(work):
            raise InputError(f"it has the GPU's kernels, but not the calls that launched them. {SETTINGS}")
        return begins, ends, -np.inf
    by_number = np.argsort(calls["first"])
    call = by_number[np.searchsorted(calls["first"][by_number], work["first"][launched])]
    np.minimum.at(begins, call, work["start"][launched])
    np.maximum.at(ends, call, work["end"][launched])
    return begins, ends, float(work["end"][: launched.argmax()].max(initial=-np.inf))


def _pauses(recording: Recording) -> Events:
    """The spans in which the CPU did nothing while a collective ran on it, as calls that synchronise."""
    collective_starts, collective_ends = merged(recording.of(Kind.HOST_COLLECTIVE))
    if not len(collective_starts):
        return np.empty(0, EVENT)
    operators = recording.on_training_threads(Kind.ARITHMETIC, Kind.NORM, Kind.OTHER, Kind.NODE, Kind.GRADIENT_NODE)
    # An operator that calls a collective may wait for it too, so only the operators inside it count as work.
    calls = recording.of(Kind.COLLECTIVE_CALL)["start"]
    starts, ends = merged(
        operators[np.searchsorted(calls, operators["start"]) == np.searchsorted(calls, operators["end"])]
    )
    pauses = np.zeros(len(starts), EVENT)
    pauses["start"], pauses["end"] = ends, np.append(starts[1:], collective_ends[-1])[: len(starts)]
    pauses["thread"], pauses["first"], pauses["second"] = recording.training_threads[0], -1, True
    overlaps = np.searchsorted(collective_starts, pauses["end"]) > np.searchsorted(collective_ends, pauses["start"])
    return pauses[overlaps]
