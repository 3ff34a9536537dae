"""Tell whoever listens what a long prediction is doing.

A caller listens with `reporting`, the layers in between name their work with `doing`, and the simulator calls
`tick`. They meet in a context variable, so none of them passes anything on, and each thread has its own listener.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from testbed.core.units import format_duration

Say = Callable[[str], None]
"""A function that takes one line of progress for the user."""

QUIET_S = 2.0
"""A prediction that ends within this time says nothing."""
_LONGEST_SILENCE_S = 10.0
_BREAK_S = 1.0
"""Work that follows a longer break belongs to another prediction."""


@dataclass
class _Listener:
    say: Say
    tasks: list[str] = field(default_factory=list)
    began_s: float = 0.0
    due_s: float = 0.0
    ended_s: float = -math.inf


_LISTENER: ContextVar[_Listener | None] = ContextVar("listener", default=None)
if hasattr(os, "register_at_fork"):  # the workers of a sweep would all talk at once
    os.register_at_fork(after_in_child=lambda: _LISTENER.set(None))


class Notice(str):
    """A line that explains a wait or a change of course. It is passed on even where other progress is hidden."""


@contextmanager
def reporting(say: Say | None) -> Iterator[None]:
    """Give `say` the progress of the predictions that are made inside. With None, the listener stays as it is."""
    token = _LISTENER.set(_Listener(say) if say else _LISTENER.get())
    try:
        yield
    finally:
        _LISTENER.reset(token)


@contextmanager
def doing(task: str) -> Iterator[None]:
    """Name a part of a prediction. A line of progress lists all the parts that are open."""
    if not (listener := _LISTENER.get()):
        yield
        return
    if not listener.tasks and (now_s := time.monotonic()) > listener.ended_s + _BREAK_S:
        listener.began_s, listener.due_s = now_s, now_s + QUIET_S
    listener.tasks.append(task)
    try:
        tick()
        yield
    finally:
        listener.tasks.pop()
        listener.ended_s = time.monotonic()


def tick(detail: str = "") -> None:
    """Say a line if one is due."""
    listener, now_s = _LISTENER.get(), time.monotonic()
    if listener and listener.tasks and now_s >= listener.due_s:
        spent_s = now_s - listener.began_s
        listener.due_s = now_s + min(spent_s, _LONGEST_SILENCE_S)
        tasks = ", ".join(filter(None, (*listener.tasks, detail)))
        listener.say(f"Simulating for {format_duration(round(spent_s))}: {tasks}.")
