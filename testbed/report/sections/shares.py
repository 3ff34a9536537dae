"""How much of the rival's gain each policy gets, and what it must know for that."""

from collections.abc import Iterator
from functools import partial

from testbed.analysis.statistics import share
from testbed.analysis.verdict import PolicyRoles, cuts_like_ddp
from testbed.report import words
from testbed.report.page import Badge, Block, Cell, Chart, Paragraph, Table
from testbed.report.plots.looks import looks_of
from testbed.report.plots.shares import ShareRow, draw_shares
from testbed.schema.result import PolicyPrediction, PolicyResult, PolicyVerdict, Prediction, Result


def shares(stored: Result | Prediction) -> Iterator[Block]:
    verdict, cast = stored.verdict, PolicyRoles(stored.scenario.policies)
    if not (verdict.policies and verdict.rival and cast.baseline):
        return
    named = {policy.name: policy for policy in stored.policies}
    measured = isinstance(stored, Result)
    rows = [_judged(named[name], each, measured) for name, each in verdict.policies.items()]
    if any(row.shares for row in rows):
        base_ms, rival_ms = _time_ms(named[cast.baseline]), _time_ms(named[verdict.rival])
        for name in cast.rivals:
            if (part := share(base_ms, _time_ms(named[name]), rival_ms)) is not None:
                note = "the rival" if name == verdict.rival else words.percent(part)
                rows.append(ShareRow(name, named[name].knows, [part], note))
        caption = (
            f"A share is ({cast.baseline} − policy) / ({cast.baseline} − {verdict.rival}), in iteration time. "
            "The claim holds for a policy that knows nothing of the model and gets more than half."
        )
        looks = looks_of(stored.policies)
        yield Chart("shares", caption, partial(draw_shares, rows=rows, looks=looks, measured=measured))
    yield _table(stored)
    if measured and any(each.queue_ms is not None for each in verdict.policies.values()):
        text = (
            f"The hand-off is the step from {cast.baseline} to the policy's scheduler over FIFO, and the queue is "
            "the step from there to the policy. A negative saving is a cost."
        )
        yield Paragraph(text, "aside")


def _time_ms(policy: PolicyPrediction) -> float:
    measured = policy.iteration_ms if isinstance(policy, PolicyResult) else None
    return measured.median if measured else policy.predicted_ms


def _judged(policy: PolicyPrediction, verdict: PolicyVerdict, measured: bool) -> ShareRow:
    predicted = verdict.predicted_share if measured else None
    if verdict.share is None:
        ran = isinstance(policy, PolicyResult) and policy.runs
        return ShareRow(policy.name, policy.knows, [], "UNTRUSTED" if ran else "did not run", predicted=predicted)
    low, high = verdict.share_low, verdict.share_high
    interval = (low, high) if measured and low is not None and high is not None else None
    note = f"{words.percent(verdict.share)} {verdict.outcome or '(control)'}"
    return ShareRow(policy.name, policy.knows, [verdict.share], note, interval, predicted)


def _table(stored: Result | Prediction) -> Table:
    knows = {policy.name: words.knows(policy.knows) for policy in stored.policies}
    measured = isinstance(stored, Result)
    headers = ["Policy", "Knows", "Outcome" if measured else "Predicted outcome"]
    headers += ["Share", "95% interval", "From serial", "Hand-off saves (ms)", "Queue saves (ms)"] * measured
    like_ddp = cuts_like_ddp(stored.scenario)
    headers += ["Predicted share", *["Predicted, 25 MiB buckets"] * like_ddp]
    rows = []
    for name, each in stored.verdict.policies.items():
        row: list[Cell] = [name, knows[name], Badge(each.outcome) if each.outcome else "control"]
        if measured:
            row += [words.percent(each.share), words.share_interval(each.share_low, each.share_high)]
            row += [words.percent(each.share_from_serial), _saving(each.handoff_ms), _saving(each.queue_ms)]
        rows.append(
            [*row, words.percent(each.predicted_share), *[words.percent(each.predicted_share_25mib)] * like_ddp]
        )
    return Table(headers, rows, numeric=range(3, len(headers)))


def _saving(saved_ms: float | None) -> str:
    return words.NONE if saved_ms is None else f"{saved_ms:z.1f}".replace("-", "−")
