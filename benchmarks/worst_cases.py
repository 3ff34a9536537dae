"""Search the simulator for the workloads on which each model-blind queue gets the least of a real gain.

    .venv/bin/python benchmarks/worst_cases.py [--seed N] [--steps N] [--write DIR]

It climbs from random starts, so it finds bad cases and proves none the worst. Every figure is a prediction.
`--write scenarios` replaces the worst-* presets, which the default seed and steps reproduce.
"""

import argparse
import math
import random
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from harness import table

import testbed
from testbed.schedulers.buckets import cut
from testbed.schema.workload import Layer, Workload
from testbed.simulator.predict import Simulator

QUEUES = ("net-fair", "net-newest", "net-least-sent")
RULES = {"layer": "a bucket per layer", "25MiB": "DDP's 25 MiB buckets"}
RATES = ("1gbit", "10gbit")
STARTS = 4
REAL_GAIN = 0.10
"""The least share of overlap's time that the rival must save."""

# These keep a find quick to emulate, and free of layers that no model has.
TRANSFER_MS = 400
MAX_LAYERS = 24
MAX_SPREAD = 50
RATIOS = (0.25, 4.0)
BACKWARD_OVER_FORWARD = (1.0, 3.0)


@dataclass(frozen=True)
class Case:
    rule: str
    rate: str
    ratio: float
    backward_over_forward: float
    shape: tuple[tuple[float, float], ...]
    """Each layer's relative bytes and compute time, from 1 to MAX_SPREAD."""

    def layers(self) -> tuple[Layer, ...]:
        total_bytes = TRANSFER_MS / 1000 / Simulator(_base(self.rule, self.rate)).contexts[0].seconds_per_byte
        sizes, times = (sum(column) for column in zip(*self.shape, strict=True))
        forward_ms = self.ratio * TRANSFER_MS / (1 + self.backward_over_forward)
        return tuple(
            Layer(
                name=f"layer{number}",
                bytes=int(round(total_bytes * size / sizes, -3)),
                forward_ms=round(forward_ms * time / times, 2),
                backward_ms=round(self.backward_over_forward * forward_ms * time / times, 2),
            )
            for number, (size, time) in enumerate(self.shape, 1)
        )


@dataclass(frozen=True)
class Find:
    case: Case
    share: float
    gain: float
    buckets: int

    @property
    def cost(self) -> float:
        """A share can often be driven to 0, so a larger gain that is missed breaks the tie."""
        too_little = max(0.0, REAL_GAIN - self.gain) + (self.buckets == 1)
        return (self.share - self.gain / 4) if not too_little else 2 + too_little


@cache
def _base(rule: str, rate: str) -> testbed.Scenario:
    return testbed.load_scenario(buckets=rule, rate=rate, seed=0, policies=["overlap", "app-priority", *QUEUES])


def evaluate(case: Case, queue: str) -> Find:
    base, layers = _base(case.rule, case.rate), case.layers()
    job = base.jobs[0].model_copy(update={"workload": Workload(name="case", source="search", layers=layers)})
    simulator = Simulator(base.model_copy(update={"jobs": (job,)}))
    policies = {policy.name: policy for policy in base.policies}
    overlap, own, rival = (
        simulator.forecast(policies[name])[0].iteration_s for name in ("overlap", queue, "app-priority")
    )
    share = (overlap - own) / (overlap - rival) if rival < overlap else 1.0
    return Find(case, share, 1 - rival / overlap, len(cut(layers, case.rule)))


def changed(case: Case, chance: random.Random) -> Case:
    def nudged(value: float, low: float, high: float, width: float) -> float:
        return min(high, max(low, value * math.exp(chance.gauss(0, width))))

    shape, index, draw = list(case.shape), chance.randrange(len(case.shape)), chance.random()
    if draw < 0.15:
        return replace(case, ratio=nudged(case.ratio, *RATIOS, 0.15))
    if draw < 0.2:
        return replace(case, backward_over_forward=nudged(case.backward_over_forward, *BACKWARD_OVER_FORWARD, 0.3))
    if draw < 0.23:
        return replace(case, rate=chance.choice(RATES))
    if draw < 0.33 and len(shape) > 2:
        del shape[index]
    elif draw < 0.43 and len(shape) < MAX_LAYERS:
        shape.insert(index + chance.randrange(2), chance.choice([shape[index], (1.0, 1.0)]))
    else:
        size, time = (nudged(value, 1, MAX_SPREAD, chance.choice([0, 0.3, 1.5])) for value in shape[index])
        shape[index] = (size, time)
    return replace(case, shape=tuple(shape))


def search(queue: str, rule: str, seed: int, steps: int) -> Find:
    chance, finds = random.Random(f"{seed} {queue} {rule}"), []
    for _ in range(STARTS):
        count = chance.randint(2, MAX_LAYERS)
        shape = tuple((MAX_SPREAD ** chance.random(), MAX_SPREAD ** chance.random()) for _ in range(count))
        best = evaluate(Case(rule, chance.choice(RATES), 1.0, 2.0, shape), queue)
        for _ in range(steps):
            best = min(evaluate(changed(best.case, chance), queue), best, key=lambda find: find.cost)
        finds.append(best)
    return min(finds, key=lambda find: find.cost)


def write(folder: Path, name: str, queue: str, find: Find) -> None:
    case = find.case
    rows = [f"{layer.name},{layer.bytes},{layer.forward_ms:g},{layer.backward_ms:g}" for layer in case.layers()]
    (folder / f"{name}.csv").write_text("\n".join(["layer,bytes,forward_ms,backward_ms", *rows, ""]))
    (folder / f"{name}.toml").write_text(
        "# Written by benchmarks/worst_cases.py.\n"
        f'description = "The worst case found for {queue} with {RULES[case.rule]}: '
        f'a predicted share of {find.share:z.0%}"\n'
        f'policies = ["overlap", "lanes", "{queue}", "app-priority"]\n\n'
        f'[[jobs]]\nworkload = "{name}.csv"\nworkers = 4\nbuckets = "{case.rule}"\n\n'
        f'[topology]\nrate = "{case.rate}"\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=800, help="from each start")
    parser.add_argument("--write", type=Path, metavar="DIR", help="keep the finds here as scenarios")
    arguments = parser.parse_args()
    rows = []
    for queue in QUEUES:
        finds = {rule: search(queue, rule, arguments.seed, arguments.steps) for rule in RULES}
        for rule, find in finds.items():
            # Coarse buckets earn a scenario only where they fail a queue that fine ones do not.
            kept = find.gain >= REAL_GAIN and (rule == "layer" or find.share < finds["layer"].share - 0.1)
            name = f"worst-{queue.removeprefix('net-')}" + ("" if rule == "layer" else f"-{rule.lower()}")
            if kept and arguments.write:
                arguments.write.mkdir(parents=True, exist_ok=True)
                write(arguments.write, name, queue, find)
            case = find.case
            setting = [rule, len(case.shape), case.rate, f"{case.ratio:.2f}"]
            rows.append([queue, *setting, f"{find.gain:.1%}", f"{find.share:z.2f}", f"`{name}`" * kept])
    table(["Policy", "Buckets", "Layers", "Rate", "Ratio", "Rival saves", "Predicted share", "Scenario"], rows)


if __name__ == "__main__":
    main()
