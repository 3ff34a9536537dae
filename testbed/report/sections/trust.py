"""What the checks saw, and why a figure is doubted."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from testbed.report import words
from testbed.report.page import Badge, Block, Bullets, Cell, Paragraph, Table
from testbed.report.words import REMEDY
from testbed.schema.result import Evidence, Run
from testbed.schema.scenario import Clock

_OF_A_BUSY_MACHINE = {"CPU saturated": "cpu_saturated", "CPU stolen": "cpu_steal"}
_WORST = {
    "Capacity used": "capacity_used",
    "Timers late": "timers_late",
    "Emulator's cost": "collective_cost",
}


class Checked(NamedTuple):
    """A policy of a comparison, or a size of a bench."""

    name: str
    trusted: bool
    doubts: Sequence[str]
    runs: Sequence[Run]


def trust(checked: Sequence[Checked], heading: str, discarded: Sequence[Run], clock: Clock) -> Iterator[Block]:
    yield Paragraph(
        "Every run is checked on evidence from the machine, the kernel and the tensors, and never against the "
        "prediction. The table gives the worst of the repeats."
    )
    shown = _OF_A_BUSY_MACHINE | _WORST if clock == "real" else _WORST
    headers = [heading, "Trust", "Repeats", *shown, "Bytes counted"]
    yield Table(headers, [_row(each, shown.values()) for each in checked], numeric=range(2, len(headers)))
    if doubts := [f"{each.name}: {doubt}." for each in checked for doubt in each.doubts]:
        yield Bullets(doubts)
    if any(run.doubts for each in checked for run in each.runs):
        yield Paragraph(REMEDY[clock])
    if discarded:
        rows = [
            [run.policy, str(run.repeat), str(run.scaling), "; ".join(run.doubts) or "all runs began again"]
            for run in discarded
        ]
        folded = f"{words.count(len(discarded), 'run')} that a retry replaced, and that no figure rests on"
        yield Table([heading, "Repeat", "Scaling", "Why"], rows, numeric=(1,), folded=folded)


def _row(each: Checked, fields: Collection[str]) -> list[Cell]:
    seen = [run.evidence for run in each.runs if isinstance(run.evidence, Evidence)]
    if not seen:
        return [each.name, "did not run", "0", *[words.NONE] * (len(fields) + 1)]
    worst = [f"{max(getattr(evidence, field) for evidence in seen):.1%}" for field in fields]
    counted = f"{min(evidence.bytes_low for evidence in seen):.1%}"
    return [each.name, Badge("trusted" if each.trusted else "untrusted"), str(len(each.runs)), *worst, counted]
