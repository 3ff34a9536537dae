"""The measurements behind docs/findings.md."""

import shutil
import statistics

from comparisons import VGG16
from harness import Document, Harness, by_name, measured, median_ms, policies, scaling, show, table

PROFILES = (
    VGG16,
    "pipedream/resnet50.graph.txt",
    "pipedream/gnmt.graph.txt",
    "espresso/resnet101.csv",
    "espresso/gpt2.csv",
)
JUDGED = ("overlap", "net-fair", "net-newest", "app-priority")
IMPERFECT = {
    "None": "",
    "Compute jitter of 10%": '[[jobs]]\ncompute_jitter = "10%"',
    "A straggler, 1.25 times as slow": "[[jobs]]\nstraggler = 1.25",
    "A bulk flow beside the ring, h1 to h0": '[[background]]\nsource = "h1"\ntarget = "h0"',
    "CUBIC": '[tcp]\ncongestion_control = "cubic"',
    "BBR": '[tcp]\ncongestion_control = "bbr"',
    "8 workers": "[[jobs]]\nworkers = 8",
    "Switch buffers of 512 kB": '[topology]\nbuffer = "512kB"\n[run]\nrepeats = 2',
}


def _workloads(harness: Harness) -> tuple[str, str]:
    return "--workload", ",".join(map(harness.profile, PROFILES))


def _point(harness: Harness, label: str, *arguments: object) -> Document:
    """One comparison at a sweep's quick pace."""
    (point,) = harness.stored(label, "sweep", *arguments, "--seed", 1)["points"]
    return harness.read(harness.out / label / point["folder"])


def _share(result: Document, name: str) -> str:
    verdict = result["verdict"]["policies"][name]
    share = "" if verdict["share"] is None else f"{verdict['share']:z.2f}, "
    return f"{share}{verdict['outcome']}"


def _claims(sweep: Document) -> None:
    for sentence in sweep["sentences"]:
        print(sentence)
    for study in sweep["studies"]:
        for claim in study["claims"]:
            print(f"\n{claim['outcome']}: {' '.join(claim['sentences'])}")
            for finding in claim["findings"]:
                print(f"- {finding['subject']}: {finding['outcome']}. {finding['sentence']}")
        print(f"\n{study['accuracy']}\n")


def claims(harness: Harness) -> None:
    _claims(
        sweep := harness.stored("study", "sweep", "study", *_workloads(harness), "--iterations", 1, "--seed", 1)
    )
    errors = [
        abs(policy["iteration_ms"]["median"] / policy["predicted_ms"] - 1)
        for point in sweep["points"]
        for policy in point["policies"]
        if policy["trusted"]
    ]
    median, within = statistics.median(errors), statistics.mean(error <= 0.05 for error in errors)
    print(f"Median error {median:.2%}, at most 2%: {harness.target('median error', median <= 0.02)}.")
    print(f"{within:.1%} within 5%, at least 95%: {harness.target('points within 5%', within >= 0.95)}.\n")


def quick_study(harness: Harness) -> None:
    sweep = harness.stored("study-quick", "sweep", "study-quick")
    _claims(sweep)
    print(f"{sweep['command_s']:.0f} s, at most 600: {harness.target('quick study', sweep['command_s'] <= 600)}.\n")


def finer_buckets(harness: Harness) -> None:
    _claims(harness.testbed("sweep", "study", *_workloads(harness), "--buckets", "64,layer", "--predict"))
    for name, rule in (("espresso/resnet101.csv", 64), ("espresso/gpt2.csv", "layer")):
        print(f"{name} with --buckets {rule} at a ratio of 1. ", end="")
        grid = ("--workload", harness.profile(name), "--buckets", rule, "--ratio", 1, "--iterations", 1)
        show(_point(harness, f"finer-{rule}", *grid, *policies(*JUDGED)))


