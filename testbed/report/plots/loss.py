"""The loss of real training, against steps and against time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from testbed.report.plots.looks import CROSS, Look, key
from testbed.report.plots.sheet import Entry, Sheet

_MARKERS = 6


class Training(NamedTuple):
    policy: str
    losses: Sequence[float]
    """Before the first step, and after each."""
    at_s: Sequence[float]
    trusted: bool


def draw_loss(sheet: Sheet, trainings: Sequence[Training], looks: Mapping[str, Look]) -> None:
    by_step, by_time = sheet.panels(2.6, 1, 2, sharey=True)
    entries: list[Entry] = []
    for number, (name, losses, at_s, trusted) in enumerate(trainings):
        # Lossless policies have the same loss at each step, so their markers take turns along that one line.
        every = max(1, len(losses) // _MARKERS)
        marked = slice(number * every // len(trainings), None, every)
        marks = [looks[name].point()] if trusted else [looks[name].point(filled=False), {**CROSS, "zorder": 4}]
        for axes, xs in ((by_step, range(len(losses))), (by_time, at_s)):
            if len(xs) == len(losses):
                axes.plot(xs, losses, **looks[name].line)
                for mark in marks:
                    axes.plot(xs[marked], losses[marked], **mark)
        entries.append(
            (key(looks[name].line, *marks), sheet.label(name) + looks[name].remark + " (UNTRUSTED)" * (not trusted))
        )
    by_step.set(xlabel="Step", ylabel="Training loss")
    by_step.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    by_time.set_xlabel("Time in the scenario (s)")
    for axes in (by_step, by_time):
        axes.grid(axis="y")
    sheet.legend(entries)
