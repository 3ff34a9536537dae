"""The command line that led to a measurement, for its result."""

import os
from collections.abc import Sequence
from contextvars import ContextVar

ARGUMENTS: ContextVar[tuple[str, ...]] = ContextVar("arguments", default=())
"""Empty for a call from Python."""


def remember(arguments: Sequence[str]) -> None:
    ARGUMENTS.set(tuple(os.fsencode(word).decode(errors="replace") for word in arguments))
