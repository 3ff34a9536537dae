"""One rank of the do-it-yourself baseline. diy.py starts it inside a Mininet host."""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def private_bytes() -> int:
    rows = (line.split() for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    return 1024 * sum(int(row[1]) for row in rows if row[0] in ("Private_Clean:", "Private_Dirty:"))


def time_all_reduce(tensor: torch.Tensor, rank: int, workers: int) -> float:
    tensor.fill_(rank + 1)
    dist.barrier()
    started_s = time.monotonic()
    dist.all_reduce(tensor)
    elapsed_s = time.monotonic() - started_s
    # The check must not take a core from a rank that is still being timed.
    dist.barrier()
    # Comparing element by element would allocate a mask, which could count as the rank's memory.
    low, high = (bound.item() for bound in torch.aminmax(tensor))
    expected = workers * (workers + 1) // 2
    if not low == high == expected:
        sys.exit(f"rank {rank}: the sums run from {low} to {high}, and should all be {expected}")
    return elapsed_s


def run(
    *,
    rank: int,
    workers: int,
    elements: int,
    iterations: int,
    timeout_s: float,
    store_path: str,
    report_path: str,
) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, workers)
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=workers, timeout=timeout)
    ready_s = time.monotonic()

    tensor = torch.empty(elements, dtype=torch.float32)
    _warm_up_s, *times_s = (time_all_reduce(tensor, rank, workers) for _ in range(iterations + 1))

    # Shared library pages count as private once the other ranks are gone, so none may leave early.
    dist.barrier()
    report = {"ready_s": ready_s, "times_s": times_s, "private_bytes": private_bytes()}
    dist.barrier()
    dist.destroy_process_group()
    Path(report_path).write_text(json.dumps(report))


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
