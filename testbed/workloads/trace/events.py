"""Streams a trace's events, and keeps a few numbers from each that matters. All times are in microseconds."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any

import ijson
import numpy as np
from numpy.typing import NDArray

from testbed.core.errors import InputError
from testbed.core.units import format_size
from testbed.schema.workload import Dtype

MAX_TRACE_BYTES = 8 * 2**30
MAX_EVENT_BYTES = 16 * 2**20
MAX_EVENTS = 5_000_000
MAX_THREADS = 10_000
SETTINGS = (
    "Record a few whole steps, with their backward passes and the optimizer's step, under "
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True), "
    "and save them with export_chrome_trace."
)
DTYPES: tuple[Dtype, ...] = ("fp32", "bf16", "fp16")
"""An event's type is a position in this list, or NaN for any other type."""

Floats = NDArray[np.float64]

_TYPES = {"float": 0, "bfloat16": 1, "half": 2}
_NODE = "autograd::engine::evaluate_function: "
_ACCUMULATE = "torch::autograd::AccumulateGrad"
_SPLIT = re.compile(r"c10d::_?(?:reduce_scatter|alltoall|send|recv)")
_COLLECTIVE_KERNEL = re.compile(r"[nr]ccl|msccl", re.IGNORECASE)


class Kind(Enum):
    """What an event stands for."""

    ARITHMETIC = auto()
    """An operator of ATen."""
    NORM = auto()
    """An operator that takes a norm, as clipping does."""
    OTHER = auto()
    NODE = auto()
    """A step of the backward pass."""
    GRADIENT_NODE = auto()
    """The step of the backward pass that completes a parameter's gradient, with its hooks."""
    GRADIENT = auto()
    """The accumulation inside such a step. Its own numbers are the count of values and their type."""
    COPY_BACK = auto()
    """DDP's copy of one gradient out of its bucket."""
    OPTIMIZER = auto()
    PROFILER_STEP = auto()
    COLLECTIVE_CALL = auto()
    SPLIT_CALL = auto()
    """A call of a collective that only split models need."""
    ALL_REDUCE = auto()
    """The size of an all-reduce. Its own numbers are the count of values and their type."""
    HOST_COLLECTIVE = auto()
    """A collective while it runs on the CPU."""
    GPU_COLLECTIVE = auto()
    CUDA_CALL = auto()
    """Its own numbers are the one that its work on the GPU has too, and whether it synchronises."""
    KERNEL = auto()
    """Its own numbers are that of its CUDA call, and its device. Its thread is its stream."""
    MEMORY = auto()
    """A copy or a fill on the GPU. Its own numbers are that of its CUDA call, and its bytes."""
    FORWARD_LINK = auto()
    BACKWARD_LINK = auto()
    """These two mark a forward operator and its step of the backward pass. Their own number is the same."""


EVENT = np.dtype([(name, np.float64) for name in ("start", "end", "thread", "first", "second")])
"""`first` and `second` are an event's own numbers, which `Kind` explains."""
Events = NDArray[np.void]


class Recording:
    """The events of a trace by their kind, each kind in the order of their starts."""

    def __init__(self, tables: Mapping[Kind, Events], processes: list[object]) -> None:
        self._tables = tables
        self.processes = processes
        """The process of each thread."""

    def of(self, *kinds: Kind) -> Events:
        tables = [self._tables[kind] for kind in kinds if kind in self._tables]
        if len(tables) == 1:
            return tables[0]
        return _in_order(np.concatenate([np.empty(0, EVENT), *tables]))

    def threads(self, *kinds: Kind) -> Floats:
        return np.unique(self.of(*kinds)["thread"])

    @cached_property
    def training_threads(self) -> Floats:
        """The threads that run the model, as opposed to those that load data or communicate."""
        return self.threads(Kind.GRADIENT, Kind.FORWARD_LINK, Kind.OPTIMIZER, Kind.PROFILER_STEP)

    def on_training_threads(self, *kinds: Kind) -> Events:
        events = self.of(*kinds)
        return events[np.isin(events["thread"], self.training_threads)]


def between(events: Events, start: float, end: float) -> Events:
    """Those of the ordered events that begin in this span."""
    return events[np.searchsorted(events["start"], start) : np.searchsorted(events["start"], end, side="right")]


def merged(events: Events) -> tuple[Floats, Floats]:
    """The starts and ends of the spans in which at least one of the ordered events runs."""
    starts, reach = events["start"], np.maximum.accumulate(events["end"])
    if not len(starts):
        return starts, reach
    gaps = starts[1:] > reach[:-1]
    return starts[np.append(True, gaps)], reach[np.append(gaps, True)]


def read_events(read: Callable[[int], bytes]) -> Recording:
    """Read a trace from a function that gives its next bytes, in UTF-8."""
    collector = _Collector(read)
    try:
        for number, event in enumerate(ijson.items(collector, "traceEvents.item", use_float=True), 1):
            try:
                collector.add(event)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                raise InputError(f"event {number:,} is not as torch.profiler writes it. {SETTINGS}") from None
    except (ijson.JSONError, UnicodeError) as error:
        reason = " ".join(str(error).partition("\n")[0].split())[:100].rstrip(".")
        raise InputError(f"its JSON is damaged or cut off ({reason}). Export the trace again.") from None
    rows, processes = collector.rows, [process for process, _ in collector.threads]
    return Recording({kind: _in_order(np.frombuffer(rows.pop(kind), EVENT)) for kind in list(rows)}, processes)


