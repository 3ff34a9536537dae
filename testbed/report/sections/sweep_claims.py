"""A sweep's claims in words, after anything that limits them."""

from collections.abc import Iterator

from testbed.analysis.sentences import NO_CLAIMS
from testbed.analysis.sweep.findings import ON_SERVERS
from testbed.report import words
from testbed.report.page import Badge, Block, Bullets, Cell, Judgement, Paragraph, Table
from testbed.report.sections.verdict import PREDICTED, answer, ending
from testbed.schema.sweep import Study, SweepResult


def verdict(sweep: SweepResult) -> Iterator[Block]:
    if sweep.basis == "predicted":
        yield PREDICTED
    if failed := sum(point.status == "failed" for point in sweep.points):
        yield Paragraph(f"{failed:,} of {words.count(len(sweep.points), 'point')} failed.", "warning")
    if sweep.status != "failed":
        yield from ending(sweep.status, None)
    if doubted := sum(point.trusted is False for point in sweep.points):
        text = f"Untrusted figures at {words.count(doubted, 'point')}. They are marked, and no claim rests on them."
        yield Paragraph(text, "warning")
    if not sweep.studies:
        yield Paragraph("No verdict: no point has been measured.", "answer")
    for study in sweep.studies:
        yield from _study(study, f"On {sweep.place(study.machine)}: " * (len(sweep.studies) > 1))
    yield Bullets(sweep.sentences)


def _study(study: Study, prefix: str) -> Iterator[Block]:
    if text := answer(_by_outcome(study), measured=study.basis == "measured"):
        yield Paragraph(prefix + text, "answer")
        yield Paragraph(f"That answer goes by the majority of the points with something to gain. {_tally(study)}")
    else:
        yield Paragraph(prefix + _tally(study), "answer")
    for claim in study.claims:
        yield Judgement(f"({claim.key}) {claim.statement}", claim.outcome, claim.sentences)
    rows: list[list[Cell]] = [
        [
            f"({claim.key})",
            each.subject,
            Badge(each.outcome),
            each.sentence.removeprefix(f"{each.subject}: {each.outcome}. "),
        ]
        for claim in study.claims
        for each in claim.findings
    ]
    if rows:
        outcome = "Outcome" if study.basis == "measured" else "Predicted outcome"
        yield Table(
            ["Claim", "For", outcome, "Why"], rows, folded=f"The {words.count(len(rows), 'finding')} behind these"
        )


def _by_outcome(study: Study) -> dict[str, list[str]]:
    """Of claim (d). Bucket rules are named only if they decide an outcome."""
    rules: dict[tuple[str, str], list[str]] = {}
    for each in (finding for claim in study.claims if claim.key == "d" for finding in claim.findings):
        policy = str(each.numbers.get("policy")) + ON_SERVERS * each.subject.endswith(ON_SERVERS)
        rules.setdefault((policy, each.outcome), []).append(str(each.numbers.get("buckets")))
    decisive = len(rules) > len({policy for policy, _ in rules})
    named: dict[str, list[str]] = {}
    for (policy, outcome), own in rules.items():
        ordered = sorted(own, key=lambda rule: (len(rule), rule))
        named.setdefault(outcome, []).append(policy + f" ({words.listed(ordered)} buckets)" * decisive)
    return named


def _tally(study: Study) -> str:
    if not study.claims:
        return NO_CLAIMS
    parts = []
    for outcome in ("supported", "refuted", "inconclusive"):
        if keys := [f"({claim.key})" for claim in study.claims if claim.outcome == outcome]:
            parts.append(f"{words.listed(keys)} {'is' if len(keys) == 1 else 'are'} {outcome}")
    lead = "Of the study's claims" if study.basis == "measured" else "Predicted: of the study's claims"
    return f"{lead}, {'; '.join(parts)}."
