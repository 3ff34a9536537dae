"""Run several stacks in one process, since their imports are slow: every_stack.py FOLDER STACK..."""

import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist

folder, found = Path(sys.argv[1]), {}
dist.init_process_group("gloo")
for stack in sys.argv[2:]:
    for clip in (False, True):
        (own := folder / f"{stack}-{clip}").mkdir(parents=True, exist_ok=True)
        found[stack, clip] = importlib.import_module(stack).run(own, clip)
torch.save(found, folder / f"rank{dist.get_rank()}.pt")
dist.destroy_process_group()
