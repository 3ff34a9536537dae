"""The predictions of every preset and of some combinations of flags, and the combinations that are refused."""

import hashlib
import json

import pytest

from tests.pinned.support import RECORDING, pinned, recorded, run, run_json

VOLATILE = {"started", "wall_s", "machines", "command"}
PROFILED = {"train", "topk-train"}
"""These time a real model first, so no two of their predictions are equal."""

SMALL = "--workload small.csv --rate 1gbit"
SPLIT = "--workload gpt-25m --blocks 2 --hidden 256 --device-speed 0.1tflops --rate 1gbit"
THREE = "--policy overlap --policy net-newest --policy app-priority"
COMBINATIONS = {
    "servers": f"predict {SMALL} --workers 3 --servers 2",
    "tp": f"predict {SPLIT} --parallel tp2-dp2 --sequence 256 --batch 2",
    "pp": f"predict {SPLIT} --parallel pp2-dp2 --micro-batches 3",
    "fsdp": f"predict {SPLIT} --parallel fsdp4 --prefetch 1",
    "ep": f"predict {SPLIT} --parallel ep2-dp2 --skew 0.5 --micro-batches 1",
    "top-k": f"predict {SMALL} --topk-ratio 0.05 --policy overlap --policy topk-allgather --policy topk-star",
    "top-k-delay": f"predict {SMALL} --delay 2ms --policy topk-flexible --policy topk-var-tree",
    "two-jobs": "predict two-jobs.toml",
    "two-jobs-weighted": "predict two-jobs.toml --policy job-weighted --policy net-fair --rate 1gbit",
    "jitter": f"predict {SMALL} --compute-jitter 5% --straggler 1.2 {THREE}",
    "costs": f"predict {SMALL} --costs nccl.txt --policy overlap --policy mg-wfbp --policy app-priority",
    "delay": f"predict {SMALL} --delay 2ms --congestion-control cubic",
    "leaf-spine": f"predict {SMALL} --topology leaf-spine --placement spread {THREE}",
    "fat-tree": f"predict {SMALL} --topology fat-tree --workers 8 --placement spread {THREE}",
    "bucket-count": f"predict {SMALL} --buckets 3 --workers 2 {THREE}",
    "bucket-size": f"predict --workload resnet50 --buckets 25MiB --batch 16 --device-speed 5tflops {THREE}",
    "sweep": f"sweep --predict --workload small.csv --workers 2,4 --ratio 0.5,1,2 {THREE}",
}
POLICY_FLAGS = {"deft-two-links": "--topology dual-rail"}
REFUSED = [
    f"predict {SPLIT} --parallel tp2-dp2 --servers 2",
    f"predict {SPLIT} --parallel tp2-dp2 --workers 3",
    f"predict {SPLIT} --parallel tp2-dp2 --policy topk-allgather",
    f"predict {SPLIT} --parallel pp2-dp2 --policy deft",
    f"predict {SMALL} --parallel tp2-dp2",
    f"predict {SMALL} --blocks 2",
    f"predict {SMALL} --servers 2 --policy topk-allgather",
    f"predict {SMALL} --servers 2 --costs nccl.txt",
    f"predict {SMALL} --policy deft-two-links",
    f"predict {SMALL} --train mlp",
    f"predict {SMALL} --workers 3 --placement h0,h1",
    "predict study",
    "sweep --predict --workload small.csv --ratio 1 --rate 1gbit",
    "sweep --predict --workload small.csv --ratio 1 --slurm",
]


def presets(kind):
    """Those that `testbed list` showed at the recording, so that a new preset needs no pin."""
    if RECORDING:
        return pinned("presets", kind, [each["name"] for each in run_json("list")[kind]])
    return recorded("presets")[kind]


def steady(value):
    """Without volatile keys, and with floats to 9 digits. A difference that should cancel counts as zero."""
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if key not in VOLATILE}
    if isinstance(value, list):
        return [steady(each) for each in value]
    if isinstance(value, float):
        rounded = float(f"{value:.9g}") if abs(value) > 1e-12 else 0.0
        return int(rounded) if rounded.is_integer() else rounded
    return value


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def assert_as_pinned(key, command):
    command += " --seed 1"
    document = run_json(command)
    points = {f"{point['id']} ": point for point in document["points"]} if "points" in document else {"": document}
    times = {
        label + policy["name"]: policy["predicted_ms"]
        for label, point in points.items()
        for policy in point["policies"]
    }
    parts = {part: digest(value) for part, value in steady(document).items()}
    before = pinned("predictions", key, {"ms": times, "parts": parts})
    differing = sorted(part for part in parts | before["parts"] if parts.get(part) != before["parts"].get(part))
    message = f"{key} (testbed {command}) differs in {differing}"
    assert times == pytest.approx(before["ms"], rel=1e-9, abs=0), message
    assert not differing, message


@pytest.mark.parametrize("name", [name for name in presets("scenarios") if name not in PROFILED])
def test_scenario(name):
    is_sweep = name.startswith(("study", "topk-map", "parallel-")) and name != "parallel-3d"
    assert_as_pinned(f"scenario {name}", f"sweep {name} --predict" if is_sweep else f"predict {name}")


@pytest.mark.parametrize("name", presets("policies"))
def test_policy(name):
    assert_as_pinned(f"policy {name}", f"predict {SMALL} --policy {name} {POLICY_FLAGS.get(name, '')}")


@pytest.mark.parametrize("name", COMBINATIONS)
def test_combination(name):
    assert_as_pinned(f"combination {name}", COMBINATIONS[name])


@pytest.mark.parametrize("command", REFUSED)
def test_refusal(command):
    assert run(command) == (2, "")
