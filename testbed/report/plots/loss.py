"""The loss or the accuracy of real training, against steps and against time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from testbed.analysis.training import Point
from testbed.report.plots.looks import CROSS, Look, key
from testbed.report.plots.sheet import Entry, Sheet

_MARKERS = 6
_LOGARITHMIC_FROM = 30


class Training(NamedTuple):
    policy: str
    repeats: Sequence[Sequence[Point]]
    """The first is drawn in full, and the others faintly."""
    trusted: bool


def draw_training(sheet: Sheet, trainings: Sequence[Training], looks: Mapping[str, Look], label: str) -> None:
    by_step, by_time = sheet.panels(2.6, 1, 2, sharey=True)
    entries: list[Entry] = []
    for number, (name, repeats, trusted) in enumerate(trainings):
        # Lossless policies have the same loss at each step, so their markers take turns along that one line.
        every = max(1, len(repeats[0]) // _MARKERS)
        marked = slice(number * every // len(trainings), None, every)
        line = {**looks[name].line, "linewidth": 1.1} if len(repeats[0]) > 30 else looks[name].line
        marks = [looks[name].point()] if trusted else [looks[name].point(filled=False), {**CROSS, "zorder": 4}]
        for repeat, points in enumerate(repeats):
            steps, times_s, values = zip(*points, strict=True)
            for axes, xs in ((by_step, steps), (by_time, times_s)):
                axes.plot(xs, values, **{**line, "linewidth": 0.6, "alpha": 0.35} if repeat else line)
                for mark in () if repeat else marks:
                    axes.plot(xs[marked], values[marked], **mark)
        entries.append((key(line, *marks), sheet.label(name) + looks[name].remark + " (UNTRUSTED)" * (not trusted)))
    by_step.set(xlabel="Step", ylabel=label)
    drawn = [
        point.value
        for each in trainings
        for points in each.repeats
        for point in points
        if not math.isnan(point.value)
    ]
    if drawn and 0 < _LOGARITHMIC_FROM * min(drawn) < max(drawn) and "loss" in label:
        by_step.set_yscale("log")
    by_step.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    by_time.set_xlabel("Time in the scenario (s)")
    for axes in (by_step, by_time):
        axes.grid(axis="y")
    sheet.legend(entries)
