"""Lossy policies under `wrap`, each beside arithmetic that is written out by hand.

python -m tests.runtime.training.lossy_cases RANK WORKERS FOLDER
"""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import testbed
from testbed.runtime.training.wrap import TRACED_STEPS

RANK, WORKERS, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])


def wrapped(scheduler, make_optimizer, model):
    (path := FOLDER / f"policy{RANK}.toml").write_text(f'queue = "fifo"\nscheduler = {{ {scheduler} }}')
    return testbed.wrap(model, make_optimizer(model.parameters()), policy=path)


class Sums(nn.Module):
    """Its gradient is its input, whatever its parameters."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(100_000) for _ in range(4))

    def forward(self, value):
        return 1 + sum((part * value).sum() for part in self.parts) * 1.0


class Recorder(torch.optim.SGD):
    def step(self):
        gradients = [each.grad for each in self.param_groups[0]["params"]]
        self.seen.append(None if gradients[0] is None else [float(each.mean()) for each in gradients])


def deft(links):
    """Step t has the mean gradient t, so each update tells which steps it holds. Two flushes end the training."""
    model, optimizer = wrapped(
        f'name = "deft", links = {links}, guard = false', lambda each: Recorder(each, lr=1), Sums()
    )
    optimizer.seen = []
    for step in range(1, 31):
        optimizer.zero_grad()
        model(step + RANK - (WORKERS - 1) / 2).backward()
        optimizer.step()
        if step in (17, 30):
            optimizer.zero_grad()
            model.flush()
    return optimizer.seen


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Tanh(), nn.Linear(9, 1))


def train(scheduler, steps, *, report=False):
    model, optimizer = wrapped(scheduler, lambda each: torch.optim.SGD(each, lr=0.02, momentum=0.9), network())
    inputs = torch.randn(16, 6, generator=torch.Generator().manual_seed(RANK))
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append((model(inputs) - inputs[:, :1]).square().mean())
        if report:
            model.report_loss(losses[-1])
        losses[-1].backward()
        optimizer.step()
    model.flush()
    parameters = torch.cat([each.detach().flatten() for each in model.parameters()])
    return {"parameters": parameters.tolist(), "losses": [loss.item() for loss in losses]}


def accumulating():
    model, _ = wrapped('name = "deft", guard = false', lambda each: torch.optim.SGD(each, lr=1), Sums())
    try:
        for _ in range(20):
            model(1.0).backward()
    except testbed.InputError as error:
        return str(error)
    return ""


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(FOLDER / "store").as_uri(), rank=RANK, world_size=WORKERS)
    found = {"traced": TRACED_STEPS, "deft": {links: deft(links) for links in (1, 2)}, "guard": {}}
    for report in (False, True):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            train('name = "deft"', 5, report=report)
        found["guard"][report] = [str(each.message) for each in warned]
    exact = ["overlap", "mg-wfbp", "asc-wfbp", "fusion-optimal", "us-byte", "fused-lanes"]
    schedulers = [f'name = "{name}"' for name in exact] + ['name = "priority", tune = true']
    schedulers += [f'name = "{name}", ratio = 1' for name in ("topk-buckets", "topk-flexible")]
    schedulers += [
        f'name = "topk", ratio = 1, leader = "var", exchange = "{each}"' for each in ("direct", "ring", "tree")
    ]
    found["dense"] = {scheduler: train(scheduler, 12) for scheduler in schedulers}
    found["adaptive"] = train('name = "topk-adaptive", explore_steps = 3', 30)
    found["accumulating"] = accumulating()
    (FOLDER / f"rank{RANK}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
