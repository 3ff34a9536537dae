"""Scaling: how the scenario's time and bytes map to the emulation's."""

from testbed.spec.base import Record

VALUE_BYTES = 4


class Scaling(Record):
    slow: float = 1.0
    """Compute times are multiplied by this, and rates and results divided."""
    thin: float = 1.0
    """Bytes, rates and buffers are divided by this."""

    def rate_bps(self, scenario_bps: float) -> float:
        return scenario_bps / (self.slow * self.thin)

    def __str__(self) -> str:
        return f"--slow {self.slow:g} --thin {self.thin:g}"


def thinned_values(size: int, thin: float) -> int:
    """How many float32 values stand for this many bytes of the scenario."""
    return max(1, round(size / VALUE_BYTES / thin))
