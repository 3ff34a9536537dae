"""How far a sweep's figures can be trusted, and how well the model foretold them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from testbed.report import words
from testbed.report.page import Badge, Block, Bullets, Cell, Chart, Paragraph, Table
from testbed.report.plots.accuracy import draw_accuracy
from testbed.report.plots.looks import looks_of
from testbed.schema.sweep import Point, SweepResult

_ROWS_UNFOLDED = 12


def accuracy(sweep: SweepResult, points: Sequence[Point], machine: int) -> Iterator[Block]:
    for study in sweep.studies:
        if study.machine == machine and study.accuracy:
            yield Bullets(study.accuracy.sentences)
    errors: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for point in points:
        for policy in point.policies:
            if policy.trusted and policy.iteration_ms and point.ratio > 0:
                errors[policy.name].append((point.ratio, policy.iteration_ms.median / policy.predicted_ms - 1))
    if errors:
        looks = looks_of(policy for point in points for policy in point.policies)
        caption = "Every trusted time against its prediction. Above zero, the measurement was the slower."
        yield Chart("accuracy", caption, partial(draw_accuracy, errors=errors, looks=looks))


def trust(sweep: SweepResult) -> Iterator[Block]:
    if sweep.basis == "predicted":
        text = "The model is idealised: its links are fluid, with no loss, jitter or limit on buffers. Only a "
        yield Paragraph(text + "measurement can tell a fair queue from TCP's own sharing.")
    else:
        measured = [point for point in sweep.points if point.status == "measured"]
        yield Paragraph(
            "Every run is checked on evidence from the machine, the kernel and the tensors, and never against the "
            f"prediction. Wholly trusted: {sum(bool(point.trusted) for point in measured):,} of "
            f"{words.count(len(measured), 'measured point')}."
        )
    rows: list[list[Cell]] = []
    for point in sweep.points:
        if point.status == "failed":
            rows.append([point.id, point.name, words.NONE, Badge("failed"), point.error or ""])
        doubted = [policy for policy in point.policies if policy.trusted is False]
        rows += [[point.id, point.name, each.name, Badge("untrusted"), "; ".join(each.doubts)] for each in doubted]
    if rows:
        folded = f"All {len(rows):,} doubts and failures" if len(rows) > _ROWS_UNFOLDED else None
        yield Table(["Point", "Name", "Policy", "State", "Why"], rows, folded=folded)
