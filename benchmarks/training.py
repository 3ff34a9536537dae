"""The benchmarks of real training and of `wrap`."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from harness import Document, Harness, by_name, measured, median_ms, policies, scaling, table

COMPARED = ("serial", "ddp", "overlap", "net-fair", "net-newest", "app-priority")
_SCRIPT = str(Path(__file__).with_name("wrapped.py"))


def _trained(harness: Harness, label: str, *more: object) -> Document:
    return harness.stored(label, "compare", "--train", "cnn", *policies(*COMPARED), "--seed", 1, *more)


def _free(harness: Harness) -> Document:
    """A large batch needs a slow link, whose packets take less of the ranks' cores."""
    return _trained(harness, "cnn", "--slow", 1, "--batch", 256, "--iterations", 4)


def _rate(result: Document) -> str:
    return f"{result['scenario']['topology']['links'][0]['rate_bps'] / 1e6:g}mbit"


def against_ddp(harness: Harness) -> None:
    for result in (_free(harness), _trained(harness, "cnn-paced", "--slow", 2.5, "--batch", 64, "--iterations", 4)):
        workload, rows = result["workload"], []
        compute_ms = workload["forward_ms"] + workload["backward_ms"]
        print(f"With {scaling(result)}, at {_rate(result)}, and {compute_ms:.0f} ms of compute in the profile:\n")
        for name, policy in by_name(result).items():
            gain, numerics = median_ms(result, "ddp") / median_ms(result, name), policy["numerics"]
            met = gain >= 1.15 and policy["trusted"] and by_name(result)["ddp"]["trusted"]
            aim = harness.target(f"{name} over ddp", met) if name.startswith("net-") else ""
            same = "yes" if numerics["same_parameters"] else "NO"
            rows.append([name, measured(policy), f"{gain:.2f}", f"{numerics['last_loss']:.6f}", same, aim])
        table(["Policy", "Measured ms", "Over ddp", "Last loss", "Same bits as ddp", "1.15 or more"], rows)


def replay_against_training(harness: Harness) -> None:
    """The profile is made by the command, apart from the one that the training made for itself."""
    trained, names = _free(harness), ("serial", "overlap", "net-fair")
    file = harness.out / "cnn.csv"
    harness.stored(file.name, "profile", "cnn", "--batch", 256, "--workers", 2, "--steps", 20)
    network = ("--workers", 2, "--rate", _rate(trained))
    replayed = harness.stored("cnn-replayed", "compare", "--workload", file, *network, *policies(*names))
    rows = []
    for name in names:
        both = [by_name(result)[name] for result in (trained, replayed)]
        error = median_ms(replayed, name) / median_ms(trained, name) - 1
        met = harness.target(f"replay of {name}", abs(error) <= 0.1 and all(each["trusted"] for each in both))
        rows.append([name, *map(measured, both), f"{error:+.1%}", met])
    table(["Policy", "Trained ms", "Replayed ms", "Difference", "Within 10%"], rows)


def _blocks(launcher: list[str], *arguments: str) -> dict[str, list[float]]:
    command = [sys.executable, "-m", *launcher, _SCRIPT, *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line[line.index("{") :] for line in output.splitlines() if '{"ddp"' in line))


def _against_first(blocks: dict[str, list[float]]) -> dict[str, tuple[str, float, str]]:
    """Each block is compared with the first variant's in the same round, as the machine's speed drifts."""
    found = {}
    for name, own in blocks.items():
        ratios = [mine / theirs - 1 for mine, theirs in zip(own, blocks["ddp"], strict=True)]
        half = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        found[name] = f"{statistics.median(own):.1f}", statistics.mean(ratios), f"± {half:.1%}"
    return found


def wrap_overhead(harness: Harness) -> None:
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    rows = []
    for model in ("cnn", "transformer"):
        variants = ("ddp", "net-fair", "net-fair:auto", "app-priority", "app-priority:auto")
        found = _against_first(_blocks(torchrun, model, "18", *variants))
        for name, (time_ms, slower, half) in found.items():
            judged = [f"{slower:+.1%} {half}", harness.target(f"wrap of {model}, {name}", slower <= 0.03)]
            rows.append([model, name, time_ms, *(["", ""] if name == "ddp" else judged)])
    table(["Model", "Policy", "ms", "Against DDP", "At most 3%"], rows)


def clipping(harness: Harness) -> None:
    rate = "130mbit"
    out = str(harness.out / f"clipping-{len(list(harness.out.iterdir()))}")
    launcher = ["testbed", "exec", "--workers", "2", "--rate", rate, "--policy", "net-fair", "--out", out, "--"]
    variants = ("ddp", "overlap", "net-fair", "net-fair+clipping")
    found = _against_first(_blocks([*launcher, sys.executable], "cnn", "5", *variants))
    rows = [[name, time_ms, f"{slower:+.0%} {half}"] for name, (time_ms, slower, half) in found.items()]
    table([f"At {rate}", "ms", "Against DDP"], rows)


SECTIONS = (against_ddp, replay_against_training, wrap_overhead, clipping)
