"""Iteration times, measured beside predicted."""

from collections.abc import Iterator
from functools import partial

from testbed.analysis.verdict import PolicyRoles
from testbed.report import words
from testbed.report.page import Block, Bullets, Cell, Chart, Paragraph, Table
from testbed.report.plots.times import Bar, draw_times
from testbed.schema.result import PolicyPrediction, PolicyResult, Prediction, Result
from testbed.schema.scenario import Scenario

_BOUND = " The lower bound is a closed form: no policy that computes the same update can be faster."


def times(stored: Result | Prediction) -> Iterator[Block]:
    if len(stored.scenario.jobs) > 1:
        yield Paragraph(f"These are the times of the first job, {stored.scenario.jobs[0].name}.")
    yield chart(stored)
    yield from _measured(stored) if isinstance(stored, Result) else _predicted(stored)
    if lossy := [policy.name for policy in stored.policies if not policy.lossless]:
        yield Paragraph(f"Lossy, and so apart from the verdict and its bounds: {words.listed(lossy)}.", "aside")


def is_bounded(scenario: Scenario) -> bool:
    """The closed forms take the links as they are at the start, costs measured elsewhere, and mean times."""
    return not scenario.topology.schedule and scenario.costs is None and not scenario.jobs[0].compute_jitter


def chart(stored: Result | Prediction) -> Chart:
    bound_ms = stored.closed_forms.optimal_by_layer_ms if is_bounded(stored.scenario) else None
    if isinstance(stored, Result):
        bars = [Bar(each.name, each.predicted_ms, each.iteration_ms, each.trusted) for each in stored.policies]
        caption = "One iteration in the scenario's own time, as the median of the repeats. Shorter is better."
    else:
        bars = [Bar(each.name, each.predicted_ms) for each in stored.policies]
        caption = "Predicted time of one iteration. Shorter is better."
    job = stored.scenario.jobs[0].name if len(stored.scenario.jobs) > 1 else None
    draw = partial(draw_times, bars=bars, bound_ms=bound_ms, measured=isinstance(stored, Result), job=job)
    return Chart("times", caption + _BOUND * bool(bound_ms), draw)


def _measured(result: Result) -> Iterator[Block]:
    base = next(policy for policy in result.policies if policy.name == result.speedup_over)
    headers = ["Policy", "Time (ms)", "95% interval", f"Speed-up over {base.name}", "Predicted (ms)", "Difference"]
    yield Table(headers, [_row(policy, base) for policy in result.policies], numeric=range(1, 6))
    narrow = [each.name for each in result.policies if each.iteration_ms and each.iteration_ms.over == "iterations"]
    text = "Intervals are over independent repeats. They cover noise from run to run, and not a bias of the set-up."
    if narrow:
        text = f"With one repeat of {words.listed(narrow)}, any interval is too narrow to publish."
    yield Paragraph(text, "notice" if narrow else "aside")


def _row(policy: PolicyResult, base: PolicyResult) -> list[Cell]:
    if (own := policy.iteration_ms) is None:
        return [policy.name, "did not run", words.NONE, words.NONE, words.ms(policy.predicted_ms), words.NONE]
    return [
        policy.name,
        words.figure(words.ms(own.median), policy.trusted),
        words.figure(words.interval(own), policy.trusted),
        words.figure(f"{policy.speedup:.2f}×" if policy.speedup else words.NONE, policy.trusted and base.trusted),
        words.ms(policy.predicted_ms),
        words.figure(words.error(own.median / policy.predicted_ms - 1), policy.trusted),
    ]


def _predicted(prediction: Prediction) -> Iterator[Block]:
    named = {policy.name: policy for policy in prediction.policies}
    base = named[PolicyRoles(prediction.scenario.policies).baseline or prediction.policies[0].name]
    rows = [
        [name, words.ms(policy.predicted_ms), f"{base.predicted_ms / policy.predicted_ms:.2f}×"]
        for name, policy in named.items()
    ]
    yield Table(["Policy", "Predicted (ms)", f"Predicted speed-up over {base.name}"], rows, numeric=(1, 2))


def assumptions(policies: tuple[PolicyPrediction, ...]) -> Iterator[Block]:
    assumed: dict[str, list[str]] = {}
    for policy in policies:
        for assumption in policy.idealised:
            assumed.setdefault(assumption, []).append(policy.name)
    yield Paragraph("The predictions are idealised:")
    yield Bullets(
        [f"{'All' if len(own) == len(policies) else ', '.join(own)}: {text}." for text, own in assumed.items()]
    )
