"""Printing. A result goes to standard output, and progress and errors go to standard error."""

import os
import sys
from contextlib import suppress

from testbed.analysis.store import Stored, to_json
from testbed.report import terminal
from testbed.report.page import Page
from testbed.report.words import printable


def say(text: str) -> None:
    """Print a line of progress, or an error."""
    if sys.stderr:
        with suppress(OSError):  # nobody is reading any more, which is no reason to end a run
            os.write(sys.stderr.fileno(), f"{printable(text)}\n".encode(sys.stderr.encoding, "backslashreplace"))


def show(text: str = "", *, bullet: str = "") -> None:
    """Print one paragraph of a result."""
    print(terminal.wrap(text, bullet), flush=True)


def show_page(page: Page) -> None:
    print(terminal.render(page), flush=True)


def show_stored(record: Stored, page: Page, *, as_json: bool, folder: str = "") -> None:
    """Print a result as JSON or as its page, and say in which folder it is, if in any."""
    if as_json:
        print(to_json(record))
        if folder:
            say(f"Stored in {folder}")
    elif folder:
        # The blank line sets the page apart from the lines of progress.
        print("", terminal.render(page), "", terminal.wrap(f"Stored in {folder}"), sep="\n", flush=True)
    else:
        show_page(page)
