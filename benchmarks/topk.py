"""The benchmarks of top-k compression."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import Document, Harness, by_name, measured, median_ms, policies, scaling, table

import testbed
from testbed.schedulers.topk.base import Network, kept, paper_s

FIXED = {
    "allgather": "topk-allgather",
    "direct": "topk-allgather-direct",
    "ring": "topk-star",
    "tree": "topk-star-tree",
}
PARAMETERS = 11_689_512
_WORKLOAD = Path(__file__).parents[1] / "scenarios" / "resnet18-flat.csv"


def selection(_: Harness) -> None:
    import torch

    from testbed.runtime.training.compression import top_k

    def best_ms(select: Callable[[], object]) -> float:
        times_s = []
        for _ in range(2):
            began = time.perf_counter()
            select()
            times_s.append(time.perf_counter() - began)
        return 1000 * min(times_s)

    torch.set_num_threads(1)
    rows = []
    for device, count in itertools.product(["cpu", *["cuda"] * torch.cuda.is_available()], (10**7, 10**8)):
        values = torch.randn(count, device=device)
        for ratio in (0.1, 0.01, 0.001):
            keep = kept(count, ratio)
            own = best_ms(lambda values=values, keep=keep: int(top_k(values, keep)[0]))
            plain = best_ms(lambda values=values, keep=keep: int(values.abs().topk(keep, sorted=False).indices[0]))
            rows.append([device, f"{count:,}", ratio, f"{plain:.0f}", f"{own:.0f}", f"{plain / own:.1f}"])
    table(["Device", "Values", "Ratio", "torch.topk, ms", "Ours, ms", "Times as fast"], rows)


def _exchange_ms(result: Document, name: str) -> float:
    workload = result["workload"]
    return (
        median_ms(result, name)
        - workload["forward_ms"]
        - workload["backward_ms"]
        - by_name(result)[name]["plan"]["compression_ms"]
    )


def _static(
    harness: Harness, delay_ms: float, gbit: float, ratio: float, names: list[str], *more: object
) -> Document:
    network = ("--delay", f"{delay_ms}ms", "--rate", f"{gbit}gbit", "--topk-ratio", ratio, "--workers", 8)
    run = ("--workload", _WORKLOAD, "--repeats", 1, "--seed", 1, *policies(*names), *more)
    return harness.stored(f"topk-{delay_ms}-{gbit}-{ratio}-{len(names)}", "compare", *network, *run)


def exchange_map(harness: Harness) -> None:
    """The paper's nine cells, and three more of the scenario topk-map."""
    rows, near = [], []
    cells = [*itertools.product([1], (10, 5, 1), (0.1, 0.01, 0.001)), *itertools.product([0.1], (10, 1), [0.01])]
    for delay_ms, gbit, ratio in [*cells, (0.1, 1, 0.001)]:
        result = _static(harness, delay_ms, gbit, ratio, list(FIXED.values()), "--iterations", 2)
        same = ("--slow", result["scaling"]["slow"], "--thin", result["scaling"]["thin"], "--iterations", 2)
        flexible = _static(harness, delay_ms, gbit, ratio, ["topk-flexible"], *same)
        times = {exchange: _exchange_ms(result, name) for exchange, name in FIXED.items()}
        network = Network(delay_ms / 1000, 8 / gbit / 1e9)
        paper = [
            1000 * paper_s(each, 8, kept(PARAMETERS, ratio), network) for each in ("allgather", "ring", "tree")
        ]
        behind = median_ms(flexible, "topk-flexible") / min(median_ms(result, name) for name in FIXED.values()) - 1
        trusted = all(policy["trusted"] for policy in result["policies"] + flexible["policies"])
        near.append(behind <= 0.05 and trusted)
        figures = [" / ".join(f"{ms:.3g}" for ms in each) for each in (paper, times.values())]
        rows.append(
            [
                delay_ms,
                gbit,
                ratio,
                *figures,
                min(times, key=times.get),
                f"{behind:+.1%}" + " untrusted" * (not trusted),
            ]
        )
    headers = [
        "Formulas: all-gather / ring / tree",
        "Measured: all-gather / direct / ring / tree",
        "Winner",
        "Flexible",
    ]
    table(["ms", "Gbit/s", "Ratio", *headers], rows)
    print(f"Within 5% in {sum(near)} of {len(near)} cells: {harness.target('map', statistics.mean(near) >= 0.9)}\n")


