"""How far the figures of a comparison or a bench can be trusted: what the checks saw, and what is assumed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from testbed.core.units import format_duration, format_size
from testbed.report import words
from testbed.report.page import Badge, Blocks, Brief, Bullets, Cell, Full, Paragraph, Table, full_if
from testbed.schema.result import BenchResult, BenchRow, CheckResult, PolicyResult, Prediction, Result, Status

NOT_MEASURED = Paragraph(
    "Predicted. Nothing here was measured: every figure comes from an idealised model.", "notice"
)
HOW_CHECKED = (
    "Every run is checked on evidence from the machine, the kernel and the tensors, and never against the "
    "prediction."
)
_ENDINGS: dict[Status, str] = {
    "unfinished": "Unfinished: it is still running, or was killed",
    "interrupted": "Interrupted before its end",
    "failed": "The run failed",
}

Checked = PolicyResult | BenchRow
"""What is trusted or doubted as a whole."""


class _Place(NamedTuple):
    """What the section says of runs on one of the clocks, or on real hosts."""

    introduction: str
    evidence: tuple[str, ...]
    """The keys of `_EVIDENCE` to show for a result that stores no checks."""
    remedy: str = ""
    scaled: bool = True


_EVIDENCE = {
    "cpu_saturated": ("CPU saturated", max),
    "cpu_steal": ("CPU stolen", max),
    "capacity_used": ("Capacity used", max),
    "timers_late": ("Timers late", max),
    "collective_cost": ("Emulator's cost", max),
    "bytes_low": ("Bytes counted", min),
}
"""The fields of a run's `evidence`, each with its header and the function that finds its worst value."""
_ON_CLOCK = {
    "real": _Place(
        HOW_CHECKED,
        tuple(_EVIDENCE),
        "Use the virtual clock or an idle machine, and leave --slow and --thin automatic or raise --slow.",
    ),
    "virtual": _Place(
        HOW_CHECKED,
        ("capacity_used", "timers_late", "collective_cost", "bytes_low"),
        "Leave --slow and --thin automatic, or raise --slow and lower --thin.",
    ),
}
_ON_HOSTS = _Place(
    "Every run is checked on what the hosts can see, which is less than in the emulation. What is not listed "
    "was not checked, and the worst host counts.",
    ("cpu_saturated", "cpu_steal", "timers_late", "bytes_low"),
    scaled=False,
)


def caveats(stored: Result | BenchResult) -> Blocks:
    """The warnings that stand before a measurement's answer."""
    yield from ending(stored.status, stored.error)
    if names := [name for name, each in _checked(stored) if each.runs and not each.trusted]:
        text = f"Untrusted: {words.listed(names)}. Do not quote those figures. The section on trust says why."
        yield Paragraph(text, "warning")


def ending(status: Status, error: str | None) -> Blocks:
    if status != "complete":
        reason = f": {error.rstrip('.')}" if error else ""
        yield Paragraph(f"{_ENDINGS[status]}{reason}. This shows only what had finished.", "warning")


def trust(stored: Result | Prediction | BenchResult) -> Blocks:
    if not isinstance(stored, Prediction):
        yield from _measurement(stored)
    if not isinstance(stored, BenchResult):
        yield from _assumptions(stored)


def row_name(row: BenchRow) -> str:
    return f"{row.traffic}, {format_size(row.bytes)}" if row.traffic else format_size(row.bytes)


def _checked(stored: Result | BenchResult) -> list[tuple[str, Checked]]:
    if isinstance(stored, Result):
        return [(policy.name, policy) for policy in stored.policies]
    return [(row_name(row), row) for row in stored.rows]


