"""The benchmarks of the application-layer rivals: fusion, DeFT, US-Byte and a tuned ByteScheduler."""

import random
import statistics
import time

from harness import Document, Harness, by_name, measured, median_ms, policies, scaling, table

import testbed
from testbed.schema.costs import CostCurve
from testbed.schema.workload import Layer
from testbed.simulator.predict import Simulator

FUSING = ("wfbp", "mg-wfbp", "asc-wfbp", "fusion-optimal")
SLOW = {"resnet101": 40, "bert": 40}
_FUSION_HEADERS = ("Policy", "Groups", "Measured ms", "Predicted ms", "Error")
COVERAGE_RATES = (1, 1.4, 2)


def _error(harness: Harness, policy: Document, where: str) -> str:
    """DeFT's iteration time is its compute by design, so its time for each update is what must be predicted."""
    error = policy["iteration_ms"]["median"] / policy["predicted_ms"] - 1
    if not policy["lossless"]:
        error = max(error, policy["predicted_updates_per_s"] / policy["updates_per_s"] - 1, key=abs)
    met = harness.target(f"prediction of {policy['name']}, {where}", abs(error) <= 0.05 and policy["trusted"])
    return f"{error:+.1%}" + " MISSED" * (met != "met")


def _plan(policy: Document) -> Document:
    return policy["runs"][0]["jobs"][0]["plan"]


def _fused(harness: Harness, label: str, model: str, *more: object) -> Document:
    workload = harness.profile(f"espresso/{model}.csv")
    return harness.stored(
        f"{label}-{model}", "compare", "fusion", "--workload", workload, "--seed", 1, "--repeats", 1, *more
    )


def _fusion_row(harness: Harness, policy: Document, model: str) -> list[object]:
    figures = [measured(policy), f"{policy['predicted_ms']:.1f}", _error(harness, policy, model)]
    return [policy["name"], _plan(policy)["buckets"], *figures]


def per_tensor(harness: Harness) -> None:
    """Hundreds of all-reduces in turn need so much --slow that this runs apart from the rest."""
    for model in SLOW:
        result = _fused(harness, "wfbp", model, *policies("wfbp"))
        print(f"{model}, with {scaling(result)}:\n")
        table(_FUSION_HEADERS, [_fusion_row(harness, result["policies"][0], model)])


def fusion(harness: Harness) -> None:
    for model, slow in SLOW.items():
        result = _fused(
            harness, "fusion", model, *policies(*FUSING[1:], "fused-newest", "app-priority"), "--slow", slow
        )
        print(f"{model}, with {scaling(result)}:\n")
        table(_FUSION_HEADERS, [_fusion_row(harness, policy, model) for policy in result["policies"]])
        times = [median_ms(result, name) for name in FUSING[1:]]
        slower = times[-1] / min(times[:-1]) - 1
        met = slower <= 0.02 and all(by_name(result)[name]["trusted"] for name in FUSING[1:])
        print(f"fusion-optimal against the best other: {slower:+.1%}, {harness.target(model, met)}\n")
        curve = CostCurve(**result["probed"]["job"][0])
        print(
            f"Start-up {1000 * curve.startup_s:.2f} ms, and {1e9 * curve.seconds_per_byte:.2f} ns for each byte:\n"
        )
        rows = [
            [
                size,
                f"{2000 * alone_s:.2f}",
                f"{1000 * pair_s:.2f}",
                f"{pair_s / alone_s / 2:.2f}",
                f"{curve.contention(size):.2f}",
            ]
            for size, alone_s, pair_s in zip(curve.bytes, curve.alone_s, curve.pair_s, strict=True)
        ]
        table(["Bytes", "Two in sequence, ms", "Two at once, ms", "Ratio", "Contention factor"], rows)


def _rate_for(harness: Harness, coverage: float, *job: object) -> str:
    workload = harness.testbed("predict", *job, "--rate", "10gbit", "--policy", "overlap")["workload"]
    return (
        f"{1e4 * workload['transfer_ms'] / (workload['forward_ms'] + workload['backward_ms']) / coverage:.0f}mbit"
    )


