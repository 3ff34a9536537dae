"""The benchmarks of the virtual clock: accuracy, repeatability, speed, and agreement with the real clock."""

import tempfile
from collections import Counter
from contextlib import nullcontext

from comparisons import IDEAL_MS, VGG16
from fidelity import PAYLOAD
from harness import Document, Harness, busy_machine, by_name, measured, median_ms, policies, scaling, table

VIRTUAL = ("--clock", "virtual")
_QUICK = ("--repeats", 2, "--iterations", 2, "--seed", 1)


def _vgg16(harness: Harness, number: int) -> Document:
    """One of twenty comparisons. The even ones have a busy machine, and the first ten share a seed."""
    with nullcontext() if number % 2 else busy_machine():
        arguments = ("--workload", harness.profile(VGG16), "--seed", 1 if number <= 10 else number, *VIRTUAL)
        return harness.stored(f"twenty-{number}", "compare", *arguments)


def virtual_accuracy(harness: Harness) -> None:
    result, rows = _vgg16(harness, 2), []
    for name, policy in by_name(result).items():
        ideal_ms = IDEAL_MS[name][0] if name in IDEAL_MS else policy["predicted_ms"]
        error = median_ms(result, name) / ideal_ms - 1
        near = name not in IDEAL_MS or abs(error) <= (0.01 if name == "app-priority" else 0.005)
        met = harness.target(f"virtual accuracy of {name}", near and policy["trusted"])
        rows.append([name, measured(policy), f"{ideal_ms:.1f}", f"{error:+.2%}", met])
    print(f"With {scaling(result)}, in {result['command_s']:.0f} s:\n")
    table(["Policy", "Measured ms", "Ideal ms", "Difference", ""], rows)


def _findings(result: Document) -> str:
    """All of a verdict that is not a figure."""
    keys = ("outcome", "ties_with_rival", "queue_adds_nothing")
    found = {name: [each[key] for key in keys] for name, each in result["verdict"]["policies"].items()}
    return f"{result['verdict']['rival']}, {sum(each['trusted'] for each in result['policies'])} trusted, {found}"


def twenty_verdicts(harness: Harness) -> None:
    results = [_vgg16(harness, number) for number in range(1, 21)]
    verdicts = Counter(map(_findings, results))
    for verdict, count in verdicts.items():
        print(f"{count} times: {verdict}")
    print(f"\nAll the same: {harness.target('twenty verdicts', len(verdicts) == 1)}.\n")
    rows = []
    for name in by_name(results[0]):
        times = [median_ms(result, name) for result in results]
        one_seed, any_seed = (max(some) / min(some) - 1 for some in (times[:10], times))
        met = harness.target(f"one seed, {name}", one_seed <= (0.03 if name == "lanes" else 0.002))
        rows.append([name, f"{one_seed:.3%}", f"{any_seed:.3%}", met])
    table(["Policy", "Range over 10 runs of one seed", "Over all 20", ""], rows)
    for label, own in (("Idle", results[::2]), ("Busy", results[1::2])):
        seconds = sorted(result["command_s"] for result in own)
        print(f"{label}: {seconds[0]:.0f} to {seconds[-1]:.0f} s.")
    print()


def two_clocks(harness: Harness) -> None:
    resnet = ("--workload", harness.profile("espresso/resnet101.csv"))
    layers = ("equal-layers", "--workers", 3)
    split = (
        "--workload",
        "gpt-25m",
        "--blocks",
        2,
        "--hidden",
        256,
        "--device-speed",
        "0.1tflops",
        "--rate",
        "200mbit",
    )
    cases = {
        "VGG-16": ("--workload", harness.profile(VGG16), *policies("overlap", "app-priority")),
        "ResNet-101": (*resnet, *policies("lanes", "net-fair")),
        "8 workers": ("--workers", 8, "--buckets", 4, *policies("overlap", "net-newest")),
        "CUBIC and 2 ms of delay": (
            *layers,
            "--delay",
            "2ms",
            "--congestion-control",
            "cubic",
            *policies("overlap"),
        ),
        "Leaf-spine, spread": (
            "equal-layers",
            "--topology",
            "leaf-spine",
            "--placement",
            "spread",
            "--rate",
            "2gbit",
            *policies("overlap"),
        ),
        "Parameter servers": (*layers, "--servers", 2, *policies("overlap", "app-priority")),
        "Jitter and a straggler": (
            *layers,
            "--compute-jitter",
            "5%",
            "--straggler",
            1.2,
            *policies("net-least-sent"),
        ),
        "Two jobs": ("take-turns", *policies("job-fair", "job-priority")),
        "A split model": (*split, "--parallel", "pp2-dp2", "--micro-batches", 2, *policies("overlap")),
        "Top-k": (*layers, "--rate", "100mbit", "--topk-ratio", 0.05, *policies("topk-allgather")),
    }
    rows = []
    for number, (case, arguments) in enumerate(cases.items()):
        real, virtual = (
            by_name(harness.stored(f"{clock}-{number}", "compare", *arguments, *_QUICK, "--clock", clock))
            for clock in ("real", "virtual")
        )
        for name in real:
            difference = real[name]["iteration_ms"]["median"] / virtual[name]["iteration_ms"]["median"] - 1
            agree = virtual[name]["trusted"] and (abs(difference) <= 0.03 or not real[name]["trusted"])
            figures = [measured(virtual[name]), measured(real[name]), f"{difference:+.1%}"]
            rows.append([case, name, *figures, harness.target(f"two clocks, {case}, {name}", agree)])
    table(["Scenario", "Policy", "Virtual ms", "Real ms", "Difference", ""], rows)


