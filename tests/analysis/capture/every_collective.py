"""A script for `testbed exec`, whose collectives each have a size of their own."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
for _ in range(3):
    dist.all_reduce(torch.ones(300_001))
    dist.all_gather([torch.empty(20_000) for _ in range(size)], torch.ones(20_000))
    dist.broadcast(torch.ones(50_000), 0)
    dist.all_to_all_single(torch.empty(size * 100), torch.ones(size * 100))
    if rank < 2:
        (dist.recv if rank else dist.send)(torch.ones(7_000), 1 - rank, tag=5)
    dist.barrier()
    time.sleep(0.1)
dist.destroy_process_group()
