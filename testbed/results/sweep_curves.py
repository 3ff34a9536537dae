"""Where straight lines between predictions would misdraw a speed-up, and so more predictions are needed."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

WIDEST_GAP = 2.1
"""Between ratios that are further apart than this factor, a whole peak can hide."""
_NARROWEST_GAP = 1.04
_STRAIGHT = 0.01
"""A line is straight enough if it misses a speed-up by less than this part of it."""


def is_coarse(ratios: Sequence[float]) -> bool:
    return any(high > WIDEST_GAP * low for low, high in itertools.pairwise(ratios))


def gaps_to_fill(
    ratios: Sequence[float], times_ms: Sequence[Mapping[str, float]], bases: Iterable[str | None]
) -> list[int]:
    """The gaps that are wide or lie beside a bend, the worst first, each by the position of its lower end.

    The ratios rise, and each has every policy's time. Speed-ups are counted from `bases`.
    """
    lines = [[each[base] / each[name] for each in times_ms] for base in bases if base for name in times_ms[0]]
    bends = [0.0] * len(ratios)
    for at in range(1, len(ratios) - 1):
        if span := math.log(ratios[at + 1] / ratios[at - 1]):
            part = math.log(ratios[at] / ratios[at - 1]) / span
            misses = (((1 - part) * line[at - 1] + part * line[at + 1]) / line[at] - 1 for line in lines)
            bends[at] = max(map(abs, misses), default=0.0)
    needs = {}
    for at, (low, high) in enumerate(itertools.pairwise(ratios)):
        wide, bend = high > WIDEST_GAP * low, max(bends[at], bends[at + 1])
        if wide or (bend > _STRAIGHT and high > _NARROWEST_GAP * low):
            needs[at] = wide, high / low if wide else bend
    return sorted(needs, key=needs.__getitem__, reverse=True)
