"""`wrap(clip=...)` beside stock DDP with `clip_grad_norm_`. Every rank runs all cases in one process.

python -m tests.runtime.training.clipping_cases RANK WORKERS FOLDER DEVICE
"""

import json
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import testbed
from testbed.runtime.training.guard import Guarded

STEPS = 8
NORMS = {"always": 0.01, "never": 100.0}
POLICIES = ("ddp", "net-newest", "app-split", "net-split")


def train(policy, norm):
    """Two micro-batches make a step. One layer has fewer values than there are ranks, and one is never used."""
    torch.manual_seed(RANK)
    net = nn.Sequential(nn.Linear(9, 64), nn.Tanh(), nn.Linear(64, 65), nn.PReLU(), nn.Linear(65, 3))
    net[1].never = nn.Linear(2, 2).requires_grad_(policy != "ddp")
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.5)
    if policy:
        model, optimizer = testbed.wrap(net, optimizer, policy, clip=norm)
    else:
        model = DistributedDataParallel(net, find_unused_parameters=True)
    bitten = deferred = 0
    for _ in range(STEPS):
        for last in (False, True):
            with nullcontext() if last else model.no_sync():
                loss = nn.functional.cross_entropy(model(inputs := torch.randn(8, 9)), inputs[:, :3].argmax(1))
                time.sleep(0.002 * RANK)
                loss.backward()
        if not policy:
            bitten += bool(nn.utils.clip_grad_norm_(net.parameters(), norm) > norm)
        optimizer.step()
        optimizer.zero_grad()
        deferred += any(type(each) is Guarded for each in net.parameters())
    values = torch.cat([each.flatten() for each in net.state_dict().values()]).tolist()
    return {"parameters": values, "bitten": bitten, "deferred": deferred}


def accumulate_without_no_sync(policy):
    """Return the refusal, and the passes before it. A step that is skipped leaves nothing to add to."""
    net = nn.Linear(3, 3)
    model, optimizer = testbed.wrap(net, torch.optim.SGD(net.parameters()), policy, clip=0.01)
    afters = [optimizer.step] * 3 + [optimizer.zero_grad, lambda: optimizer.zero_grad(False)] + [lambda: None] * 2
    for passes, after in enumerate(afters):
        try:
            model(torch.ones(3)).sum().backward()
        except testbed.InputError as error:
            return str(error), passes
        after()
    return "", len(afters)


if __name__ == "__main__":
    RANK, workers, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=RANK, world_size=workers)
    found = {
        when: {each or "stock": train(each, norm) for each in (None, *POLICIES)} for when, norm in NORMS.items()
    }
    found["unsynced"] = [accumulate_without_no_sync(each) for each in ("overlap", "app-split")]
    (folder / f"rank{RANK}.json").write_text(json.dumps(found))
