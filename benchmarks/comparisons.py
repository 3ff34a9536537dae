"""The benchmarks of `compare` and `predict`."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from harness import Document, Harness, busy_machine, by_name, measured, median_ms, policies, scaling, show, table

VGG16 = "pipedream/vgg16.graph.txt"
# The simulator's values for that profile, and how near each measurement should be.
IDEAL_MS = {
    "serial": (1366.9, 0.03),
    "overlap": (928.8, 0.03),
    "net-fair": (699.2, 0.03),
    "net-newest": (695.3, 0.03),
    "app-priority": (695.3, 0.05),
}


def _vgg16(harness: Harness, label: str, *more: object) -> Document:
    workload = harness.profile(VGG16)
    return harness.stored(label, "compare", "--workload", workload, "--workers", 4, "--rate", "10gbit", *more)


def accuracy(harness: Harness) -> None:
    result = _vgg16(harness, "vgg16")
    show(result)
    rows = []
    for name, (ideal_ms, tolerance) in IDEAL_MS.items():
        error = median_ms(result, name) / ideal_ms - 1
        met = abs(error) <= tolerance and by_name(result)[name]["trusted"]
        rows.append(
            [name, ideal_ms, f"{error:+.1%}", f"{tolerance:.0%}", harness.target(f"accuracy of {name}", met)]
        )
    table(["Policy", "Ideal ms", "Error", "Target", ""], rows)


def _against_reference(harness: Harness, automatic: Document, reference: Document) -> None:
    rows = []
    for name, policy in by_name(reference).items():
        difference = median_ms(automatic, name) / median_ms(reference, name) - 1
        met = abs(difference) <= 0.03 and policy["trusted"] and by_name(automatic)[name]["trusted"]
        verdict = harness.target(f"scaling of {name}", met)
        rows.append([name, measured(by_name(automatic)[name]), measured(policy), f"{difference:+.1%}", verdict])
    table(["Policy", f"ms, {scaling(automatic)}", f"ms, {scaling(reference)}", "Difference", "Within 3%"], rows)


def invariance(harness: Harness) -> None:
    unthinned = ("--thin", 1, "--slow", 10, "--repeats", 2, "--iterations", 2)
    _against_reference(harness, _vgg16(harness, "vgg16"), _vgg16(harness, "vgg16-unthinned", *unthinned))
    print("ResNet-101, on which `lanes` is far more sensitive to TCP's backlog:\n")
    common = ("compare", "--workload", harness.profile("espresso/resnet101.csv"), *policies("lanes", "net-fair"))
    automatic = harness.stored("resnet101", *common)
    _against_reference(harness, automatic, harness.stored("resnet101-unthinned", *common, *unthinned))
    print(
        "Sixteen layers of 4 MB in 80 ms of compute, whose thinned buckets are only a few packets for each step:\n"
    )
    small = harness.out / "small.csv"
    small.write_text("\n".join(["layer,bytes,forward_ms,backward_ms", *["layer,4000000,1.67,3.35"] * 16]))
    common = ("compare", "--workload", small, *policies("overlap", "net-fair"), "--repeats", 2)
    automatic = harness.stored("small", *common)
    _against_reference(harness, automatic, harness.stored("small-unthinned", *common, "--thin", 1, "--slow", 16))


def backlog(harness: Harness) -> None:
    rows = []
    for size in ("256KiB", "1MiB", "4MiB"):
        scenario = harness.out / f"backlog-{size}.toml"
        scenario.write_text(f'policies = ["lanes", "net-fair"]\n[tcp]\nbacklog = "{size}"\n')
        workload = harness.profile("espresso/resnet101.csv")
        result = harness.stored(f"backlog-{size}", "compare", scenario, "--workload", workload)
        rows.append([size, *(measured(policy) for policy in result["policies"])])
    table(["Backlog", "lanes ms", "net-fair ms"], rows)


def equal_layers(harness: Harness) -> None:
    result = harness.stored("equal-layers", "compare", "equal-layers")
    show(result)
    fair = median_ms(result, "overlap") / median_ms(result, "net-fair") - 1
    optimal_ms = result["closed_forms"]["optimal_ms"]
    newest = median_ms(result, "net-newest") / optimal_ms - 1
    print(f"net-fair gains {fair:.1%}, under 2%: {harness.target('equal layers, fair', fair < 0.02)}.")
    met = harness.target("equal layers, newest", abs(newest) <= 0.05)
    print(f"net-newest is {newest:+.1%} from the optimum of {optimal_ms:.1f} ms, within 5%: {met}.\n")


def resnet50(harness: Harness) -> None:
    rows = []
    for label, workload in (("profile", harness.profile("pipedream/resnet50.graph.txt")), ("built-in", "resnet50")):
        chosen = policies("overlap", "net-fair", "net-newest", "app-priority")
        result = harness.stored(f"resnet50-{label}", "compare", "--workload", workload, *chosen)
        slower = median_ms(result, "app-priority") / median_ms(result, "overlap") - 1
        outcomes = {verdict["outcome"] for verdict in result["verdict"]["policies"].values()}
        met = harness.target(f"ResNet-50 {label}", slower <= 0.03 and outcomes == {"nothing-to-gain"})
        times = [measured(by_name(result)[name]) for name in ("overlap", "app-priority")]
        rows.append([label, *times, f"{slower:+.1%}", ", ".join(outcomes), met])
    table(["ResNet-50", "overlap ms", "app-priority ms", "Difference", "Outcome", ""], rows)


def rates(harness: Harness) -> None:
    rows = []
    for rate in ("100mbit", "1gbit", "100gbit", "400gbit"):
        result = harness.stored(f"rate-{rate}", "compare", "--rate", rate, "--repeats", 1, "--iterations", 2)
        ran = result["policies"]
        error = max((policy["iteration_ms"]["median"] / policy["predicted_ms"] - 1 for policy in ran), key=abs)
        trusted = sum(policy["trusted"] for policy in ran)
        met = harness.target(f"rate {rate}", trusted == len(ran))
        rows.append([rate, scaling(result), f"{trusted} of {len(ran)}", f"{error:+.1%}", met])
    table(["Rate", "Scaling", "Trusted", "Furthest from its prediction", ""], rows)


def trust(harness: Harness) -> None:
    quick = ("--repeats", 1, "--iterations", 2)
    results = {"`--slow 1 --thin 1`": _vgg16(harness, "unscaled", "--slow", 1, "--thin", 1, *quick)}
    usual = _vgg16(harness, "vgg16")["scaling"]
    with busy_machine():
        fixed = ("--slow", usual["slow"], "--thin", usual["thin"], "--clock", "real")
        results["two busy processes for each core"] = _vgg16(harness, "starved", *fixed, *quick)
    rows = []
    for case, result in results.items():
        untrusted = sum(not policy["trusted"] for policy in result["policies"])
        times = [f"{median_ms(result, name):.0f}" for name in ("overlap", "net-fair")]
        doubts = "; ".join(by_name(result)["net-fair"]["runs"][0]["doubts"])
        rows.append([case, f"{untrusted} of 7", *times, doubts, harness.target(case, untrusted == 7)])
    table(["Case", "Untrusted", "overlap ms", "net-fair ms", "Doubts about net-fair", ""], rows)


def _rank_mb(result: Document) -> float:
    runs = [run for policy in result["policies"] for run in policy["runs"]]
    return max(run["evidence"]["rank_private_bytes"] for run in runs) / 1e6


def cost(harness: Harness) -> None:
    result = harness.stored("default", "compare")
    show(result)
    large = harness.out / "large.csv"
    lines = [f"layer{index},{40_000 + 997 * (index % 50)},0.02,0.04" for index in range(10_000)]
    large.write_text("\n".join(["layer,bytes,forward_ms,backward_ms", *lines]))

    def predict_s(*arguments: object) -> float:
        return statistics.median(harness.testbed("predict", *arguments)["command_s"] for _ in range(3))

    figures = [
        ("The default comparison", result["command_s"], 90, "s"),
        ("Its set-up, until the first run", result["setup_s"] + result["command_s"] - result["wall_s"], 8, "s"),
        ("A rank's private memory beyond its tensors, at most", _rank_mb(result), 15, "MB"),
        ("`predict`", predict_s(), 1, "s"),
        ("`predict` for 10,000 layers", predict_s("--workload", large), 5, "s"),
        ("The same with `--buckets layer`", predict_s("--workload", large, "--buckets", "layer"), 5, "s"),
    ]
    rows = [
        [name, f"{value:.1f} {unit}", f"{limit} {unit}", harness.target(name, value <= limit)]
        for name, value, limit, unit in figures
    ]
    table(["", "Measured", "Target", ""], rows)


def baseline(harness: Harness) -> None:
    """One all-reduce of 100 MB on 4 workers: stock TCLink and an interpreter per rank, and the testbed."""
    size = 100_000_000
    workload = harness.out / "one-tensor.csv"
    workload.write_text(f"layer,bytes,forward_ms,backward_ms\ntensor,{size},0,0\n")
    rows = []
    for gbit in (1, 10, 100):
        script = [sys.executable, str(Path(__file__).with_name("diy.py")), "--rate-gbit", str(gbit)]
        output = subprocess.run([*script, "--bytes", str(size)], stdout=subprocess.PIPE, check=True).stdout
        diy = json.loads(output)
        error = f"{diy['error']:+.1%}{'' if diy['shaped'] else ' (unshaped)'}"
        rows.append([gbit, "do it yourself", f"{diy['startup_s']:.1f}", f"{diy['private_mb_per_rank']:.0f}", error])
        arguments = ("compare", "--workload", workload, "--rate", f"{gbit}gbit", "--policy", "serial")
        ours = harness.stored(f"one-tensor-{gbit}", *arguments)
        setup_s = ours["setup_s"] + ours["command_s"] - ours["wall_s"]
        error = f"{median_ms(ours, 'serial') / diy['wire_ms'] - 1:+.1%}"
        rows.append([gbit, "testbed", f"{setup_s:.1f}", f"{_rank_mb(ours):.0f}", error])
    table(["Gbit/s", "Tool", "Start-up s", "Private MB per rank", "Error against wire time"], rows)


SECTIONS = (accuracy, invariance, backlog, equal_layers, resnet50, rates, trust, cost, baseline)
