"""The benchmark of an unmodified script under `testbed wrap`."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import Harness, table

_SCRIPT = str(Path(__file__).with_name("clipping_script.py"))
_STEPS, _UNTIMED, _ROUNDS = 12, 4, 3
_PAYLOAD_SHARE = 1448 / 1514
_AIM = 1.08


class Variant(NamedTuple):
    name: str
    policy: str
    python: tuple[object, ...]
    """Python's arguments."""
    simulated: tuple[str, ...]
    """The flags that describe it to `predict`."""


def _wrapped(name: str, buckets: str) -> Variant:
    python = ("-m", "testbed", "wrap", "--buckets", buckets, _SCRIPT, _STEPS)
    return Variant(name, "net-split", python, ("--policy", "net-split", "--buckets", buckets))


# Each side runs as it comes, and tuned. The model is smaller than one of DDP's own buckets, which overlap little.
_VARIANTS = (
    Variant("DDP", "ddp", (_SCRIPT, _STEPS), ("--policy", "ddp")),
    Variant("DDP, bucket_cap_mb=1", "ddp", (_SCRIPT, _STEPS, 1), ("--policy", "overlap", "--buckets", "1MiB")),
    _wrapped("net-split", "default"),
    _wrapped("net-split, a bucket for each block", "6"),
)


class Run(NamedTuple):
    step_ms: float
    loss: float
    doubts: list[str]


def _run(harness: Harness, variant: Variant, rate: str) -> Run:
    out = Path(tempfile.mkdtemp(prefix="script-", dir=harness.out))
    flags = ("--workers", 2, "--rate", rate, "--policy", variant.policy, "--out", out, "--json")
    command = [sys.executable, "-m", "testbed", "exec", *flags, "--", sys.executable, *variant.python]
    result = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    lines = (out / "rank0.log").read_text().splitlines()
    own = json.loads(next(line for line in lines if line.startswith('{"marks_s"')))
    marks_s = own["marks_s"][_UNTIMED - 1 :]
    return Run(1000 * (marks_s[-1] - marks_s[0]) / (len(marks_s) - 1), own["loss"], result["doubts"])


def _predicted_ms(harness: Harness, variant: Variant, file: Path, rate: str) -> float:
    network = ("--workload", file, "--clip", "--workers", 2, "--rate", rate)
    return harness.testbed("predict", *network, *variant.simulated)["policies"][0]["predicted_ms"]


def unmodified_script(harness: Harness) -> None:
    """The rate makes an all-reduce as long as the compute. Each round runs all variants, in a shuffled order."""
    file = Path(tempfile.mkdtemp(prefix="script-", dir=harness.out), "script.csv")
    layers = harness.testbed("profile", "--workers", 2, "--out", file, "--script", _SCRIPT, 100)["layers"]
    size = sum(layer["bytes"] for layer in layers)
    compute_ms = sum(layer["forward_ms"] + layer["backward_ms"] for layer in layers)
    rate = f"{round(8 * size / _PAYLOAD_SHARE / compute_ms / 1000)}mbit"

    runs: dict[Variant, list[Run]] = {variant: [] for variant in _VARIANTS}
    dice = random.Random(0)
    for _ in range(_ROUNDS):
        for variant in dice.sample(_VARIANTS, len(_VARIANTS)):
            runs[variant].append(_run(harness, variant, rate))

    medians_ms = {variant: statistics.median(run.step_ms for run in own) for variant, own in runs.items()}
    best_ms = min(time_ms for variant, time_ms in medians_ms.items() if variant.policy == "ddp")
    rows = []
    for variant, own in runs.items():
        gain = best_ms / medians_ms[variant]
        rows.append(
            [
                variant.name,
                f"{medians_ms[variant]:.0f} ({', '.join(f'{run.step_ms:.0f}' for run in own)})",
                f"{_predicted_ms(harness, variant, file, rate):.0f}",
                f"{gain:.2f}",
                f"{own[0].loss:.4f}",
                f"{sum(not run.doubts for run in own)} of {len(own)}",
                "" if variant.policy == "ddp" else harness.target(f"a script under {variant.name}", gain >= _AIM),
            ]
        )
    print(f"{size / 1e6:.1f} MB of gradients and {compute_ms:.0f} ms of compute, on 2 ranks at {rate}:\n")
    headers = ["Median ms (each run)", "Predicted ms", "Over the best DDP", "Last loss", "Trusted"]
    table(["Script under", *headers, f"{_AIM} or more"], rows)
    if doubts := [doubt for own in runs.values() for run in own for doubt in run.doubts]:
        print(f"The first of exec's doubts: {doubts[0]}\n")


SECTIONS = (unmodified_script,)
