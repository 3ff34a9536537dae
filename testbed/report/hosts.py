"""How the page of a comparison differs when it ran on real hosts."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testbed.report import words
from testbed.report.page import Badge, Block, Bullets, Cell, Code, Facts, Page, Paragraph, Section, Table
from testbed.report.sections import method
from testbed.schema.machine import HostsEvidence, RealHosts
from testbed.schema.result import PolicyResult, Result

_FIGURES = {
    "CPU saturated": ("cpu_saturated", max),
    "CPU stolen": ("cpu_steal", max),
    "Timers late": ("timers_late", max),
    "Bytes counted": ("bytes_low", min),
}


def relabel(page: Page, result: Result, hosts: RealHosts) -> Page:
    sections = []
    for title, blocks in page.sections:
        if title == "Verdict":
            blocks = [*_limits_first(blocks, hosts.limits[:2])]
        elif title == "Reproduce":
            blocks = [*_reproduce(result, hosts)]
        elif title == "Setup":
            blocks = [
                *(_as_stated(block) if isinstance(block, Facts) else block for block in blocks),
                _table(hosts),
            ]
        sections.append(Section(title, blocks))
    kind = f"Measured on real hosts, {'shaped' if hosts.shaped else 'not shaped'}"
    return replace(page, kind=kind, subtitle=f"The network as stated: {page.subtitle}", sections=sections)


def trust(result: Result) -> Iterator[Block]:
    yield Paragraph(
        "Every run is checked on what the hosts can see, which is less than in the emulation. The table gives the "
        "worst of the hosts and repeats."
    )
    headers = ["Policy", "Trust", "Repeats", *_FIGURES]
    yield Table(headers, [_row(policy) for policy in result.policies], numeric=range(2, len(headers)))
    doubts = [f"{policy.name}: {doubt}." for policy in result.policies for doubt in policy.doubts]
    if result.discarded:
        doubts.append(f"A retry replaced {words.count(len(result.discarded), 'run')}, which no figure rests on.")
    if doubts:
        yield Bullets(doubts)


def _row(policy: PolicyResult) -> list[Cell]:
    seen = [run.evidence for run in policy.runs if isinstance(run.evidence, HostsEvidence)]
    if not seen:
        return [policy.name, "did not run", "0", *[words.NONE] * len(_FIGURES)]
    figures = []
    for field, worst in _FIGURES.values():
        values = [getattr(evidence, field) for evidence in seen]
        figures.append("not checked" if None in values else f"{worst(values):.1%}")
    return [policy.name, Badge("trusted" if policy.trusted else "untrusted"), str(len(seen)), *figures]


def _limits_first(blocks: Sequence[Block], limits: Sequence[str]) -> Iterator[Block]:
    yield Paragraph(" ".join(limits), "notice")
    for block in blocks:
        yield Bullets([item for item in block.items if item not in limits]) if isinstance(block, Bullets) else block


def _reproduce(result: Result, hosts: RealHosts) -> Iterator[Block]:
    yield Paragraph("Run this on every host, with its own RANK. The second time it needs another --out.")
    launch = ["torchrun", "--nnodes", str(len(hosts.ranks)), "--node-rank", "RANK"]
    yield Code(shlex.join([*launch, "--master-addr", hosts.ranks[0].address, "-m", "testbed", *result.command]))


def _as_stated(facts: Facts) -> Facts:
    """The table of hosts stands in for the machine."""
    kept = ((name, text) for name, text in facts.items if name not in ("Scaling", "Clock", "Machine"))
    return Facts([("Network, as stated" if name == "Network" else name, text) for name, text in kept])


def _table(hosts: RealHosts) -> Table:
    rows = [
        [str(rank), host.name, host.interface, host.address, ", ".join(host.qdiscs), method.machine(host.machine)]
        for rank, host in enumerate(hosts.ranks)
    ]
    return Table(["Rank", "Host", "Interface", "Address", "Its own qdiscs", "Machine"], rows, numeric=(0,))