def deft(harness: Harness) -> None:
    job, rows = ("--workload", harness.profile("pipedream/vgg16.graph.txt")), []
    names = policies("net-newest", "app-priority", "us-byte", "deft", "deft-two-links")
    for coverage in COVERAGE_RATES:
        network = ("--rate", _rate_for(harness, coverage, *job), "--repeats", 2, "--iterations", 2, "--seed", 1)
        result = harness.stored(f"deft-{coverage}", "compare", "deft", *job, *names, *network)
        for name, policy in by_name(result).items():
            gain = median_ms(result, "app-priority") / policy["iteration_ms"]["median"]
            figures = [measured(policy), _error(harness, policy, f"coverage {coverage}"), f"{gain:.2f}"]
            rows.append([coverage, name, *figures, f"{policy['updates_per_s']:.2f}"])
    table(["Coverage", "Policy", "Measured ms", "Against prediction", "Over app-priority", "Updates/s"], rows)


def deft_training(harness: Harness) -> None:
    job, rows = ("--train", "mlp", "--batch", 256, "--workers", 2), []
    run = ("--topology", "dual-rail", "--iterations", 40, "--seed", 1, *policies("ddp", "deft", "deft-two-links"))
    for coverage in COVERAGE_RATES:
        rate = _rate_for(harness, coverage, *job)
        result = harness.stored(
            f"deft-training-{coverage}", "compare", *job, *run, "--rate", rate, "--target-loss", 0.5
        )
        profiled = _plan(by_name(result)["deft"])["coverage_rate"]  # each run profiles the model anew
        for name, policy in by_name(result).items():
            jobs, plan = [run["jobs"][0] for run in policy["runs"]], _plan(policy)
            reached = ", ".join(
                f"{at_s:.2f}" if at_s else "never" for at_s in policy["convergence"]["loss_reached_s"]
            )
            losses = ", ".join(f"{statistics.fmean(each['losses'][36:41]):.2f}" for each in jobs)
            updates = f"{plan['updates']} in {plan['period']}, {plan['guard']}" if "period" in plan else ""
            rows.append(
                [
                    f"{profiled:.2f}",
                    name,
                    measured(policy),
                    f"{policy['predicted_ms']:.1f}",
                    updates,
                    losses,
                    reached,
                ]
            )
    table(
        [
            "Coverage",
            "Policy",
            "ms",
            "Predicted",
            "Updates, guard",
            "Loss over steps 36 to 40",
            "Seconds to a loss of 0.5",
        ],
        rows,
    )


def ablation(harness: Harness) -> None:
    workload = harness.profile("pipedream/vgg16.graph.txt")
    result = harness.stored(
        "ablation", "compare", "ablation", "--workload", workload, "--iterations", 1, "--seed", 1
    )
    gain_ms = median_ms(result, "overlap") - median_ms(result, "app-priority")
    rows = [
        [
            name,
            measured(policy),
            _error(harness, policy, "ablation"),
            f"{(median_ms(result, 'overlap') - median_ms(result, name)) / gain_ms:z.2f}",
        ]
        for name, policy in by_name(result).items()
    ]
    table(["Policy", "Measured ms", "Against prediction", "Share of the gain"], rows)


def planning(harness: Harness) -> None:
    """ResNet-like tensors, from 1 kB to 10 MB. Each time includes the simulations that choose among plans."""
    dice = random.Random(1)
    layers = tuple(
        Layer(name="tensor", bytes=round(10 ** dice.uniform(3, 7)), forward_ms=0.4, backward_ms=0.8)
        for _ in range(1000)
    )
    names = (*FUSING, "fused-newest", "us-byte", "app-priority", "app-priority-tuned", "deft", "deft-two-links")
    scenario = testbed.load_scenario("fusion", topology="dual-rail", delay="50us", policies=names)
    workload = scenario.jobs[0].workload.model_copy(update={"layers": layers})
    scenario = scenario.model_copy(update={"jobs": (scenario.jobs[0].model_copy(update={"workload": workload}),)})
    rows = []
    for policy in scenario.policies:
        began = time.perf_counter()
        Simulator(scenario).plans_of(policy)
        took_s = time.perf_counter() - began
        rows.append([policy.name, f"{took_s:.2f}", harness.target(f"planning of {policy.name}", took_s < 1)])
    table(["Policy", "Seconds", "Under 1 s"], rows)


SECTIONS = (fusion, per_tensor, deft, deft_training, ablation, planning)
