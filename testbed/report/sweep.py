"""The page of a sweep. Unlike clocks and machines are never pooled, so each gets its own claims and figures."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from testbed.analysis.sweep.gains import only_lossy
from testbed.core.units import format_duration
from testbed.report import words
from testbed.report.page import Block, Chart, Code, Facts, Page, Paragraph, Section
from testbed.report.sections import (
    method,
    sweep_claims,
    sweep_gain,
    sweep_points,
    sweep_shares,
    sweep_trust,
    sweep_winners,
)
from testbed.schema.sweep import SweepResult

_VALUES_SHOWN = 12


def sweep_page(sweep: SweepResult, where: str) -> Page:
    measured = sweep.basis == "measured"
    sections = [Section("Verdict" if measured else "Predicted verdict", [*sweep_claims.verdict(sweep)])]
    if only_lossy(sweep):
        sections = [Section("Summary", [*map(Paragraph, sweep.sentences)])]
    for machine in range(max(1, len(sweep.machines))):
        points = [point for point in sweep.points if point.machine in (machine, None)]
        own = [
            Section("Gain against ratio", [*sweep_gain.gain(sweep, points)]),
            Section("Share against knowledge", [*sweep_shares.shares(sweep, points)]),
            Section("Where scheduling gains most", [*sweep_points.closer_look(sweep, points)]),
            Section("The fastest top-k policy", [*sweep_winners.winners(sweep, points)]),
            Section("Measured against predicted", [*sweep_trust.accuracy(sweep, points, machine)]),
        ]
        sections += (
            [_on_machine(section, machine + 1, sweep.place(machine)) for section in own]
            if len(sweep.machines) > 1
            else own
        )
    sections += [
        Section("Times", [*sweep_points.times(sweep)]),
        Section("Trust", [*sweep_trust.trust(sweep)]),
        Section("Reproduce", [*_reproduce(sweep, where)]),
        Section("Setup", [Facts([*_facts(sweep)])]),
    ]
    size = f"{words.count(len(sweep.points), 'point')} in {len(sweep.series):,} series"
    return Page(
        kind="Measured sweep" if measured else "Predicted sweep",
        title=f"{sweep.name}: {size}",
        subtitle=sweep.description,
        sections=sections,
    )


def _on_machine(section: Section, number: int, place: str) -> Section:
    blocks = [
        replace(block, name=f"{block.name}-machine{number}") if isinstance(block, Chart) else block
        for block in section.blocks
    ]
    return Section(f"{section.title}, on {place}", blocks)


def _reproduce(sweep: SweepResult, where: str) -> Iterator[Block]:
    yield Paragraph("The command that repeats it, from the folder in which it was run:")
    yield Code(sweep.command)
    if folder := next((point.folder for point in sweep.points if point.folder), None):
        root = PurePosixPath(where)
        path = str((root.parent if root.suffix == ".json" else root) / folder)
        yield Paragraph(f"This Python repeats one point exactly, and needs none of its files. {method.HERE}")
        yield Code(f"import testbed\ntestbed.compare(testbed.load_result({path!r}).scenario)")


def _facts(sweep: SweepResult) -> Iterator[tuple[str, str]]:
    for key, values in sweep.axes.items():
        texts = [", ".join(map(str, value)) if isinstance(value, list) else str(value) for value in values]
        rest = f"; and {len(texts) - _VALUES_SHOWN:,} more" * (len(texts) > _VALUES_SHOWN)
        yield f"Axis {key}", "; ".join(texts[:_VALUES_SHOWN]) + rest
    for name, field in (("Workers", "workers"), ("Topology", "topology"), ("Buckets", "buckets")):
        if field not in sweep.axes:
            yield name, "; ".join(dict.fromkeys(str(getattr(series, field)) for series in sweep.series))
    if "seed" not in sweep.axes:
        yield "Seed", str(sweep.seed)
    for number, machine in enumerate(sweep.machines, 1):
        nodes = sorted({point.node for point in sweep.points if point.node and point.machine == number - 1})
        named = f". Slurm nodes: {', '.join(nodes)}" if nodes else ""
        clock, kernel = sweep.clock_of(number - 1)
        hardware = "such as " * (clock == "virtual" and len(nodes) > 1) + method.machine(machine)
        ran = f"The {clock} clock, in Linux {kernel}. Its machine: {hardware}{named}"
        yield f"Machine {number}" if sweep.several_machines else "Clock", ran
    yield "Started", f"{sweep.started}, and ran for {format_duration(sweep.wall_s)}"
