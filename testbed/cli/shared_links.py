"""Competing jobs, background flows and crowded ports, for people."""

from collections import Counter
from collections.abc import Mapping, Sequence

from testbed.cli.console import show, show_table
from testbed.core.units import format_size
from testbed.schema.result import FlowRun, Prediction, Result, Run

_PORTS_SHOWN = 3


def show_predicted_jobs(prediction: Prediction) -> None:
    if len(prediction.scenario.jobs) > 1:
        rows = [
            [
                policy.name,
                job.name,
                f"{job.predicted_ms:.1f}",
                f"{job.alone_ms:.1f}",
                f"{policy.predicted_fairness:.3f}",
            ]
            for policy in prediction.policies
            for job in policy.jobs
        ]
        show()
        show_table(["policy", "job", "predicted ms", "alone", "fairness"], rows, numeric=(2, 3, 4))


def show_jobs(result: Result) -> None:
    rows = [
        [
            policy.name,
            job.name,
            f"{job.iteration_ms.median:.1f}",
            f"{job.predicted_ms:.1f}",
            f"{job.slowdown:.2f}x",
            f"{policy.fairness:.3f}",
        ]
        for policy in result.policies
        for job in policy.jobs
        if job.iteration_ms and policy.fairness
    ]
    if rows:
        show()
        show_table(["policy", "job", "ms/iter", "predicted", "slowdown", "fairness"], rows, numeric=(2, 3, 4, 5))


def show_background(result: Result) -> None:
    rows = [
        [policy.name, flow.name, _round_trip(flow) if spec.kind == "ping" else f"{flow.goodput_gbit:.3f} Gbit/s"]
        for policy in result.policies
        for spec, flow in zip(result.scenario.background, policy.background, strict=False)
    ]
    if rows:
        show()
        show_table(["policy", "background", "goodput or round trip"], rows)


def _round_trip(ping: FlowRun) -> str:
    if ping.round_trip_ms is None:
        return "no answer"
    return f"{ping.round_trip_ms:.4g} ms, at most {ping.longest_round_trip_ms:.4g} ms"


def show_ports(result: Result) -> None:
    """Those that dropped packets, and the ports of switches that held more than a sender's own backlog."""
    topology, rows = result.scenario.topology, []
    peers = {port.name: port.peer for port in topology.ports if port.node in topology.switches}
    for policy in result.policies:
        crowded = [
            (port.drops, port.peak_backlog_bytes, port.mean_backlog_bytes, name)
            for name, port in policy.ports.items()
            if port.drops or (name in peers and port.mean_backlog_bytes > result.scenario.tcp.backlog_bytes)
        ]
        for drops, peak, mean, name in sorted(crowded, reverse=True)[:_PORTS_SHOWN]:
            label = f"{name} to {peers[name]}" if name in peers else name
            rows.append([policy.name, label, str(drops), format_size(mean), format_size(peak)])
    if rows:
        show()
        show_table(["policy", "crowded port", "drops", "mean backlog", "peak"], rows, numeric=(2, 3, 4))


def show_drops(runs: Mapping[str, Sequence[Run]]) -> None:
    for title, repeats in runs.items():
        drops = sum(
            (Counter({name: port.drops for name, port in run.ports.items()}) for run in repeats), Counter[str]()
        )
        if drops:
            ports = ", ".join(f"{count} at {name}" for name, count in drops.most_common(_PORTS_SHOWN))
            show(f"Packets dropped at {title}: {ports}.")