def imperfect(harness: Harness) -> None:
    rows = []
    for number, (case, text) in enumerate(IMPERFECT.items()):
        (scenario := harness.out / f"imperfect{number}.toml").write_text(text)
        iterations = 6 if "jitter" in text else 1 if "buffer" in text else 2
        settings = ("--workload", harness.profile(VGG16), "--rate", "10gbit", "--iterations", iterations)
        names = JUDGED if "buffer" in text else (*JUDGED, "lanes")
        result = _point(harness, f"imperfect{number}", scenario, *settings, *policies(*names))
        found = by_name(result)
        times = [measured(found[name]) if name in found else "" for name in (*JUDGED, "lanes")]
        rows.append([case, *times, *(_share(result, name) for name in JUDGED[1:3])])
    table(["Imperfection", *JUDGED, "lanes", "net-fair's share", "net-newest's"], rows)


def bounds(harness: Harness) -> None:
    rows = []
    for name, least in (("bound-all-reduce", 1.85), ("bound-servers", 2.5)):
        result = harness.stored(name, "compare", name, *policies("serial", "app-priority"), "--iterations", 2)
        gain = median_ms(result, "serial") / median_ms(result, "app-priority")
        met = harness.target(name, gain >= least and all(policy["trusted"] for policy in result["policies"]))
        rows.append([f"`{name}`", *map(measured, result["policies"]), f"{gain:.2f}", least, met])
    table(["Scenario", "serial ms", "app-priority ms", "Speed-up", "Target", ""], rows)


def servers(harness: Harness) -> None:
    grid = ("--workload", harness.profile(VGG16), "--workers", 2, "--servers", 2, "--ratio", 1, "--iterations", 2)
    show(_point(harness, "servers", *grid, *policies("serial", "lanes", *JUDGED)))


def worst(harness: Harness) -> None:
    rows = []
    for name in ("worst-fair", "worst-least-sent", "worst-newest", "worst-newest-25mib"):
        result = _point(harness, name, name, "--iterations", 1)
        ((policy, verdict),) = [each for each in result["verdict"]["policies"].items() if each[1]["outcome"]]
        saves = f"{result['verdict']['rival_gain'] or 0:.1%}"
        rows.append([f"`{name}`", policy, saves, f"{verdict['predicted_share']:z.2f}", _share(result, policy)])
    table(["Scenario", "Policy", "The rival saves", "Predicted share", "Measured"], rows)


def against_itself(harness: Harness) -> None:
    """Each comparison has its own calibration, order and connections."""
    files = [harness.out / f"{name}.toml" for name in ("one", "other")]
    for file in files:
        file.write_text('scheduler = "lanes"\nqueue = "newest"\n')
    differences = []
    for seed in range(1, 41):
        settings = ("--iterations", 1, "--seed", seed, *policies(*map(str, files)))
        (point,) = harness.stored(f"itself{seed}", "sweep", "equal-layers", *settings)["points"]
        if point["trusted"]:
            times_ms = [policy["iteration_ms"]["median"] for policy in point["policies"]]
            differences.append(1 - min(times_ms) / max(times_ms))
        if len(differences) == 20:
            break
    ties = sum(difference < 0.02 for difference in differences)
    met = harness.target("a policy against itself", ties >= 19)
    print(f"With {scaling(point)}, {ties} of {len(differences)} trusted comparisons tie, of {seed} in all: {met}.")
    print(
        f"The median difference is {statistics.median(differences):.2%}, and the largest {max(differences):.2%}.\n"
    )


def large_sweep(harness: Harness) -> None:
    grid = (
        "sweep",
        "--predict",
        "--workload",
        "vgg16,resnet50,bert,gpt2",
        "--workers",
        "2,4,8,16,32",
        "--ratios",
        50,
    )
    predicted = harness.testbed(*grid)
    shutil.rmtree(folder := harness.out / "thousand", ignore_errors=True)
    harness.testbed(*grid, "--out", folder)
    figures = [
        (f"A predicted sweep of {len(predicted['points']):,} points", predicted["command_s"], 10),
        ("Its report", harness.testbed("report", folder)["command_s"], 20),
    ]
    rows = [
        [name, f"{took:.1f} s", f"{most} s", harness.target(name, took <= most)] for name, took, most in figures
    ]
    table(["", "Measured", "Target", ""], rows)


SECTIONS = (claims, quick_study, finer_buckets, imperfect, bounds, servers, worst, against_itself, large_sweep)
