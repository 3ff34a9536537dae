"""Profile a model. This is a process of its own, which reads its order and writes its answer as JSON files."""

import json
import os
import statistics
import sys
from pathlib import Path

import torch

from testbed.core import linux
from testbed.core.errors import TestbedError
from testbed.runtime.training.compression import compression_time
from testbed.runtime.training.parameters import exchanged_type, trainable
from testbed.runtime.training.task import Task, device_for, users_code
from testbed.runtime.training.tracer import Tracer, gradient_statistics, sample_gradient
from testbed.schema.workload import GradientStatistics, ModelChoice, Profiled, Training, Workload

_WARMUP_STEPS = 3
_SAMPLED_BATCHES = 4


def profile(choice: ModelChoice, steps: int, threads: int, copies: int) -> Profiled:
    """Train for some steps. Each time is a median over those, and covers all that a rank does for a layer.

    So a layer's forward time includes its share of the optimizer's step, which runs just before it, and its
    backward time the copy of its gradient for the exchange. The first layer's includes fetching the batch.
    """
    torch.set_num_threads(threads)
    device = device_for(choice.device)
    with users_code(choice):
        task = Task(choice, device, rank=0, workers=1, seed=0)
        for _ in range(copies - 1):
            _train_beside(task)
        parameters = trainable(task.model)
        for parameter in parameters.values():
            copy = torch.empty_like(parameter)
            parameter.register_post_accumulate_grad_hook(lambda each, copy=copy: _copy(each.grad, copy))  # type: ignore[no-untyped-call]
        tracer, passes, updates_s = Tracer(task.model), [], []
        for _ in range(_WARMUP_STEPS + steps):
            tracer.begin_forward()
            loss = task.loss(task.model)
            tracer.begin_backward()
            loss.backward()  # type: ignore[no-untyped-call]
            passes.append(tracer.end_backward())
            began = tracer.clock.stamp()
            task.update()
            updates_s.append(tracer.clock.between_s(began, tracer.clock.stamp()))
        seen = _gradient_statistics(task)
    layers, names = tracer.layers(passes[_WARMUP_STEPS:])
    update_ms_per_byte = 1000 * statistics.median(updates_s[_WARMUP_STEPS:]) / sum(layer.bytes for layer in layers)
    layers = tuple(
        layer.model_copy(update={"forward_ms": layer.forward_ms + layer.bytes * update_ms_per_byte})
        for layer in layers
    )
    where = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{threads} CPU thread{'s' * (threads > 1)}"
    )
    where += f", with {copies} copies running" if copies > 1 else ""
    return Profiled(
        workload=Workload(name=choice.name, source=f"profiled on {where}", layers=layers),
        training=Training(
            model=choice,
            parameters=names,
            has_unused=any(len(each.ready_s) < len(parameters) for each in passes),
            gpus=torch.cuda.device_count() if device.type == "cuda" else 0,
            memory_bytes=_peak_bytes(),
            value_bytes=exchanged_type(parameters.values()).itemsize,
            statistics=seen,
            compression=compression_time(sum(each.numel() for each in parameters.values()), device),
        ),
    )


def _gradient_statistics(task: Task) -> GradientStatistics | None:
    samples = []
    for _ in range(_SAMPLED_BATCHES):
        loss = task.loss(task.model)
        loss.backward()  # type: ignore[no-untyped-call]
        samples.append(sample_gradient(list(trainable(task.model).values()), loss.item()))
        task.model.zero_grad()
    return gradient_statistics(samples, task.optimizer)


def _train_beside(task: Task) -> None:
    """Train a copy until this process ends, as cores that share caches or hardware slow each other down."""
    if os.fork() == 0:
        try:
            linux.die_with_parent()
            while True:
                task.loss(task.model).backward()  # type: ignore[no-untyped-call]
                task.update()
        finally:
            os._exit(0)


def _copy(gradient: torch.Tensor | None, target: torch.Tensor) -> None:
    if gradient is not None:
        torch.mul(gradient, 0.5, out=target)


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(order_file: str, answer_file: str) -> None:
    if sys.platform == "linux":
        linux.die_with_parent()
        linux.keep_one_heap(for_any_size=True)  # as the ranks do
    order = json.loads(Path(order_file).read_text())
    try:
        profiled = profile(
            ModelChoice.model_validate(order["model"]), order["steps"], order["threads"], order["copies"]
        )
        answer = {"profiled": profiled.model_dump(mode="json")}
    except TestbedError as error:
        answer = {"error": {"type": type(error).__name__, "text": str(error)}}
    Path(answer_file).write_text(json.dumps(answer))
