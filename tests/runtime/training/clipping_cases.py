"""Scripts that clip, under `wrap` and under stock DDP. Every rank runs all cases in one process.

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
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import testbed

STEPS = 8
LIMIT = 0.01


def by_method(model):
    return model.clip_grad_norm_(LIMIT) if hasattr(model, "clip_grad_norm_") else by_name(model)


def by_name(model, limit=LIMIT):
    return clip_grad_norm_(model.parameters(), limit)


def as_accelerate_does(model):
    parameters = [each for each in model.parameters() if each.grad is not None]
    norm = get_total_norm([each.grad for each in parameters])
    clip_grads_with_norm_(parameters, LIMIT, norm)
    return norm


def by_hand(model):
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    norm = sum(gradient.norm() ** 2 for gradient in gradients) ** 0.5
    for gradient in gradients:
        gradient *= LIMIT / float(norm)
    return norm


def by_assignment(model):
    parameters = [each for each in model.parameters() if each.grad is not None]
    norm = get_total_norm([each.grad for each in parameters])
    for each in parameters[::2]:
        each.grad *= LIMIT / norm
    for each in parameters[1::2]:
        each.grad.data *= LIMIT / norm
    return norm


def through_aliases(model):
    """Only the first rank has waited for some of the gradients."""
    aliases = [each.grad.data.detach() for each in model.parameters() if each.grad is not None]
    if RANK == 0:
        aliases[-1].sum()
    norm = torch.stack([alias.norm(2) for alias in aliases]).norm()
    for alias in aliases:
        alias.mul_(LIMIT / norm)
    return norm


def in_two_groups(model):
    parameters = list(model.parameters())
    return clip_grad_norm_(parameters[:2], LIMIT, foreach=False) + clip_grad_norm_(parameters[2:], 2 * LIMIT)


def after_a_look_on_one_rank(model):
    if RANK == 0:
        [each.grad.sum() for each in model.parameters() if each.grad is not None]
    return by_name(model)


def after_a_hidden_change(model):
    model.module[0].weight.grad.data.mul_(3)  # which counts as no change of `.grad` to torch
    return by_name(model)


def after_another_optimizers_step(model):
    """Only the first rank has waited for the gradients."""
    weights = [each for each in model.parameters() if each.dim() == 2]
    if RANK == 0:
        [each.grad.sum() for each in weights if each.grad is not None]
    if not hasattr(model, "for_biases"):
        model.for_biases = torch.optim.SGD([each for each in model.parameters() if each.dim() == 1], lr=0.1)
    model.for_biases.step()
    return clip_grad_norm_(weights, LIMIT)


# Name: the way to clip, further options, and whether all but the traced steps must be deferred.
CASES = {
    "imported by name": (by_name, {}, True),
    "a norm that is never reached": (lambda model: by_name(model, 100), {}, True),
    "the method": (by_method, {}, True),
    "as accelerate does": (as_accelerate_does, {}, True),
    "by hand": (by_hand, {}, True),
    "by assignment": (by_assignment, {}, True),
    "through aliases": (through_aliases, {}, True),
    "two groups": (in_two_groups, {}, True),
    "an unused layer": (by_name, {"unused": True}, True),
    "accumulation with exchanges": (by_name, {"no_sync": False}, True),
    "twice": (lambda model: by_name(model, 2 * LIMIT) + by_name(model), {}, False),
    "the largest value": (lambda model: clip_grad_norm_(model.parameters(), LIMIT, torch.inf), {}, False),
    "a look on one rank": (after_a_look_on_one_rank, {}, False),
    "after another optimizer's step": (after_another_optimizers_step, {}, False),
    "a hidden change": (after_a_hidden_change, {}, False),
    "a GradScaler": (by_name, {"scaled": True}, False),
}
UNDER_ALL = ("imported by name", "the method")
"""The other cases run under net-split alone."""
ON_MORE_RANKS = ("imported by name", "an unused layer", "a look on one rank")
POLICIES = ("net-split", "app-split", "net-newest", "ddp")


def train(policy, clip, *, unused=False, no_sync=True, scaled=False):
    """Two micro-batches make a step. One layer has fewer values than there are ranks."""
    torch.manual_seed(RANK)
    net = nn.Sequential(nn.Linear(9, 64), nn.Tanh(), nn.Linear(64, 65), nn.PReLU(), nn.Linear(65, 3))
    net[1].never = nn.Linear(2, 2).requires_grad_(unused)
    optimizer = torch.optim.SGD(net.to(DEVICE).parameters(), lr=0.5, momentum=0.5)
    if policy:
        model, optimizer = testbed.wrap(net, optimizer, policy)
    else:
        model = DistributedDataParallel(net, find_unused_parameters=unused)
    scaler, norms = torch.amp.GradScaler(DEVICE, init_scale=64.0, enabled=scaled), []
    for step in range(STEPS):
        for last in (False, True):
            with model.no_sync() if no_sync and not last else nullcontext():
                inputs = torch.randn(8, 9).to(DEVICE)
                loss = nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
                time.sleep(0.002 * RANK)
                scaler.scale(loss * (torch.inf if scaled and step == 5 and RANK == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        norms.append(float(clip(model)))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    model(inputs)
    values = torch.cat([each.flatten() for each in net.state_dict().values()]).tolist()
    return {"parameters": values, "norms": norms, "deferred": getattr(model, "deferred_steps", 0)}


def compare(name):
    clip, options, _ = CASES[name]
    policies = POLICIES if name in UNDER_ALL else POLICIES[:1]
    return {policy or "stock": train(policy, clip, **options) for policy in (None, *policies)}


if __name__ == "__main__":
    RANK, workers, folder, DEVICE = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=RANK, world_size=workers)
    found = {name: compare(name) for name in (CASES if workers == 2 else ON_MORE_RANKS)}
    (folder / f"rank{RANK}.json").write_text(json.dumps(found))
