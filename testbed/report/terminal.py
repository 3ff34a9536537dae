"""A page in its brief form, as text. Users' names and paths stay text, and never become markup or commands."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import rich.box
import rich.console
import rich.table
from rich.cells import cell_len

from testbed.report.page import (
    Block,
    Brief,
    Bullets,
    Cell,
    Code,
    Column,
    Fact,
    Facts,
    Judgement,
    Page,
    Paragraph,
    Table,
    Untrusted,
    select,
)
from testbed.report.words import printable

_PROSE_COLUMNS = 100
_PIPED_COLUMNS = 200
"""The most that a table takes when it goes to a file or a pipe."""
_GAP = 2
"""The space between two columns: their padding, and the box's blank divider."""
_UNTRUSTED = "A figure with a question mark is untrusted."
_IN_ASCII = str.maketrans("×−–", "x--")


def render(page: Page) -> str:
    """The first section, which gives the answer, comes last: a terminal leaves the end in view."""
    contents = page.contents(Brief)
    heading = [": ".join(filter(None, (page.kind, page.title))), page.subtitle]
    if any(_has_untrusted(block) for _, blocks in contents for block in blocks):
        heading.append(_UNTRUSTED)
    parts = ["\n".join(wrap(line) for line in heading if line)]
    parts += ["\n".join(_section(title, blocks)) for title, blocks in [*contents[1:], *contents[:1]]]
    text = "\n\n".join(filter(None, parts))
    return text if (sys.stdout.encoding or "utf").lower().startswith("utf") else text.translate(_IN_ASCII)


def wrap(text: str, bullet: str = "") -> str:
    """One paragraph, with its later lines indented as far as the bullet."""
    return textwrap.fill(
        printable(text),
        min(shutil.get_terminal_size((_PROSE_COLUMNS, 24)).columns, _PROSE_COLUMNS),
        initial_indent=printable(bullet),
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _section(title: str, blocks: Sequence[Block]) -> Iterator[str]:
    previous = None
    for block in blocks:
        if lines := _lines(block):
            if previous is None and title:
                yield wrap(title)
            elif previous and _stand_apart(previous, block):
                yield ""
            yield from lines
            previous = block


def _stand_apart(first: Block, second: Block) -> bool:
    """Whether a blank line goes between two blocks. Running text needs none."""
    two_lists = isinstance(first, Bullets) and isinstance(second, Bullets)
    return two_lists or isinstance(first, Table | Facts) or isinstance(second, Table | Facts | Judgement)


def _lines(block: Block) -> list[str]:
    match block:
        case Paragraph():
            return [wrap(block.text)]
        case Bullets():
            return [wrap(item, "- ") for item in block.items]
        case Table():
            return _table(block)
        case Facts():
            facts: list[Fact] = select(block.items, Brief)
            indent = 2 + max((len(name) for name, _ in facts), default=0)
            return [wrap(text, name.ljust(indent)) for name, text in facts]
        case Judgement():
            return [wrap(f"{block.statement}."), wrap(" ".join(block.sentences))]
        case Code():
            return [printable(block.text)]
    return []


def _table(table: Table) -> list[str]:
    columns = table.columns(Brief)
    rows = [[_text(row[column.at]) for column in columns] for row in table.rows]
    console = rich.console.Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_COLUMNS
    )
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for column, width in zip(columns, _widths(columns, rows, console.width), strict=True):
        justify: Literal["right", "left"] = "right" if column.numeric else "left"
        drawn.add_column(printable(column.header), justify=justify, overflow="fold", width=width)
    for row in rows:
        drawn.add_row(*row)
    with console.capture() as capture:
        console.print(drawn)
    return [line.rstrip() for line in capture.get().splitlines()]


def _widths(columns: Sequence[Column], rows: Sequence[Sequence[str]], room: int) -> list[int]:
    """Each column's width. Headers are wrapped first, then text, then numbers, and only then is a word broken."""
    steps = []
    for at, column in enumerate(columns):
        header, cells = printable(column.header), [row[at] for row in rows]
        word = _widest(word for text in (header, *cells) for word in text.split())
        cell = max(word, _widest(cells))
        steps.append((max(cell, cell_len(header)), cell, cell if column.numeric else word, word, 1))
    widths, *floors = map(list, zip(*steps, strict=True))
    for floor in floors:
        while sum(widths) + _GAP * (len(widths) - 1) > room:
            if not (wide := [at for at, width in enumerate(widths) if width > floor[at]]):
                break
            widths[max(wide, key=widths.__getitem__)] -= 1
    return widths


def _widest(texts: Iterable[str]) -> int:
    return max(map(cell_len, texts), default=0) or 1


def _text(cell: Cell) -> str:
    return printable(cell if isinstance(cell, str) else cell.text + "?" * isinstance(cell, Untrusted))


def _has_untrusted(block: Block) -> bool:
    return isinstance(block, Table) and any(isinstance(cell, Untrusted) for row in block.rows for cell in row)
