"""How a job fares on links that it shares: competing jobs, background flows and crowded ports."""

from testbed.core.units import format_size
from testbed.report import words
from testbed.report.page import Blocks, Brief, Cell, Full, InForms, Paragraph, Table, marked
from testbed.schema.result import FlowRun, Prediction, Result

_PORTS_SHOWN = 3


def sharing(stored: Result | Prediction) -> Blocks:
    if len(stored.scenario.jobs) > 1:
        yield _jobs(stored) if isinstance(stored, Result) else _predicted_jobs(stored)
        text = (
            "A slowdown is a job's time over its predicted time alone under overlap. "
            "Fairness is Jain's index, which is 1 if all jobs are slowed alike."
        )
        yield Full(Paragraph(text, "aside"))
    if isinstance(stored, Result):
        yield from _background(stored)
        yield from _crowded_ports(stored)


def _jobs(result: Result) -> Table:
    rows: list[list[Cell]] = []
    for policy in result.policies:
        for job in policy.jobs:
            figures = [
                words.ms(job.iteration_ms.median) if job.iteration_ms else words.NONE,
                words.interval(job.iteration_ms),
                words.factor(job.slowdown),
                f"{policy.fairness:.3f}" if policy.fairness else words.NONE,
            ]
            cells = [marked(text, policy.trusted) for text in figures]
            rows.append([policy.name, job.name, *cells, words.ms(job.predicted_ms)])
    headers: list[InForms[str]] = [
        "Policy",
        "Job",
        "Time (ms)",
        Full("95% interval"),
        "Slowdown",
        "Fairness",
        "Predicted (ms)",
    ]
    return Table(headers, rows, numeric=range(2, 7))


def _predicted_jobs(prediction: Prediction) -> Table:
    rows = [
        [
            policy.name,
            job.name,
            words.ms(job.predicted_ms),
            words.ms(job.alone_ms) if job.alone_ms else words.NONE,
            words.factor(job.alone_ms and job.predicted_ms / job.alone_ms),
            f"{policy.predicted_fairness:.3f}" if policy.predicted_fairness else words.NONE,
        ]
        for policy in prediction.policies
        for job in policy.jobs
    ]
    headers = ["Policy", "Job", "Predicted (ms)", "Alone (ms)", "Predicted slowdown", "Predicted fairness"]
    return Table(headers, rows, numeric=range(2, 6))


def _background(result: Result) -> Blocks:
    rows = [
        [policy.name, flow.name, marked(_outcome(flow, spec.kind), policy.trusted)]
        for policy in result.policies
        for spec, flow in zip(result.scenario.background, policy.background, strict=False)
    ]
    if rows:
        yield Table(["Policy", "Background flow", "Goodput or round trip"], rows, numeric=(2,))


def _outcome(flow: FlowRun, kind: str) -> str:
    if kind != "ping":
        return f"{flow.goodput_gbit:.4g} Gbit/s"
    if flow.round_trip_ms is None:
        return "no answer"
    return f"{flow.round_trip_ms:.4g} ms, at most {flow.longest_round_trip_ms or flow.round_trip_ms:.4g} ms"


def _crowded_ports(result: Result) -> Blocks:
    """The ports that dropped packets, and those of switches that held more than a sender's own backlog."""
    topology = result.scenario.topology
    peers = {port.name: port.peer for port in topology.ports if port.node in topology.switches}
    rows: list[list[Cell]] = []
    for policy in result.policies:
        crowded = [
            (port.drops, port.peak_backlog_bytes, port.mean_backlog_bytes, name)
            for name, port in policy.ports.items()
            if port.drops or (name in peers and port.mean_backlog_bytes > result.scenario.tcp.backlog_bytes)
        ]
        for drops, peak, mean, name in sorted(crowded, reverse=True)[:_PORTS_SHOWN]:
            figures = (
                marked(text, policy.trusted) for text in (f"{drops:,}", format_size(mean), format_size(peak))
            )
            rows.append([policy.name, f"{name} to {peers[name]}" if name in peers else name, *figures])
    if rows:
        table = Table(["Policy", "Crowded port", "Drops", "Mean backlog", "Peak"], rows, numeric=(2, 3, 4))
        dropped = any(port.drops for policy in result.policies for port in policy.ports.values())
        yield table if dropped else Brief(table)
