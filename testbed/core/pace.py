"""How much faster or slower than its layers say each worker computes."""

import math
import random

from testbed.core.record import Record


class Pace(Record):
    """A job's random jitter and its straggler. The draws depend on the seed alone."""

    jitter: float = 0.0
    """The standard deviation of each pass's time, as a share of its mean."""
    straggler: float = 1.0
    """The last worker computes this many times as long as the others."""
    seed: str = ""

    def factor(self, worker: int, workers: int, iteration: int, phase: str) -> float:
        """The factor on a whole pass's time, so the same whatever buckets a policy cuts. The jitter's mean is 1."""
        steady = self.straggler if worker == workers - 1 else 1.0
        if not self.jitter:
            return steady
        variance = math.log1p(self.jitter**2)
        dice = random.Random(f"{self.seed}/{worker}/{iteration}/{phase}")
        return steady * dice.lognormvariate(-variance / 2, math.sqrt(variance))


EVEN = Pace()
