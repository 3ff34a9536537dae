"""The errors that users see. Each says what is wrong, where, and what to do."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from testbed.schema.result import Result


class TestbedError(Exception):
    """Base of every error that the testbed raises on purpose."""

    __test__ = False  # or pytest collects it from any test module that imports it
    exit_status = 1


class InputError(TestbedError):
    """A file, flag or setting is wrong, or beyond a limit."""

    exit_status = 2


class MachineError(TestbedError):
    """This machine cannot run the emulation."""

    exit_status = 2


class RunError(TestbedError):
    """The emulation started and then failed."""

    result: "Result | None" = None
    """The stored result, if any run had finished."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Name the nearest known word, if one is near, and then all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(choices) or 'none'}."
