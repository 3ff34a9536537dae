"""The errors that users see. Each says what is wrong, where, and what to do."""

import difflib
from collections.abc import Iterable
from typing import Any


class TestbedError(Exception):
    """The base of every error that the testbed raises on purpose."""

    __test__ = False  # or pytest collects it from any test module that imports it
    exit_status = 1


class InputError(TestbedError):
    """A file, flag or setting is wrong, or beyond a limit."""

    exit_status = 2


class OptionError(InputError):
    """One option is at fault. The message names its flag, unless a caller finds that a file has set it."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{flag_of(key)}: {reason}")
        self.key, self.reason = key, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.key, self.reason)


class MachineError(TestbedError):
    """This machine cannot run the emulation."""

    exit_status = 2


class RunError(TestbedError):
    """The emulation started and then failed."""

    result: Any = None
    """The stored `Result`, if any run had finished."""


def flag_of(key: str) -> str:
    """The command line's flag for an option's key."""
    if "." in key:  # a key of one job, flow or policy, which only a sweep takes
        return f"--vary {key}"
    return "--policy" if key == "policies" else "--" + key.replace("_", "-")


def suggest(word: str, known: Iterable[str]) -> str:
    """Name the nearest known word, if one is near, and then all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(choices) or 'none'}."
