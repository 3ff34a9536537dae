"""Each policy's shares over all of a sweep's points."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from testbed.analysis.statistics import TIE, share
from testbed.report import words
from testbed.report.page import Block, Chart, Paragraph, Table
from testbed.report.plots.looks import looks_of
from testbed.report.plots.shares import ShareRow, draw_shares
from testbed.schema.sweep import Point, PointPolicy, SweepResult

_RULES_APART = 4


def shares(sweep: SweepResult, points: Sequence[Point]) -> Iterator[Block]:
    """Buckets can decide the answer, so each rule gets its own row, unless there are many."""
    measured = sweep.basis == "measured"
    rules = {series.name: series.buckets for series in sweep.series}
    order = list(dict.fromkeys(rules.values()))
    apart = 1 < len(order) <= _RULES_APART
    policies = {policy.name: policy for point in points for policy in point.policies}
    found: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for point in points:
        for policy in point.policies:
            if (part := _share(point, policy, measured)) is not None:
                found[policy.name, rules[point.series] if apart and policy.role != "application" else ""].append(
                    part
                )
    if not found:
        if any(point.rival and point.baseline for point in points):
            kind = "trusted point" if measured else "point"
            yield Paragraph(f"There are no shares: at no {kind} was the rival found to save {TIE:.0%}.")
        return
    keys = [(name, rule) for name in policies for rule in ("", *order) if (name, rule) in found]
    rows = [_row(policies[name], rule, found[name, rule]) for name, rule in keys]
    caption = (
        f"A mark for each {'trusted ' * measured}point at which the rival saves at least {TIE:.0%} of the "
        "baseline's time. A share is (baseline − policy) / (baseline − rival), in iteration time."
        + f" All {len(order)} bucket rules are pooled." * (len(order) > _RULES_APART)
        + " All-reduce and parameter servers are pooled." * (len({each.servers > 0 for each in sweep.series}) > 1)
    )
    yield Chart(
        "shares", caption, partial(draw_shares, rows=rows, looks=looks_of(policies.values()), measured=measured)
    )
    table = [
        [
            name,
            rule or ("its own" if policies[name].role == "application" else order[0] if len(order) == 1 else "all"),
            words.knows(policies[name].knows),
            f"{len(found[name, rule]):,}",
            *(words.percent(summary(found[name, rule])) for summary in (statistics.median, min, max)),
        ]
        for name, rule in keys
    ]
    median = "Median share" if measured else "Median predicted share"
    yield Table(["Policy", "Buckets", "Knows", "Points", median, "Least", "Most"], table, numeric=range(3, 7))


def _row(policy: PointPolicy, rule: str, parts: list[float]) -> ShareRow:
    if policy.role == "application" and set(parts) == {1.0}:
        return ShareRow(policy.name, policy.knows, [1.0], "the rival")
    note = f"{words.percent(statistics.median(parts))} (median of {len(parts):,})"
    return ShareRow(policy.name, policy.knows, parts, note, variant=rule and f"{rule} buckets")


def _share(point: Point, policy: PointPolicy, measured: bool) -> float | None:
    if policy.role != "application":
        return policy.share if measured else policy.predicted_share
    times_ms = point_times_ms(point, measured)
    rivals = [each.name for each in point.policies if each.role == "application" and each.lossless]
    if not (point.baseline and point.rival and policy.lossless and times_ms.keys() >= {point.baseline, *rivals}):
        return None
    return share(times_ms[point.baseline], times_ms[policy.name], times_ms[point.rival])


def point_times_ms(point: Point, measured: bool) -> dict[str, float]:
    """Of the trusted policies only, if they are measured."""
    if not measured:
        return {policy.name: policy.predicted_ms for policy in point.policies}
    return {each.name: each.iteration_ms.median for each in point.policies if each.trusted and each.iteration_ms}
