"""Scenarios, predictions and results, for people."""

from testbed.analysis.verdict import PolicyRoles
from testbed.cli import lossy, shared_links, training
from testbed.cli.console import show, show_table
from testbed.cli.parallel import show_parallel
from testbed.core.units import format_duration, format_rate, format_size
from testbed.report.words import REMEDY, clock_of
from testbed.schema.result import Interval, PolicyPrediction, PolicyResult, Prediction, Result, Verdict
from testbed.schema.scenario import Scenario
from testbed.schema.topology import Topology


def network(topology: Topology) -> str:
    rates = sorted({link.rate_bps for link in topology.links})
    parts = [f"{topology.name} at {' to '.join(dict.fromkeys(map(format_rate, (rates[0], rates[-1]))))}"]
    first, others = topology.hosts[0], topology.hosts[1:]
    paths = [topology.path(first, host) for host in others if topology.reaches(first, host, 0)]
    if delay_s := max((sum(port.link.delay_s for port in path) for path in paths), default=0):
        parts.append(f"up to {format_duration(delay_s)} host to host")
    if loss := max(link.loss for link in topology.links):
        parts.append(f"up to {100 * loss:g}% loss on a link")
    if topology.schedule:
        parts.append("changing on a schedule")
    return ", ".join(parts)


def headline(scenario: Scenario) -> list[str]:
    lines = []
    for job in scenario.jobs:
        workload = job.workload
        lines.append(
            f"{f'{job.name}: ' if len(scenario.jobs) > 1 else ''}{workload.name} on {job.cast}, "
            f"{network(scenario.topology)}: {len(workload.layers)} layer{'s' * (len(workload.layers) != 1)},"
            f" {format_size(workload.bytes)}, "
            f"forward {workload.forward_ms:.1f} ms, backward {workload.backward_ms:.1f} ms."
        )
        if job.training:
            lines.append(f"A real model, {workload.source}.")
        if workload.estimated:
            lines.append(f"Built-in workload, with {workload.source}.")
    if scenario.description:
        lines.append(f"Scenario {scenario.name}: {scenario.description}.")
    return lines


def show_prediction(prediction: Prediction) -> None:
    for line in headline(prediction.scenario):
        show(line)
    show()
    base = PolicyRoles(prediction.scenario.policies).baseline or prediction.policies[0].name
    base_ms = next(policy.predicted_ms for policy in prediction.policies if policy.name == base)
    rows = [
        [policy.name, _ms(policy.predicted_ms), f"{base_ms / policy.predicted_ms:.2f}x", _knows(policy)]
        for policy in prediction.policies
    ]
    show_table(["policy", "predicted ms", "speed-up", "knows"], rows, numeric=(1, 2))
    lossy.show_lossy(prediction)
    shared_links.show_predicted_jobs(prediction)
    forms, least = prediction.closed_forms, "at least " * bool(prediction.scenario.jobs[0].servers)
    show_parallel(prediction)
    show()
    show(
        f"Speed-ups are over {base}."
        if prediction.workload.parallel
        else f"Speed-ups are over {base}. All gradients take {_ms(prediction.workload.transfer_ms)} ms to exchange"
        f"{' in each direction' if prediction.scenario.jobs[0].servers else ''}. "
        f"Closed forms, for one job alone, with even workers and without delay: serial {_ms(forms.serial_ms)} ms, "
        f"any order with a barrier {least}{_ms(forms.barrier_ms)} ms, "
        f"optimal {least}{_ms(forms.optimal_ms)} ms "
        f"({_ms(forms.optimal_by_layer_ms)} ms with a bucket per layer)."
    )
    show()
    show("Nothing here was measured. The figures are idealised:")
    assumed: dict[str, list[str]] = {}
    for policy in prediction.policies:
        for assumption in policy.idealised:
            assumed.setdefault(assumption, []).append(policy.name)
    for assumption, names in assumed.items():
        show(f"{'All' if len(names) == len(rows) else ', '.join(names)}: {assumption}.", bullet="- ")
    _show_verdict("Predicted verdict", prediction.verdict)


def show_result(result: Result) -> None:
    show()
    rows = [
        [
            policy.name,
            _ms(policy.iteration_ms.median) if policy.iteration_ms else "-",
            interval(policy.iteration_ms),
            f"{policy.speedup:.2f}x" if policy.speedup else "-",
            _ms(policy.predicted_ms),
            _knows(policy),
            "yes" if policy.trusted else "NO",
        ]
        for policy in result.policies
    ]
    headers = ["policy", "ms/iter", "95% interval", "speed-up", "predicted", "knows", "trusted"]
    show_table(headers, rows, numeric=(1, 2, 3, 4))
    training.show_losses(result)
    lossy.show_lossy(result)
    show_parallel(result)
    shared_links.show_jobs(result)
    shared_links.show_background(result)
    shared_links.show_ports(result)
    show()
    show(
        (
            "Measured on real hosts"
            if result.hosts
            else f"Measured on {clock_of(result)}, with {result.scaling}. Times are the scenario's own"
        )
        + f". Speed-ups are over {result.speedup_over}. Predictions are idealised."
        + (" The first table is the first job's." if len(result.scenario.jobs) > 1 else "")
        + (" Compute times are estimates." if result.workload.estimated else "")
    )
    if untrusted := [policy for policy in result.policies if not policy.trusted]:
        show()
        show("Untrusted, so do not quote these figures:")
        for policy in untrusted:
            show(f"{policy.name}: {_doubts(policy)}.", bullet="- ")
        if not result.hosts and any(run.doubts for policy in untrusted for run in policy.runs):
            show(REMEDY[result.clock])
    _show_verdict("Verdict", result.verdict)
    show()
    show(f"Stored in {result.folder}")


def _show_verdict(title: str, verdict: Verdict) -> None:
    show()
    show(title)
    for sentence in verdict.sentences:
        show(sentence, bullet="- ")


def _doubts(policy: PolicyResult) -> str:
    """Those of its worst repeat, as the others mostly say the same."""
    doubted = [run for run in policy.runs if run.doubts]
    if not doubted:
        return "; ".join(policy.doubts)
    worst = max(doubted, key=lambda run: len(run.doubts))
    return f"{'; '.join(worst.doubts)} (doubts in {len(doubted)} of {len(policy.runs)} repeats)"


def interval(times: Interval | None) -> str:
    if times is None or times.low is None or times.high is None:
        return "-"
    return f"{_ms(times.low)} to {_ms(times.high)}"


def _ms(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:.4g}"


def _knows(policy: PolicyPrediction) -> str:
    return (", ".join(policy.knows) or "nothing") + " (lossy)" * (not policy.lossless)
