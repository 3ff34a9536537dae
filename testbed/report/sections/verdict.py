"""The answer in words, after anything that limits it."""

from collections.abc import Iterator, Mapping, Sequence

from testbed.analysis.statistics import TIE
from testbed.report import words
from testbed.report.page import Block, Bullets, Paragraph
from testbed.schema.result import Prediction, Result, Status, Verdict

PREDICTED = Paragraph("Predicted. Nothing here was measured: every figure comes from an idealised model.", "notice")
_ENDINGS: dict[Status, str] = {
    "unfinished": "Unfinished: it is still running, or was killed",
    "interrupted": "Interrupted before its end",
    "failed": "The run failed",
}


def verdict(stored: Result | Prediction) -> Iterator[Block]:
    if isinstance(stored, Prediction):
        yield PREDICTED
    else:
        yield from ending(stored.status, stored.error)
        yield from untrusted([policy.name for policy in stored.policies if policy.runs and not policy.trusted])
    sentences = stored.verdict.sentences
    if text := answer(_by_outcome(stored.verdict), measured=isinstance(stored, Result)):
        yield Paragraph(text, "answer")
    elif len(stored.scenario.jobs) == 1 or len(sentences) == 1:
        yield from (Paragraph(sentence, "answer") for sentence in sentences[:1])
        sentences = sentences[1:]
    if sentences:
        yield Bullets(sentences)


def ending(status: Status, error: str | None) -> Iterator[Block]:
    if status != "complete":
        reason = f": {error.rstrip('.')}" if error else ""
        yield Paragraph(f"{_ENDINGS[status]}{reason}. This shows only what had finished.", "warning")


def untrusted(names: list[str]) -> Iterator[Block]:
    if names:
        text = f"Untrusted: {words.listed(names)}. Do not quote those figures. The section on trust says why."
        yield Paragraph(text, "warning")


def answer(named: Mapping[str, Sequence[str]], *, measured: bool) -> str | None:
    """`named` holds every model-blind policy by its outcome, so that the best never speaks for the others."""
    supported, refuted, unknown = (
        words.listed(named[outcome]) if named.get(outcome) else ""
        for outcome in ("supported", "refuted", "inconclusive")
    )
    lead = (
        "Without knowing the model, the network"
        if measured
        else "Predicted: without knowing the model, the network"
    )
    gain = "most of the gain of scheduling"
    if supported:
        text = f"{lead} gets {gain} with {supported}" + (f", but not with {refuted}." if refuted else ".")
    elif refuted:
        text = f"{lead} does not get {gain} with {refuted}."
    else:
        return f"Whether the network gets {gain} is inconclusive for {unknown}." if unknown else None
    return text + (f" It is inconclusive for {unknown}." if unknown else "")


def _by_outcome(verdict: Verdict) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for name, each in verdict.policies.items():
        if each.outcome and each.model_blind and (verdict.rival_gain or 0.0) >= TIE:
            share = f" ({words.percent(each.share)})" * (each.outcome != "inconclusive")
            named.setdefault(each.outcome, []).append(name + share)
    return named
