"""What one collective costs, and the factor of its bus bandwidth as nccl-tests defines it."""

import bisect
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from testbed.spec.base import Record
from testbed.spec.units import format_rate, format_size

Collective = Literal["all-reduce", "all-gather", "broadcast"]
Point = tuple[int, float]
"""A size in bytes, and the seconds that one collective of that size took."""


class Costs(Record):
    """The time of one collective of M bytes. For all-gather, M is the result.

    It is read off the measured `curve`. Where there is none, it is the fit, latency_s + seconds_per_byte × M.
    """

    collective: Collective
    workers: int = Field(ge=1)
    latency_s: float = Field(ge=0)
    seconds_per_byte: float = Field(gt=0)
    sizes: int
    """How many points were fitted."""
    worst_error: float = Field(ge=0)
    """The fit's largest miss, as a fraction of the measured time."""
    source: str
    curve: tuple[Point, ...] = ()
    """One point for each measured size, from the smallest."""

    def alone_s(self, size: float) -> float:
        """Straight between the measured sizes. Beyond the largest, the last slope goes on."""
        if not self.curve:
            return self.latency_s + self.seconds_per_byte * size
        at = bisect.bisect_left(self.curve, size, key=lambda point: point[0])
        if at == len(self.curve):
            return self.curve[-1][1] + (size - self.curve[-1][0]) * self._beyond_s_per_byte
        (low, low_s), (high, high_s) = self.curve[at - 1] if at else (0, self.startup_s), self.curve[at]
        return low_s + (high_s - low_s) * (size - low) / (high - low)

    def unmeasured(self, size: float) -> str | None:
        """A warning, if this size is beyond the curve."""
        if not self.curve or size <= self.curve[-1][0]:
            return None
        return (
            f"{self.source} ends at {format_size(self.curve[-1][0])}, so the times of larger collectives were not "
            f"measured: they extend its last slope, {format_rate(float(f'{8 / self._beyond_s_per_byte:.3g}'))}"
        )

    @property
    def startup_s(self) -> float:
        """The part of every collective's time that leaves the links to others."""
        return min([self.latency_s, *(seconds for _, seconds in self.curve)])

    @property
    def best_s_per_byte(self) -> float:
        """No number of collectives at once moves bytes faster than this."""
        if not self.curve:
            return self.seconds_per_byte
        return min(self._beyond_s_per_byte, *(seconds / size for size, seconds in self.curve))

    @property
    def _beyond_s_per_byte(self) -> float:
        """If the times end level or falling, the speed of the largest size stands in for their slope."""
        size, seconds = self.curve[-1]
        return slope if (slope := last_slope(self.curve)) > 0 else seconds / size


def last_slope(curve: Sequence[Point]) -> float:
    """Seconds per byte at the end of a curve, over at least a doubling of the size, since times are noisy."""
    size, seconds = curve[-1]
    before, before_s = curve[max(0, bisect.bisect_right(curve, size / 2, key=lambda point: point[0]) - 1)]
    return (seconds - before_s) / (size - before)


def bus_factor(collective: Collective, workers: int) -> float:
    """The bytes that the busiest link must carry for each byte of the collective's size."""
    others = (workers - 1) / workers
    return {"all-reduce": 2 * others, "all-gather": others, "broadcast": 1.0}[collective]
