"""What a report says, apart from how it looks. Every string here is plain text, which the template escapes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from testbed.report.plots.sheet import Sheet


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Literal["plain", "answer", "notice", "warning", "aside"] = "plain"


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


class Untrusted(NamedTuple):
    """A table's cell with a figure that must not be quoted."""

    text: str


class Badge(NamedTuple):
    """A table's cell with an outcome."""

    text: str


Cell = str | Untrusted | Badge


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    numeric: Collection[int] = ()
    folded: str | None = None
    """The line that opens it, if it is too long to show at once."""


@dataclass(frozen=True)
class Facts:
    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Judgement:
    statement: str
    outcome: str
    sentences: Sequence[str]


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Chart:
    name: str
    """Of its exported file, and unique on its page."""
    caption: str
    draw: Callable[[Sheet], None]


Block = Paragraph | Bullets | Table | Facts | Judgement | Code | Chart


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True, kw_only=True)
class Page:
    """Of one stored result."""

    kind: str
    title: str
    subtitle: str
    sections: Sequence[Section]
    """Those without blocks are left out."""

    @property
    def charts(self) -> list[Chart]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Chart)]
