"""What collectives cost on one network, by their size.

`Costs` holds the times of one collective, from `testbed bench` or a user's file, and stands in for the links in the
simulator. `CostCurve` holds the times of all-reduces alone and two at once, which schedulers plan from.
"""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import Self

from pydantic import Field

from testbed.core.record import Record
from testbed.core.units import format_rate, format_size

Point = tuple[int, float]
"""A size in bytes, and the seconds that one collective of that size took."""


class Costs(Record):
    """The time of one collective of M bytes. For all-gather, M is the result.

    It is read off the measured `curve`. Where there is none, it is the fit, latency_s + seconds_per_byte × M.
    """

    collective: str
    """The name of its algorithm."""
    workers: int = Field(ge=1)
    latency_s: float = Field(ge=0)
    seconds_per_byte: float = Field(gt=0)
    sizes: int
    """How many points were fitted."""
    worst_error: float = Field(ge=0)
    """The fit's largest miss, as a fraction of the measured time."""
    source: str
    curve: tuple[Point, ...] = ()
    """The curve has one point for each measured size, from the smallest."""

    def alone_s(self, size: float) -> float:
        """Interpolate between the measured sizes. Beyond the largest, the last slope goes on."""
        if not self.curve:
            return self.latency_s + self.seconds_per_byte * size
        at = bisect.bisect_left(self.curve, size, key=lambda point: point[0])
        if at == len(self.curve):
            return self.curve[-1][1] + (size - self.curve[-1][0]) * self._beyond_s_per_byte
        (low, low_s), (high, high_s) = self.curve[at - 1] if at else (0, self.startup_s), self.curve[at]
        return low_s + (high_s - low_s) * (size - low) / (high - low)

    def scaled(self, share: float) -> Self:
        """The costs of something that takes this share of the time."""
        times = {"latency_s": share * self.latency_s, "seconds_per_byte": share * self.seconds_per_byte}
        return self.model_copy(update={**times, "curve": tuple((size, share * s) for size, s in self.curve)})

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
    """The seconds per byte at the end of a curve, over at least a doubling of the size, since times are noisy."""
    size, seconds = curve[-1]
    before, before_s = curve[max(0, bisect.bisect_right(curve, size / 2, key=lambda point: point[0]) - 1)]
    return (seconds - before_s) / (size - before)


FITTED_BYTES = (2**15, 2**18, 2**20, 2**21)
"""The sizes over which the authors of MG-WFBP fit a start-up time."""


def probe_sizes(workload_bytes: int) -> tuple[int, ...]:
    """The sizes to time: smaller ones for a small model, and one large enough to show the link's full speed."""
    top = min(FITTED_BYTES[-1], max(2**14, workload_bytes // 4))
    return (
        *(size * top // FITTED_BYTES[-1] for size in FITTED_BYTES),
        min(max(2 * top, workload_bytes // 16), 2**26),
    )


class CostCurve(Record):
    """The times of all-reduces on one rail, with straight lines between its sizes and beyond them.

    One line would not do, as gloo's costs bend where its window stops being the limit.
    """

    rail: int = 0
    bytes: tuple[int, ...]
    alone_s: tuple[float, ...]
    pair_s: tuple[float, ...]
    """The time until both of two simultaneous all-reduces of this size have ended."""

    @classmethod
    def linear(cls, startup_s: float, seconds_per_byte: float, contention: float = 2.0) -> Self:
        return cls(
            bytes=FITTED_BYTES,
            alone_s=tuple(startup_s + seconds_per_byte * size for size in FITTED_BYTES),
            pair_s=tuple(startup_s + contention * seconds_per_byte * size for size in FITTED_BYTES),
        )

    def alone(self, size: float) -> float:
        return _along(self.bytes, self.alone_s, size)

    def pair(self, size: float) -> float:
        return _along(self.bytes, self.pair_s, size)

    @property
    def startup_s(self) -> float:
        """The start-up time a of the line a + bM through the small sizes, by least squares."""
        count = bisect.bisect_right(self.bytes, FITTED_BYTES[-1])
        line = statistics.linear_regression(self.bytes[:count], self.alone_s[:count])
        return min(max(0.0, line.intercept), self.alone(self.bytes[0]))

    @property
    def seconds_per_byte(self) -> float:
        """The cost of a byte on a full link, from the best speed that was seen."""
        return min(self.alone_s[-1], self.pair_s[-1] / 2) / self.bytes[-1]

    def contention(self, size: float) -> float:
        """The factor in a + factor × bM for two at once. It is 2 on a full link."""
        startup_s = self.startup_s
        return (self.pair(size) - startup_s) / max(self.alone(size) - startup_s, size * self.seconds_per_byte / 2)


def _along(sizes: Sequence[int], times_s: Sequence[float], size: float) -> float:
    rising_s = list(itertools.accumulate(times_s, max))
    at = min(max(1, bisect.bisect_left(sizes, size)), len(sizes) - 1)
    slope = (rising_s[at] - rising_s[at - 1]) / (sizes[at] - sizes[at - 1])
    if size > sizes[-1] and not slope:  # noise hid the bytes' cost
        slope = rising_s[-1] / sizes[-1]
    return max(0.0, rising_s[at] + slope * (size - sizes[at]))
