"""Speed-ups against the ratio of compute to communication: the numbers behind the gain figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from testbed.analysis.sweep.gains import is_coarse
from testbed.schema.result import Interval
from testbed.schema.sweep import Curve


class Sample(NamedTuple):
    """One measured comparison."""

    ratio: float
    times: Mapping[str, Interval]
    trusted: frozenset[str]


class Dot(NamedTuple):
    ratio: float
    speedup: float
    low: float
    high: float
    """From the opposite ends of both times' intervals. Without those, both equal the speed-up."""
    trusted: bool


@dataclass(frozen=True, kw_only=True)
class Trend:
    """Of one panel."""

    title: str = ""
    variant: str = ""
    curve: Curve
    samples: Sequence[Sample]
    over: str
    """The policy that speed-ups are counted from."""
    serial: str | None
    servers: bool
    bounded: bool = True
    """False if the closed forms do not bind a measurement."""
    own_ratio: float | None = None
    """That of a single comparison."""

    @property
    def policies(self) -> list[str]:
        return [name for name in self.curve.predicted_ms if name not in (self.over, self.serial)]

    @property
    def joined(self) -> bool:
        """Whether its predictions lie close enough together for lines to join them."""
        return len(self.curve.ratios) > 1 and not is_coarse(self.curve.ratios)

    @property
    def limit(self) -> int | None:
        """The most that any workload can gain over serial, at any ratio."""
        return None if self.over != self.serial else 3 if self.servers else 2

    @property
    def bound(self) -> list[float]:
        """The most that this workload can gain."""
        return self._speedups(self.curve.optimal_by_layer_ms) if self.bounded else []

    def predicted(self, policy: str) -> list[float]:
        return self._speedups(self.curve.predicted_ms[policy])

    def measured(self, policy: str) -> list[Dot]:
        """A speed-up is only as trusted as both of its times."""
        dots = []
        for ratio, times, trusted in self.samples:
            if (own := times.get(policy)) and (over := times.get(self.over)):
                low = high = speedup = over.median / own.median
                if own.low and own.high and over.low is not None and over.high:
                    low, high = over.low / own.high, over.high / own.low
                dots.append(Dot(ratio, speedup, low, high, {policy, self.over} <= trusted))
        return dots

    def _speedups(self, times_ms: Sequence[float]) -> list[float]:
        return [over / own for over, own in zip(self.curve.predicted_ms[self.over], times_ms, strict=True)]
