"""A torchrun script that times a built-in model under several policies, in shuffled blocks of steps.

wrapped.py MODEL ROUNDS POLICY[:BUCKETS][+clipping]...
"""

import json
import random
import sys
import time
import warnings

import torch
import torch.distributed as dist

import testbed
from testbed.runtime.training import models

STEPS = 4


def block_ms(model: torch.nn.Module, task: tuple, *, clipping: bool) -> float:
    """Time a step, from the end of one forward pass to the end of a later one, when nothing is in flight."""
    optimizer, batches, loss_function = task
    marks = []
    for _ in range(STEPS + 1):
        inputs, targets = next(batches)
        loss = loss_function(model(inputs), targets)
        marks.append(time.perf_counter())
        loss.backward()
        if clipping:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.state_dict()  # this waits for the last exchange
    return 1000 * (marks[-1] - marks[0]) / STEPS


def main() -> None:
    name, rounds, *variants = sys.argv[1:]
    warnings.simplefilter("ignore", RuntimeWarning)
    dist.init_process_group("gloo")
    setup = getattr(models, name)
    runs = {}
    for variant in variants:
        model, *task = setup(dist.get_rank(), dist.get_world_size())[:4]
        policy, _, buckets = variant.partition("+")[0].partition(":")
        runs[variant] = testbed.wrap(model, task[0], policy, buckets=buckets or "default")[0], tuple(task)
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    dice = random.Random(0)
    for _ in range(int(rounds) + 1):
        for variant in dice.sample(variants, len(variants)):
            times[variant].append(block_ms(*runs[variant], clipping="+" in variant))
    if dist.get_rank() == 0:
        print(json.dumps({variant: own[1:] for variant, own in times.items()}))


if __name__ == "__main__":
    main()
