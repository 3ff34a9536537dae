"""The presets of real clusters, against what other people measured there. docs/validation.md has the results."""

import csv
import itertools
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from harness import ROOT, Document, Harness, table
from matplotlib.figure import Figure

import testbed

ALGORITHMS = {"gloo": "ring", "nccl": "pipelined-ring"}
WORKLOADS = {"ResNet-50": "resnet50", "BERT-Base": "bert", "BERT-Large": "bert-large"}
METHODS = {"BSP-A2A": "serial", "WFBP-A2A": "wfbp", "MG-WFBP": "mg-wfbp", "ByteScheduler-A2A": "bytescheduler-16mb"}
PRESETS = {"10g-tcp": "hkbu-10g", "100g-tcp": "hkbu-100g-tcp"}
OUTLIER = ("10g-tcp", "BERT-Base", "MG-WFBP", "32")
FITTED_BYTES = 2**27
WITHOUT = {
    "All terms": {},
    "No limit for the host": {"host_limit": "100gbit"},
    "No cost for a collective or its steps": {"collective_cost": "0s", "step_cost": "0s"},
    "No cost for a piece": {"piece_cost": "0s"},
    "Ideal hosts": {"host_model": "ideal"},
}
FIGURE = ROOT / "docs" / "figures" / "validation.png"


@dataclass(frozen=True)
class Case:
    """One published time, and the testbed's."""

    row: dict[str, str]
    published_ms: float
    own_ms: float
    fitted: bool

    @property
    def error(self) -> float:
        return self.own_ms / self.published_ms - 1

    @property
    def text(self) -> str:
        return f"{self.own_ms:.0f} ({self.error:+z.1%})"


def real_clusters(harness: Harness) -> None:
    training = _training(harness)
    _draw(*_all_reduces(harness), training)


def _rows(harness: Harness, name: str) -> list[dict[str, str]]:
    with harness.hardware(name).open(newline="") as file:
        return list(csv.DictReader(file))


def _all_reduces(harness: Harness) -> tuple[list[Case], list[Case]]:
    rows = [row for row in _rows(harness, "aws-collectives.csv") if row["collective"] == "allreduce"]

    def setting(row: dict[str, str]) -> tuple[str, ...]:
        return tuple(row[key] for key in ("backend", "nodes", "netem_gbit", "netem_one_way_ms"))

    def emulate(backend: str, nodes: str, gbit: str, delay_ms: str) -> dict[int, Document]:
        flags = ["--workers", nodes, "--algorithm", ALGORITHMS[backend]]
        flags += ["--rate", f"{gbit}gbit", "--delay", f"{delay_ms}ms"] if gbit else []
        flags += [word for size in sorted({row["bytes"] for row in rows}) for word in ("--size", f"{size}B")]
        flags += ["--clock", "virtual", "--iterations", "1", "--repeats", "1", "--seed", "1"]
        result = harness.stored(f"aws-{backend}-{nodes}-{gbit or 'unshaped'}", "bench", "aws-ec2", *flags)
        return {row["bytes"]: row for row in result["rows"]}

    def emulate_all(backend: str) -> dict[tuple[str, ...], dict[int, Document]]:
        return {each: emulate(*each) for each in dict.fromkeys(map(setting, rows)) if each[0] == backend}

    with ThreadPoolExecutor() as threads:  # the two libraries side by side need 14 GB
        results = {key: own for found in threads.map(emulate_all, ALGORITHMS) for key, own in found.items()}
    timed = [results[setting(row)][int(row["bytes"])] for row in rows]
    emulated, predicted = (
        [
            Case(row, float(row["measured_ms"]), own[key], int(row["bytes"]) == FITTED_BYTES)
            for row, own in zip(rows, timed, strict=True)
        ]
        for key in ("ms", "predicted_ms")
    )
    lines = []
    for row, own, one, other in zip(rows, timed, emulated, predicted, strict=True):
        links = f"{row['netem_gbit']} Gbit/s, {row['netem_one_way_ms']} ms" if row["netem_gbit"] else "unshaped"
        times = [row["measured_ms"], one.text + " untrusted" * (not own["trusted"]), other.text]
        lines.append([row["backend"], row["nodes"], links, int(row["bytes"]) >> 20, *times])
    table(["Library", "Hosts", "Links", "MiB", "Published ms", "Emulated ms", "Predicted ms"], lines)

    lines = []
    for backend, shaped, median, worst in (
        ("gloo", True, 0.04, 0.08),
        ("nccl", True, 0.05, 0.05),
        ("gloo", False, 0.1, 0.1),
        ("nccl", False, 0.15, 0.15),
    ):
        name = f"{backend}, {'shaped' if shaped else 'unshaped'}"
        for how, cases, limits in (("emulated", emulated, (median, worst)), ("predicted", predicted, (0.1, 0.1))):
            own = [
                each for each in cases if (each.row["backend"], bool(each.row["netem_gbit"])) == (backend, shaped)
            ]
            lines.append([name, how, *_summary(own), harness.target(f"AWS {name}, {how}", _within(own, *limits))])
    table(["Rows", "Time", *_SUMMARY, "Target"], lines)
    print(f"All runs trusted: {harness.target('AWS trusted', all(own['trusted'] for own in timed))}\n")
    return emulated, predicted


