"""Printing. Users' names and paths pass through as text, never as markup or as a terminal's commands."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    """Progress and errors go to standard error, which leaves standard output to the result."""
    if sys.stderr:
        with suppress(OSError):  # nobody is reading any more, which is no reason to end a run
            os.write(sys.stderr.fileno(), f"{_printable(text)}\n".encode(sys.stderr.encoding, "backslashreplace"))


def show(text: str = "", *, bullet: str = "") -> None:
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    wrapped = textwrap.fill(
        _printable(text),
        width,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(wrapped, flush=True)


def show_table(headers: Sequence[str], rows: Sequence[Sequence[str]], *, numeric: Sequence[int] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, header in enumerate(headers):
        table.add_column(header, justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    width = None if sys.stdout.isatty() else 200
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
