"""What is predicted of a parallel job beyond its policies' times, as it is stored and as people read it."""

from collections import Counter
from typing import TYPE_CHECKING

from testbed.core.units import format_rate, format_size
from testbed.schema.parallel import ParallelSummary, TrafficTerm

if TYPE_CHECKING:
    from testbed.schema.result import BenchRow, Result

TERM_HEADERS = ("term", "time (ms)", "share", "sent by a rank", "bandwidth", "from")


def term_rows(summary: ParallelSummary) -> list[list[str]]:
    """Under TERM_HEADERS."""

    def row(name: str, time_ms: float, term: TrafficTerm | None = None) -> list[str]:
        cells = [name, f"{time_ms:.1f}", f"{time_ms / summary.iteration_ms:.1%}"]
        if term is None:
            return [*cells, "", "", ""]
        origin = "measured" if term.measured else "the links"
        return [*cells, format_size(term.bytes), format_rate(float(f"{term.busbw_gbit * 1e9:.4g}")), origin]

    return [
        row("compute", summary.compute_ms),
        *(row(traffic.upper(), term.ms, term) for traffic, term in summary.traffic.items()),
        row("bubble", summary.bubble_ms),
        row("iteration", summary.iteration_ms),
    ]


def terms_caption(summary: ParallelSummary) -> str:
    text = f"One iteration of {summary.strategy} as predicted by the formulas of Li et al. (APNet 2024)"
    text += ", which have no overlap, like serial."
    if "pp" in summary.traffic:
        text += " PP is for a stage with two neighbours: the first and the last send half of that."
    if "fsdp" in summary.strategy or "ep" in summary.traffic:
        text += " The terms for sharding and for experts are not theirs."
    return text + " Experts count as equally popular." * ("ep" in summary.traffic)


def total_bytes(summary: ParallelSummary) -> Counter[tuple[str, str]]:
    """Of all traffic, by sender and receiver."""
    totals: Counter[tuple[str, str]] = Counter()
    for pair in summary.matrix:
        totals[pair.source, pair.target] += pair.bytes
    return totals


def against_formulas(result: "Result") -> str | None:
    """None without a trusted run of the serial scheduler over FIFO."""
    for chosen, policy in zip(result.scenario.policies, result.policies, strict=True):
        plain = (chosen.scheduler.name, chosen.queue.name) == ("serial", "fifo")
        if plain and policy.trusted and policy.iteration_ms and (summary := result.workload.parallel):
            time_ms = policy.iteration_ms.median
            return (
                f"In the emulation {policy.name} took {time_ms:.1f} ms, which is "
                f"{time_ms / summary.iteration_ms - 1:+z.1%} against the formulas."
            )
    return None


def row_name(row: "BenchRow") -> str:
    return f"{row.traffic}, {format_size(row.bytes)}" if row.traffic else format_size(row.bytes)