def _phases(result: Document) -> Iterator[tuple[tuple[float, float], list[float], list[str]]]:
    """Each state of the links, with the steps that mostly lie in it: their times and their exchanges."""
    scenario, job = testbed.Scenario.model_validate(result["scenario"]), result["policies"][0]["runs"][0]["jobs"][0]
    ends_s = [total / 1000 for total in itertools.accumulate(job["iterations_ms"])]
    choices = [choice["exchange"] for choice in job["choices"] if choice["at_s"] > job["began_s"]]
    phases = [next(same) for _, same in itertools.groupby(scenario.topology.phases, lambda phase: phase[1].links)]
    for (from_s, topology), until_s in zip(phases, [*(at_s for at_s, _ in phases[1:]), float("inf")], strict=True):
        own = [at for at, end_s in enumerate(ends_s) if from_s <= end_s - job["iterations_ms"][at] / 2000 < until_s]
        link = topology.links[0]
        state = round(2000 * link.delay_s), round(link.rate_bps / 1e9)
        yield state, [job["iterations_ms"][at] for at in own], [choices[at] for at in own]


def changing_networks(harness: Harness) -> None:
    """Totals are for the steps that topk-flexible made in each phase. The oracle switches at once, for free."""
    names = {exchange: name for exchange, name in FIXED.items() if exchange != "allgather"}
    for scenario in ("topk-c1", "topk-c2"):
        result = harness.stored(scenario, "compare", scenario, "--policy", "topk-flexible", "--seed", 1)
        totals, rows, trusted = (
            dict.fromkeys(("flexible", "oracle", *names), 0.0),
            [],
            result["policies"][0]["trusted"],
        )
        for state, times_ms, chosen in _phases(result):
            static = _static(harness, *state, 0.1, list(names.values()), "--iterations", 2)
            fixed = {exchange: median_ms(static, name) for exchange, name in names.items()}
            trusted &= all(policy["trusted"] for policy in static["policies"])
            for key, step_ms in {
                **fixed,
                "oracle": min(fixed.values()),
                "flexible": statistics.fmean(times_ms),
            }.items():
                totals[key] += len(times_ms) * step_ms / 1000
            late = max(
                (at + 1 for at, each in enumerate(chosen) if fixed.get(each, 1e9) > 1.05 * min(fixed.values())),
                default=0,
            )
            harness.target(f"{scenario} follows {state}", late <= 5)
            figures = [f"{ms:.1f}" for ms in (*fixed.values(), statistics.fmean(times_ms))]
            rows.append([f"{state[0]}, {state[1]}", len(times_ms), *figures, chosen[-1], late])
        print(f"{scenario}, with {scaling(result)}{'' if trusted else ', untrusted'}:\n")
        table(["ms, Gbit/s", "Steps", *names, "flexible", "Ends with", "Steps late"], rows)
        table(["Seconds", *totals], [[scenario, *(f"{total:.2f}" for total in totals.values())]])
        harness.target(f"{scenario} near the oracle", totals["flexible"] <= 1.05 * totals["oracle"] and trusted)
        harness.target(f"{scenario} below all fixed", totals["flexible"] < min(totals[key] for key in names))


def adaptive_training(harness: Harness) -> None:
    result, rows = harness.stored("topk-train", "compare", "topk-train", "--seed", 1), []
    found = {name: policy["convergence"] for name, policy in by_name(result).items()}
    for name, own in found.items():
        reached = ", ".join(f"{at_s:.2f}" if at_s else "never" for at_s in own["accuracy_reached_s"])
        common, last = (
            ", ".join(f"{each:.1%}" for each in own[key]) for key in ("common_accuracies", "last_accuracies")
        )
        rows.append(
            [name, measured(by_name(result)[name]), common, ", ".join(map(str, own["steps"])), last, reached]
        )
    steps = found["ddp"]["common_steps"]
    table(
        [
            "Policy",
            "Mean ms",
            f"After {steps} steps",
            "Steps",
            "Last accuracy",
            f"Seconds to {found['ddp']['target_accuracy']:.0%}",
        ],
        rows,
    )
    dense, adaptive = (statistics.fmean(found[name]["common_accuracies"]) for name in ("ddp", "topk-adaptive"))
    harness.target("adaptive accuracy", dense - adaptive <= 0.015)
    dense, adaptive = (
        statistics.median(at_s or 1e9 for at_s in found[name]["accuracy_reached_s"])
        for name in ("ddp", "topk-adaptive")
    )
    harness.target("adaptive time to accuracy", adaptive < dense)


def compressed_buckets(harness: Harness) -> None:
    workload = harness.profile("pipedream/vgg16.graph.txt")
    result = harness.stored(
        "topk-buckets", "compare", "topk-buckets", "--workload", workload, "--iterations", 1, "--seed", 1
    )
    rows = [[name, measured(policy), f"{policy['predicted_ms']:.1f}"] for name, policy in by_name(result).items()]
    table(["Policy", "Measured ms", "Predicted ms"], rows)


SECTIONS = (selection, exchange_map, changing_networks, adaptive_training, compressed_buckets)
