"""Stand-ins on the CPU for torch.cuda and for NCCL.

A stream is a thread that runs its work in order, and a copy that need not block ends late. So values are wrong
if a wait is missing. Kernels run at once, so the model's stream holds only its events and `long_kernel`.
"""

import queue
import threading
import time
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from testbed.runtime.lanes import Gloo, gloo_options

COPY_S = 0.002


class Event:
    def __init__(self, blocking=False):
        self.passed = threading.Event()
        self.passed.set()

    def record(self, stream):
        self.passed = threading.Event()
        stream.work.put(self.passed.set)

    def synchronize(self):
        self.passed.wait()


class Stream:
    def __init__(self, device=None, priority=0):
        self.work = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            self.work.get()()

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_stream(self, other):
        self.work.put(other.record_event().passed.wait)

    def synchronize(self):
        self.record_event().synchronize()


class ModelStream(Stream):
    def wait_event(self, event):
        event.synchronize()


class LateCopies(TorchFunctionMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_ or not (kwargs or {}).get("non_blocking"):
            return function(*args, **kwargs or {})
        target, source = (each.detach().view(torch.uint8).numpy() for each in args)
        self._stream.work.put(lambda: (time.sleep(COPY_S), target.__setitem__(..., source)))
        return args[0]


class Runtime:
    """What `staging` uses of torch.cuda."""

    Event, Stream, stream, device = Event, Stream, LateCopies, nullcontext

    def __init__(self):
        self._models = ModelStream()

    def current_stream(self, device):
        return self._models

    @contextmanager
    def long_kernel(self):
        """It lasts as long as the block does."""
        gate = threading.Event()
        self._models.work.put(lambda: gate.wait(20))
        try:
            yield self._models.record_event().passed.is_set
        finally:
            gate.set()


def register_backend(address):
    """Return the name of a backend that works between these ranks, and that is not gloo to those who ask."""

    def connect(store, rank, size, _):
        return Gloo(store, rank, size, gloo_options(address))

    dist.Backend.register_backend("standin", connect, devices=["cpu"])
    return "standin"
