"""Competing jobs, background flows and dropped packets."""

from collections.abc import Iterator

from testbed.core.units import format_size
from testbed.report import words
from testbed.report.page import Block, Cell, Paragraph, Table
from testbed.schema.result import FlowRun, Prediction, Result

_PORTS_SHOWN = 3


def sharing(stored: Result | Prediction) -> Iterator[Block]:
    if len(stored.scenario.jobs) > 1:
        yield _jobs(stored) if isinstance(stored, Result) else _predicted_jobs(stored)
        text = (
            "A slowdown is a job's time over its predicted time alone under overlap. "
            "Fairness is Jain's index, which is 1 if all jobs are slowed alike."
        )
        yield Paragraph(text, "aside")
    if isinstance(stored, Result):
        yield from _background(stored)
        yield from _drops(stored)


def _jobs(result: Result) -> Table:
    rows: list[list[Cell]] = []
    for policy in result.policies:
        for job in policy.jobs:
            figures = [
                words.ms(job.iteration_ms.median) if job.iteration_ms else words.NONE,
                words.interval(job.iteration_ms),
                f"{job.slowdown:.2f}×" if job.slowdown else words.NONE,
                f"{policy.fairness:.3f}" if policy.fairness else words.NONE,
            ]
            marked = [words.figure(text, policy.trusted) for text in figures]
            rows.append([policy.name, job.name, *marked, words.ms(job.predicted_ms)])
    headers = ["Policy", "Job", "Time (ms)", "95% interval", "Slowdown", "Fairness", "Predicted (ms)"]
    return Table(headers, rows, numeric=range(2, 7))


def _predicted_jobs(prediction: Prediction) -> Table:
    rows = [
        [
            policy.name,
            job.name,
            words.ms(job.predicted_ms),
            f"{job.predicted_ms / job.alone_ms:.2f}×" if job.alone_ms else words.NONE,
            f"{policy.predicted_fairness:.3f}" if policy.predicted_fairness else words.NONE,
        ]
        for policy in prediction.policies
        for job in policy.jobs
    ]
    headers = ["Policy", "Job", "Predicted (ms)", "Predicted slowdown", "Predicted fairness"]
    return Table(headers, rows, numeric=range(2, 5))


def _background(result: Result) -> Iterator[Block]:
    rows = [
        [policy.name, flow.name, words.figure(_outcome(flow, spec.kind), policy.trusted)]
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


def _drops(result: Result) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for policy in result.policies:
        for name, port in sorted(policy.ports.items(), key=lambda item: -item[1].drops)[:_PORTS_SHOWN]:
            figures = f"{port.drops:,}", format_size(port.mean_backlog_bytes), format_size(port.peak_backlog_bytes)
            if port.drops:
                rows.append([policy.name, name, *(words.figure(text, policy.trusted) for text in figures)])
    if rows:
        yield Table(["Policy", "Port that dropped most", "Drops", "Mean backlog", "Peak"], rows, numeric=(2, 3, 4))