def _on_both(harness: Harness, label: str, *arguments: object) -> tuple[float, float]:
    """The command's wall time on the virtual and on the real clock."""
    results = [
        harness.stored(f"{label}-{clock}", "compare", *arguments, "--clock", clock) for clock in ("virtual", "real")
    ]
    rows = [
        [
            each["clock"],
            f"{each['command_s']:.0f}",
            scaling(each),
            f"{sum(policy['trusted'] for policy in each['policies'])} of {len(each['policies'])}",
            measured(each["policies"][-1]),
        ]
        for each in results
    ]
    table(["Clock", "Wall s", "Scaling", "Trusted", f"{results[0]['policies'][-1]['name']} ms"], rows)
    return results[0]["command_s"], results[1]["command_s"]


def virtual_speed(harness: Harness) -> None:
    virtual_s, _ = _on_both(harness, "default")
    print(f"At most 40 s: {harness.target('the default comparison in 40 s', virtual_s <= 40)}.\n")


def virtual_per_tensor(harness: Harness) -> None:
    workload = harness.profile("espresso/resnet101.csv")
    arguments = (
        "fusion",
        "--workload",
        workload,
        *policies("wfbp"),
        "--repeats",
        1,
        "--iterations",
        1,
        "--seed",
        1,
    )
    virtual_s, real_s = _on_both(harness, "per-tensor", *arguments)
    met = harness.target("wfbp five times as quick", real_s >= 5 * virtual_s)
    print(f"{real_s / virtual_s:.1f} times as quick, at least 5: {met}.\n")


_SIZE = 256_000_000
_WIRE_HEADERS = ["Workers", "Gbit/s", "Scaling", "Against wire time", "Wall s", ""]


def _wire_row(harness: Harness, row: Document, workers: int, gbit: float, wall_s: float) -> list[object]:
    error = row["ms"] / (2 * (workers - 1) / workers * _SIZE * 8 / (gbit * 1e6 * PAYLOAD)) - 1
    met = harness.target(f"virtual all-reduce on {workers} at {gbit}", abs(error) <= 0.005 and row["trusted"])
    return [
        workers,
        gbit,
        scaling(row),
        f"{error:+.2%}{'' if row['trusted'] else ' untrusted'}",
        f"{wall_s:.0f}",
        met,
    ]


def virtual_wire_time(harness: Harness) -> None:
    rows = []
    for workers, gbit in ((4, 1), (4, 10), (4, 100), (4, 400), (16, 10), (64, 10)):
        arguments = ("--size", f"{_SIZE}B", "--workers", workers, "--rate", f"{gbit}gbit", "--repeats", 1)
        iterations = ("--iterations", 1 if workers > 16 else 3)
        result = harness.stored(f"virtual-{workers}-{gbit}", "bench", *arguments, *iterations, *VIRTUAL)
        rows.append(_wire_row(harness, result["rows"][0], workers, gbit, result["command_s"]))
    table(_WIRE_HEADERS, rows)


_WITHOUT_LIMITS = """
from testbed.core import limits
limits.MAX_WORKERS, limits.MAX_DURATION_S = 256, float("inf")
from testbed.cli.main import main
main()
"""


def virtual_256_workers(harness: Harness) -> None:
    """Run twice the workers that the testbed accepts, to show what a higher limit would cost."""
    arguments = f"bench --size {_SIZE}B --workers 256 --repeats 1 --iterations 1 --slow 400".split()
    out = tempfile.mkdtemp(dir=harness.out)
    result = harness.testbed(*arguments, *VIRTUAL, "--out", out, python=("-c", _WITHOUT_LIMITS))
    table(_WIRE_HEADERS, [_wire_row(harness, result["rows"][0], 256, 10, result["wall_s"])])


SECTIONS = (
    virtual_accuracy,
    twenty_verdicts,
    two_clocks,
    virtual_speed,
    virtual_per_tensor,
    virtual_wire_time,
    virtual_256_workers,
)