def _training(harness: Harness) -> dict[str, list[Case]]:
    rows = [row for row in _rows(harness, "hkbu-training.csv") if row["network"] in PRESETS]
    cases = [_predict(row) for row in rows]
    for network in PRESETS:
        print(f"{network}, as published / predicted ms:\n")
        own = [case for case in cases if case.row["network"] == network]
        groups = itertools.groupby(own, key=lambda case: (case.row["model"], case.row["method"]))
        lines = [[*key, *(f"{case.published_ms:.0f} / {case.text}" for case in same)] for key, same in groups]
        table(["Model", "Method", *(f"{gpus} GPUs" for gpus in dict.fromkeys(row["gpus"] for row in rows))], lines)

    across = {network: [case for case in cases if _counts(case.row, network)] for network in PRESETS}
    lines = []
    for network, limits in (("10g-tcp", (0.06, 0.15)), ("100g-tcp", (0.15, 1.0))):
        pairs = _clear_pairs(case for case in cases if case.row["network"] == network and case.row["gpus"] != "4")
        right = sum(faster.own_ms < slower.own_ms for faster, slower in pairs)
        met = _within(across[network], *limits) and (right == len(pairs) or network != "10g-tcp")
        lines.append(
            [network, *_summary(across[network]), f"{right} of {len(pairs)}", harness.target(network, met)]
        )
    table(["Rows", *_SUMMARY, "Pairs in the right order", "Target"], lines)
    inside = [case for case in cases if case.row["gpus"] == "4"]
    print(f"Inside one machine, median / worst error: {_errors(inside)}.\n")

    lines = [
        [name, *(_errors([_predict(case.row, **options) for case in across[network]]) for network in PRESETS)]
        for name, options in WITHOUT.items()
    ]
    table(["Host model", *(f"{network}, median / worst" for network in PRESETS)], lines)
    return {network: [case for case in cases if case.row["network"] == network] for network in PRESETS}


def _counts(row: dict[str, str], network: str) -> bool:
    """Whether a row is one of a network's, and not one inside a machine or the outlier."""
    outlier = tuple(row[key] for key in ("network", "model", "method", "gpus")) == OUTLIER
    return row["network"] == network and row["gpus"] != "4" and not outlier


def _predict(row: dict[str, str], **options: Any) -> Case:
    prediction = testbed.predict(
        PRESETS[row["network"]],
        workload=WORKLOADS[row["model"]],
        workers=int(row["gpus"]),
        compute_time=f"{row['one_gpu_ms']}ms",
        policies=[METHODS[row["method"]]],
        buckets="512MiB" if row["method"] == "BSP-A2A" else None,
        **options,
    )
    fitted = row["method"] == "BSP-A2A"
    if row["network"] == "10g-tcp" and row["gpus"] != "4":
        fitted = _counts(row, "10g-tcp") and (row["gpus"] == "32" or row["method"] == "WFBP-A2A")
    return Case(row, float(row["iteration_ms"]), prediction.policies[0].predicted_ms, fitted)


def _clear_pairs(cases: Iterable[Case]) -> list[tuple[Case, Case]]:
    """The pairs of methods on one job whose published times differ by over 10%, with the faster first."""
    return [
        (one, other)
        for one, other in itertools.permutations(cases, 2)
        if all(one.row[key] == other.row[key] for key in ("model", "gpus"))
        and other.published_ms > 1.1 * one.published_ms
    ]


_SUMMARY = ["All, median / worst", "Fitted rows", "Other rows"]


def _summary(cases: Sequence[Case]) -> list[str]:
    fitted, others = ([case for case in cases if case.fitted == which] for which in (True, False))
    return [f"{_errors(some)} of {len(some)}" for some in (cases, fitted, others)]


def _errors(cases: Sequence[Case]) -> str:
    sizes = [abs(case.error) for case in cases]
    return f"{statistics.median(sizes):.1%} / {max(sizes):.1%}"


def _within(cases: Sequence[Case], median: float, worst: float) -> bool:
    sizes = [abs(case.error) for case in cases]
    return statistics.median(sizes) <= median and max(sizes) <= worst


def _draw(emulated: Sequence[Case], predicted: Sequence[Case], training: dict[str, list[Case]]) -> None:
    figure = Figure(figsize=(8.6, 8.6), layout="constrained")
    panels = {
        "AWS all-reduces, emulated": (emulated, "backend"),
        "AWS all-reduces, predicted": (predicted, "backend"),
        "HKBU training on 10 Gbit/s, predicted": (training["10g-tcp"], "method"),
        "HKBU training on 100 Gbit/s TCP, predicted": (training["100g-tcp"], "method"),
    }
    looks = [("#0072b2", "o"), ("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D")]
    for axes, (title, (all_cases, key)) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        cases = [case for case in all_cases if case.row.get("gpus") != "4"]
        ends = [0.75 * min(case.published_ms for case in cases), 1.3 * max(case.published_ms for case in cases)]
        axes.fill_between(ends, [0.9 * end for end in ends], [1.1 * end for end in ends], color="0.9", linewidth=0)
        axes.plot(ends, ends, color="0.45", linewidth=0.7)
        for name, (colour, marker) in zip(dict.fromkeys(case.row[key] for case in cases), looks, strict=False):
            look = {"color": colour, "marker": marker, "markersize": 5, "linestyle": ""}
            axes.plot([], [], label=name.removesuffix("-A2A").replace("nccl", "NCCL"), **look)
            for case in (case for case in cases if case.row[key] == name):
                axes.plot(case.published_ms, case.own_ms, fillstyle="none" if case.fitted else "full", **look)
        axes.set(title=title, xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
        axes.set(xlabel="Published time (ms)", ylabel="The testbed's time (ms)")
        ticks = [at for at in (200, 500, 1000, 2000, 5000) if ends[0] < at < ends[1]]
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(ticks, [*map(str, ticks)])
        axes.minorticks_off()
        axes.legend(frameon=False)
    figure.supxlabel("The grey band is ±10%. Hollow points were used in a fit, and filled ones were not.", size=10)
    figure.savefig(FIGURE, dpi=110)
    print(f"The picture is {FIGURE.relative_to(ROOT)}.\n")


SECTIONS = [real_clusters]
