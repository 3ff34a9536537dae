"""Writes the trace of an imagined run of DDP on a GPU, whose true times are known.

The same run with all-reduces that take no time tells what the reader should find.
"""

import itertools
from collections import deque

FORWARD_US = (4000, 1000, 2000)
BACKWARD_US = (3000, 5000, 7000)
VALUES = (1000, 2000, 4000)
OPTIMIZER_US = 6000
MAIN, AUTOGRAD = 1, 2


class Run:
    """`launch_us` is the CPU's time for each operator, and `queue` is the most kernels that can be waiting."""

    def __init__(self, *, all_reduce_us, launch_us=10, queue=1000, synchronise=True, shapes=True, steps=3):
        self.events, self.step_ends = [], []
        self.all_reduce_us, self.launch_us, self.synchronise = all_reduce_us, launch_us, synchronise
        self.shapes, self.pending = shapes, deque([0.0] * queue, maxlen=queue)
        self.cpu = self.gpu = self.link = 0.0
        self.numbers = itertools.count(1)
        for number in range(steps):
            self.step(number)

    @property
    def last_step_ms(self):
        return (self.step_ends[-1] - self.step_ends[-2]) / 1000

    def event(self, category, name, thread, start, end=None, **args):
        pid, dur = int(thread < 7), (self.cpu if end is None else end) - start
        place = {"pid": pid, "tid": thread, "ts": start, "dur": dur}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, "args": args})

    def call(self, name, thread, until=0.0):
        start, number = self.cpu, next(self.numbers)
        self.cpu = max(self.cpu + 1, until)
        self.event("cuda_runtime", name, thread, start, correlation=number)
        return number

    def operator(self, name, thread, gpu_us):
        start = self.cpu
        self.cpu += self.launch_us
        number = self.call("cudaLaunchKernel", thread, until=self.pending[0])
        begin = max(self.gpu, self.cpu)
        self.gpu = begin + gpu_us
        self.pending.append(self.gpu)
        self.event("kernel", "gemm", 7, begin, self.gpu, correlation=number, device=0)
        self.event("cpu_op", name, thread, start)
        self.cpu += 1

    def flow(self, phase, thread, number):
        place = {"pid": 1, "tid": thread, "ts": self.cpu}
        self.events.append({"ph": phase, "cat": "fwdbwd", "name": "fwdbwd", "id": number, **place})

    def gradient(self, values):
        start, name = self.cpu, "torch::autograd::AccumulateGrad"
        self.cpu += 1
        shape = {"Input Dims": [[values // 10, 10]], "Input type": ["c10::BFloat16"]} if self.shapes else {}
        self.event("cpu_op", name, AUTOGRAD, start + 0.5, **shape)
        sizes = {"Collective name": "allreduce", "In msg nelems": values, "dtype": "BFloat16"}
        self.event("cpu_op", "record_param_comms", AUTOGRAD, self.cpu, **sizes)
        number = self.call("cudaLaunchKernel", AUTOGRAD)
        begin = max(self.link, self.gpu, self.cpu)
        self.link = begin + self.all_reduce_us
        self.event("kernel", "ncclDevKernel_AllReduce", 20, begin, self.link, correlation=number, device=0)
        self.event("cpu_op", f"autograd::engine::evaluate_function: {name}", AUTOGRAD, start)
        self.cpu += 1

    def step(self, number):
        step_start, links = self.cpu, [next(self.numbers) for _ in VALUES]
        for link, forward_us in zip(links, FORWARD_US, strict=True):
            self.flow("s", MAIN, link)
            self.operator("aten::mm", MAIN, forward_us)
        for link, backward_us, values in reversed([*zip(links, BACKWARD_US, VALUES, strict=True)]):
            start = self.cpu
            self.flow("f", AUTOGRAD, link)
            self.operator("aten::mm", AUTOGRAD, backward_us)
            self.event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", AUTOGRAD, start)
            self.cpu += 1
            self.gradient(values)
        self.gpu = max(self.gpu, self.link)
        if self.synchronise == "before the update":
            self.call("cudaDeviceSynchronize", MAIN, until=self.gpu)
        start = self.cpu = self.cpu + 1
        for _ in range(3):
            self.operator("aten::_foreach_add_", MAIN, OPTIMIZER_US / 3)
        self.event("user_annotation", "Optimizer.step#SGD.step", MAIN, start)
        self.step_ends.append(max(self.cpu, self.gpu))
        if self.synchronise is True:
            self.call("cudaStreamSynchronize", MAIN, until=self.gpu)
        self.event("user_annotation", f"ProfilerStep#{number}", MAIN, step_start)
        self.cpu += 1
