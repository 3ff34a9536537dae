"""Workers that do not compute alike."""

import math
import random

from testbed.core.record import Record


class Pace(Record):
    jitter: float = 0.0
    """The standard deviation of each pass's time, as a share of its mean."""
    straggler: float = 1.0
    """The last worker computes this many times as long."""
    seed: str = ""

    def factor(self, worker: int, workers: int, iteration: int, phase: str) -> float:
        """One for the whole pass, so that it is the same whatever buckets a policy cuts. Its mean jitter is 1."""
        steady = self.straggler if worker == workers - 1 else 1.0
        if not self.jitter:
            return steady
        variance = math.log1p(self.jitter**2)
        dice = random.Random(f"{self.seed}/{worker}/{iteration}/{phase}")
        return steady * dice.lognormvariate(-variance / 2, math.sqrt(variance))


EVEN = Pace()
