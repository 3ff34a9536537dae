"""Records the traces that test_trace.py reads, into the folder that it is given."""

import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile, schedule
from torch.utils.checkpoint import checkpoint

FOLDER = Path(sys.argv[1])
PEER_LATE_S = 0.25
STEPS = 4


class Tied(nn.Module):
    """Its modules are declared in another order than that of their use, and its head is its embedding."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.last = nn.Linear(24, 16, bias=False)
        self.first = nn.Linear(16, 24, bias=False)
        self.frozen = nn.Linear(24, 24).requires_grad_(False)
        self.embedding = nn.Embedding(100, 16)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.reentrant = reentrant

    def middle(self, values):
        return self.last(self.frozen(self.first(values).relu()))

    def forward(self, tokens):
        values = self.embedding(tokens)
        if self.reentrant is None:
            values = self.middle(values)
        else:
            values = checkpoint(self.middle, values, use_reentrant=self.reentrant)
        return (self.scale * values) @ self.embedding.weight.T


def record(name, model, *, passes=1, shapes=True, clip=False, closure=False, late_s=0.0):
    """Profile all but the first micro-batch. As in many programs, the profiler steps with each micro-batch."""
    optimizer = torch.optim.AdamW(model.parameters())
    plan = schedule(wait=0, warmup=1, active=STEPS * passes - 1, repeat=1)

    def run_passes():
        optimizer.zero_grad()
        for left in reversed(range(passes)):
            with model.no_sync() if left and hasattr(model, "no_sync") else nullcontext():
                loss = model(torch.randint(100, (8,))).square().mean()
                time.sleep(0 if left else late_s)
                loss.backward()
            if left:
                profiler.step()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    with profile(activities=[ProfilerActivity.CPU], record_shapes=shapes, schedule=plan) as profiler:
        for _ in range(STEPS):
            if closure:
                optimizer.step(run_passes)
            else:
                run_passes()
                optimizer.step()
            profiler.step()
    profiler.export_chrome_trace(str(FOLDER / name))


def with_ddp(rank):
    dist.init_process_group("gloo", init_method=(FOLDER / "store").as_uri(), rank=rank, world_size=2)
    record(f"ddp{rank}.json", nn.parallel.DistributedDataParallel(Tied()), passes=2, late_s=rank * PEER_LATE_S)
    record(f"ddp-bare{rank}.json", nn.parallel.DistributedDataParallel(Tied()), shapes=False)
    dist.destroy_process_group()


def alone():
    record("plain.json.gz", Tied())
    record("accumulated.json", Tied().bfloat16(), passes=3, clip=True)
    record("closure.json", Tied(), closure=True)
    record("checkpointed.json", Tied(reentrant=False))
    record("reentrant.json", Tied(reentrant=True))
    record("bare.json", Tied(), shapes=False)
    record("double.json", Tied().double())
    observer = ExecutionTraceObserver().register_callback(str(FOLDER / "chakra.json"))
    with profile(record_shapes=True, execution_trace_observer=observer) as profiler, torch.no_grad():
        Tied()(torch.randint(100, (8,)))
    observer.unregister_callback()
    profiler.export_chrome_trace(str(FOLDER / "inference.json"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.AdamW(Tied().parameters())  # This loads much of torch, which both ranks then share.
    if (peer := os.fork()) == 0:
        with_ddp(1)
        os._exit(0)
    with_ddp(0)
    os.waitpid(peer, 0)
    alone()