def _in_order(events: Events) -> Events:
    return events[np.argsort(events["start"], kind="stable")]


class _Collector:
    """Hands the bytes to the parser and takes its events, so that it can hold both within the limits."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.rows: defaultdict[Kind, array[float]] = defaultdict(lambda: array("d"))
        self.threads: dict[tuple[object, object], int] = {}
        self._read = read
        self._bytes = self._bytes_at_event = self._kept = 0

    def read(self, size: int) -> bytes:
        data = self._read(size) if size else b""
        self._bytes += len(data)
        if self._bytes > MAX_TRACE_BYTES:
            raise InputError(
                f"it unpacks to more than the limit of {format_size(MAX_TRACE_BYTES)}. Record fewer steps."
            )
        if self._bytes - self._bytes_at_event > MAX_EVENT_BYTES:
            raise InputError(f"it has an event or a header beyond the limit of {format_size(MAX_EVENT_BYTES)}.")
        return data

    def add(self, event: Any) -> None:
        self._bytes_at_event = self._bytes
        phase, category = event.get("ph"), event.get("cat", "").lower()
        if category in ("fwdbwd", "forward_backward") and phase in ("s", "f"):
            self._keep(Kind.FORWARD_LINK if phase == "s" else Kind.BACKWARD_LINK, event, event["id"])
        if phase != "X":
            return
        name, args = event["name"], event.get("args") or {}
        if category in ("cpu_op", "operator", "user_annotation"):
            self._add_operator(event, name, args, annotation=category == "user_annotation")
        elif category in ("cuda_runtime", "cuda_driver", "runtime"):
            self._keep(Kind.CUDA_CALL, event, args.get("correlation", -1), "Synchronize" in name)
        elif category == "kernel":
            kind = Kind.GPU_COLLECTIVE if _COLLECTIVE_KERNEL.search(name) else Kind.KERNEL
            self._keep(kind, event, args["correlation"], args.get("device", 0))
        elif category in ("gpu_memcpy", "gpu_memset", "memcpy", "memset"):
            self._keep(Kind.MEMORY, event, args["correlation"], args.get("bytes", 0))

    def _add_operator(self, event: Any, name: str, args: Any, *, annotation: bool) -> None:
        kind = _kind_of(name[:200])
        if kind is Kind.GRADIENT:
            if args.get("Input type") != [""]:  # which is a gradient that the backward pass left undefined
                self._keep(kind, event, *_first_input(args))
        elif kind is not Kind.OTHER or not annotation:
            self._keep(kind, event)
        if args.get("Collective name") == "allreduce" and "In msg nelems" in args:
            self._keep(Kind.ALL_REDUCE, event, args["In msg nelems"], _type(args["dtype"]))
        elif kind is Kind.HOST_COLLECTIVE and name.endswith(":all_reduce") and args.get("Input Dims"):
            self._keep(Kind.ALL_REDUCE, event, *_first_input(args))

    def _keep(self, kind: Kind, event: Any, first: float = 0, second: float = 0) -> None:
        start = float(event["ts"])
        end = start + max(float(event.get("dur", 0)), 0.0)  # The profiler gives -1 to an event that never ended.
        if not math.isfinite(end) or first < -1:
            raise ValueError
        thread = self.threads.setdefault((event["pid"], event["tid"]), len(self.threads))
        self.rows[kind].extend((start, end, thread, first, second))
        self._kept += 1
        if self._kept > MAX_EVENTS or thread >= MAX_THREADS:
            raise InputError(
                f"it is beyond the limit of {MAX_EVENTS:,} operators, CUDA calls and kernels, or of "
                f"{MAX_THREADS:,} threads. Record fewer steps: three are enough."
            )


def _first_input(args: Any) -> tuple[float, float]:
    """The count and the type of the first input's values, which are NaN if shapes were not recorded."""
    if not args.get("Input Dims"):
        return math.nan, math.nan
    return math.prod(map(float, args["Input Dims"][0])), _type(args["Input type"][0])


def _type(name: str) -> float:
    return _TYPES.get(name.lower().removeprefix("c10::"), math.nan)


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> Kind:
    if name.startswith("aten::"):
        return Kind.NORM if name in ("aten::_foreach_norm", "aten::linalg_vector_norm") else Kind.ARITHMETIC
    if name.startswith(_NODE):
        return Kind.GRADIENT_NODE if name == _NODE + _ACCUMULATE else Kind.NODE
    if name.startswith(("c10d::", "_c10d_functional::", "record_param_comms")):
        return Kind.SPLIT_CALL if _SPLIT.match(name) else Kind.COLLECTIVE_CALL
    starts = {
        _ACCUMULATE: Kind.GRADIENT,
        "torch.distributed.ddp.reducer::copy_bucket_to_grad": Kind.COPY_BACK,
        "Optimizer.step#": Kind.OPTIMIZER,
        "ProfilerStep#": Kind.PROFILER_STEP,
        "gloo:": Kind.HOST_COLLECTIVE,
        "mpi:": Kind.HOST_COLLECTIVE,
    }
    return next((kind for start, kind in starts.items() if name.startswith(start)), Kind.OTHER)