def _measurement(stored: Result | BenchResult) -> Blocks:
    checked, place = _checked(stored), _ON_CLOCK[stored.clock]
    if isinstance(stored, Result):
        heading, discarded, place = "Policy", stored.discarded, _ON_HOSTS if stored.hosts else place
    else:
        heading, discarded = "Size", tuple(run for row in stored.rows for run in row.discarded)
    runs = [run for _, each in checked for run in each.runs]
    has_checks = any(run.checks for run in runs)
    fields = () if has_checks else place.evidence
    yield Full(Paragraph(f"{place.introduction} The table gives the worst of the repeats."))
    headers = [heading, "Trust", "Repeats", *(_EVIDENCE[field][0] for field in fields)]
    yield Full(Table(headers, [[name, *_summary(each, fields)] for name, each in checked], range(2, len(headers))))
    if has_checks:
        yield Full(_checks(checked))
    if doubted := [(name, each) for name, each in checked if each.doubts]:
        yield Full(Bullets([f"{name}: {doubt}." for name, each in doubted for doubt in each.doubts]))
        yield Brief(Bullets([f"{name}: {_worst_doubts(each)}." for name, each in doubted]))
    if place.remedy and any(run.doubts for run in runs):
        yield Paragraph(place.remedy)
    if discarded:
        rows = [
            [
                run.policy,
                str(run.repeat),
                *[str(run.scaling)] * place.scaled,
                "; ".join(run.doubts) or "all runs began again",
            ]
            for run in discarded
        ]
        folded = f"{words.count(len(discarded), 'run')} that a retry replaced, and that no figure rests on"
        yield Full(
            Table([heading, "Repeat", *["Scaling"] * place.scaled, "Why"], rows, numeric=(1,), folded=folded)
        )


def _summary(checked: Checked, fields: Sequence[str]) -> list[Cell]:
    if not checked.runs:
        return ["did not run", "0", *[words.NONE] * len(fields)]
    cells: list[Cell] = [Badge("trusted" if checked.trusted else "untrusted"), str(len(checked.runs))]
    for field in fields:
        _, worst = _EVIDENCE[field]
        values = [value for run in checked.runs if (value := getattr(run.evidence, field, None)) is not None]
        cells.append(f"{worst(values):.1%}" if len(values) == len(checked.runs) else "not checked")
    return cells


def _checks(checked: Sequence[tuple[str, Checked]]) -> Table:
    """A row for each check that a run stores, so that a new check needs no change here."""
    found: defaultdict[str, defaultdict[int, list[CheckResult]]] = defaultdict(lambda: defaultdict(list))
    for column, (_, each) in enumerate(checked):
        for check in (check for run in each.runs for check in run.checks):
            found[check.id][column].append(check)
    rows, failed = [], 0
    for by_column in found.values():
        worst = {column: min(repeats, key=_margin) for column, repeats in by_column.items()}
        first, *_ = checks = list(worst.values())
        limits = sorted(check.limit for check in checks)
        limit = " to ".join(dict.fromkeys(_amount(value, first.unit) for value in (limits[0], limits[-1])))
        cells = [_outcome(worst.get(column)) for column in range(len(checked))]
        rows.append([first.title, f"{'≥' if first.at_least else '≤'} {limit}", *cells])
        failed += not all(check.passed for check in checks)
    headers = ["Check", "Limit", *(name for name, _ in checked)]
    folded = None if failed else f"The table of {words.count(len(rows), 'check')}, of which none failed"
    return Table(headers, rows, numeric=range(1, len(headers)), folded=folded)


def _margin(check: CheckResult) -> tuple[bool, float]:
    """A key by which the worst result of a check is the least."""
    return check.passed, check.value if check.at_least else -check.value


def _outcome(check: CheckResult | None) -> str:
    return words.NONE if check is None else _amount(check.value, check.unit) + ", FAILED" * (not check.passed)


def _amount(value: float, unit: str) -> str:
    return f"{value:.1%}" if unit == "share" else format_duration(value) if unit == "s" else f"{value:,.0f}"


def _worst_doubts(checked: Checked) -> str:
    """The doubts of the worst repeat, as the other repeats mostly say the same."""
    doubted = [run for run in checked.runs if run.doubts]
    if not doubted:
        return "; ".join(checked.doubts)
    worst = max(doubted, key=lambda run: len(run.doubts))
    return f"{'; '.join(worst.doubts)} (doubts in {len(doubted)} of {len(checked.runs)} repeats)"


def _assumptions(stored: Result | Prediction) -> Blocks:
    assumed: dict[str, list[str]] = {}
    for policy in stored.policies:
        for assumption in policy.idealised:
            assumed.setdefault(assumption, []).append(policy.name)
    every, measured = len(stored.policies), isinstance(stored, Result)
    items = [f"{'All' if len(names) == every else ', '.join(names)}: {text}." for text, names in assumed.items()]
    yield full_if(measured, Paragraph("The predictions are idealised:"))
    yield full_if(measured, Bullets(items))
