"""Checks of the way from a device's memory to gloo and back, without a scheduler."""

from concurrent.futures import Future
from contextlib import nullcontext

import torch
from torch import nn

from testbed.collectives import algorithm_of
from testbed.core.actions import GRADIENT, PAIRS, Compress, Move, Slice, Transfer, Update
from testbed.runtime.lanes import Lanes
from testbed.runtime.training.compression import CompressedGradients, top_k_on_device
from testbed.runtime.training.gradients import DelayedGradients, Gradients
from testbed.runtime.training.module_buffers import ModuleBuffers
from testbed.schedulers.base import Plan, reference_to
from testbed.schedulers.baselines import Serial
from testbed.schedulers.buckets import Bucket
from testbed.schedulers.topk.selection import SAMPLE

KINDS = ("all-reduce", "pipelined-ring", "tree")
BOTH = (0, 1)
COUNT = 2**16


def connect(rank, kind="all-reduce"):
    channels = algorithm_of(kind).channels
    return Lanes([BOTH] * 2, rank.number, store=rank.store(), address="127.0.0.1", seed=0, channels=channels)


def two_buckets(rank, **fields):
    bucket = Bucket(layers=1, bytes=4 * COUNT, forward_s=0, backward_s=0)
    plan = Plan(
        scheduler=reference_to(Serial), roles=("worker",) * 2, buckets=(bucket,) * 2, lanes=(BOTH,) * 2, **fields
    )
    return plan, [[torch.zeros(COUNT, device=rank.device, requires_grad=True)] for _ in range(2)]


def ramp(rank):
    return torch.arange(COUNT, dtype=torch.float32, device=rank.device)


def fill(gradients, bucket, values):
    gradients.buckets[bucket][0].grad = values
    gradients.fill(bucket, [True])


def send(gradients, bucket, kind="all-reduce", buffer=GRADIENT, kernel_ended=None):
    """Each bucket has its own lane. The future tells whether the kernel had ended when the transfer did."""
    ended = Future()

    def done(error, numbers=()):
        ended.set_exception(error) if error else ended.set_result(bool(kernel_ended and kernel_ended()))

    gradients.send(Transfer(kind, kind, BOTH, bucket, (Slice(bucket, 0, 4 * COUNT),), buffer=buffer), done)
    return ended


def rounds(rank):
    """A first round has no long kernel, as CUDA may wait for the whole device when it first loads a kernel."""
    return enumerate((nullcontext, rank.long_kernel), start=1)


def overlap(rank, kind):
    """A long kernel lies between two gradients, and both are queued before either is sent, the later one first."""
    gradients = Gradients(*two_buckets(rank), connect(rank, kind))
    for step, long_kernel in rounds(rank):
        values = ramp(rank) * step * (2 * rank.number + 1)
        fill(gradients, 1, values)
        with long_kernel() as kernel_ended:
            fill(gradients, 0, values)
            later, earlier = [send(gradients, bucket, kind, GRADIENT, kernel_ended) for bucket in (0, 1)]
            earlier_waited = earlier.result()
        later_waited = later.result()
        means = [gradients.averages(bucket)[0][1].clone() for bucket in (0, 1)]
    assert not earlier_waited, "a transfer waited for a kernel that was queued after its gradient"
    assert later_waited, "a transfer ended before its gradient was computed"
    assert all(torch.equal(mean, ramp(rank) * 4) for mean in means)


def top_k(rank):
    gradients = CompressedGradients(*two_buckets(rank), connect(rank), rank.number)
    for _, long_kernel in rounds(rank):
        values = torch.zeros(COUNT, device=rank.device)
        values[rank.number : rank.number + 2] = 2
        fill(gradients, 0, values)
        gradients.compress(Compress(0, 0, keep=2, seconds=0))
        with long_kernel() as kernel_ended:
            waited = send(gradients, 0, "all-gather", PAIRS, kernel_ended).result()
        gradients.apply(Update("update", (0,), (0,), buffer=PAIRS))
        mean = gradients.averages(0)[0][1]
    assert not waited, "a message waited for a kernel that was queued after its compression"
    assert (mean[:3].tolist(), float(mean.sum())) == ([1, 2, 1], 4)


def delayed(rank):
    """Two iterations add up and move to another buffer, where a third joins them after their exchange."""
    gradients = DelayedGradients(*two_buckets(rank, buffers=(GRADIENT, "held")), connect(rank))
    for factor in (2, 4):
        fill(gradients, 0, ramp(rank) * factor)
    gradients.apply(Move("first", (0,), GRADIENT, "held"))
    send(gradients, 0, buffer="held").result()
    for factor in (1, 5):
        fill(gradients, 0, ramp(rank) * factor)
    send(gradients, 0).result()
    gradients.apply(Move("second", (0,), GRADIENT, "held"))
    gradients.apply(Update("update", (0,), (0, 1, 2, 3), buffer="held"))
    assert torch.equal(gradients.averages(0)[0][1], ramp(rank) * 3)


def selection(rank):
    normal = torch.randn(7 * SAMPLE, device=rank.device)
    for values in (normal, normal.round(), normal.sort().values, torch.zeros_like(normal)):
        ordered = values.abs().sort(descending=True).values
        for keep in (1, 500, 20_000, len(values)):
            found = top_k_on_device(values, keep)
            assert len(found.unique()) == keep
            assert torch.equal(values[found].abs().sort(descending=True).values, ordered[:keep])


def module_buffers(rank):
    norm, lanes = nn.BatchNorm1d(5, device=rank.device), connect(rank)
    buffers = ModuleBuffers(norm, lanes.group(0))
    for step, long_kernel in rounds(rank):
        with long_kernel() as kernel_ended:
            norm.running_mean.fill_(step + 10 * rank.number)
            buffers.after_forward()
            waited = kernel_ended and kernel_ended()
        buffers.before_forward()
    assert not waited, "the model's thread waited for its forward pass"
    assert (norm.running_mean.device, norm.running_mean.tolist()) == (rank.device, [2] * 5)


def own_device(rank):
    used = [number for number in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(number)]
    assert used == [rank.device.index]
