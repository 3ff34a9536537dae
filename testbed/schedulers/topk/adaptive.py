"""Also choose the ratio: explore a few from a checkpoint, and take the knee of their trade-off.

The *gain* of a ratio is the share of the gradient's squared norm that it keeps. A good ratio makes three objectives
small: the time to compress, the time to exchange, and 1 / gain.
"""

import bisect
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from testbed.core.actions import Action, Checkpoint, Compress, Compressed
from testbed.core.fields import Ratio
from testbed.core.timeline import Front, Tradeoff
from testbed.schedulers.base import Plan, PlanContext
from testbed.schedulers.topk.exchanges import Network
from testbed.schedulers.topk.flexible import (
    NOTHING,
    RESTORE,
    SAVE,
    Decision,
    Flexible,
    SwitchingPlan,
    SwitchingSettings,
)

EXPLORED = (0.1, 0.033, 0.011, 0.004, 0.001)
GAIN_MOVED = 0.1
_GRID = tuple(float(f"{0.1 * 10 ** (-step / 10):.3g}") for step in range(21))
_GAIN_STEPS = 10
_CLEARLY_NEARER = 0.9
_TINY = 1e-12


class AdaptivePlan(SwitchingPlan):
    explore_steps: int
    rest_steps: int
    gains: tuple[float, ...]


class Adaptive(Flexible):
    """Explores at the start, and again when the gain has moved. In between, it weighs the ratios at every step."""

    class Settings(SwitchingSettings):
        explore_steps: int = Field(default=10, ge=1, le=100, strict=True)
        rest_steps: int = Field(default=500, ge=2 * _GAIN_STEPS, strict=True)
        """The fewest steps between two explorations. The gain drifts for as long as the residual grows."""
        gains: Annotated[list[Ratio], Field(min_length=len(EXPLORED), max_length=len(EXPLORED))] | None = None
        """The gain at each explored ratio, where there are no gradients to measure."""

    @classmethod
    def plan(cls, context: PlanContext, settings: Any) -> Plan:
        return AdaptivePlan.sensing(
            sorted({*_GRID, *EXPLORED}, reverse=True),
            cls,
            context,
            settings,
            explore_steps=settings.explore_steps,
            rest_steps=settings.rest_steps,
            gains=settings.gains or [laplace_gain(ratio) for ratio in EXPLORED],
            least_iterations=(len(EXPLORED) + 1) * settings.explore_steps + 4,
            chosen={"explored_steps": len(EXPLORED) * settings.explore_steps},
            assumes=("the gain of each ratio is " + ("as stated" if settings.gains else "that of Laplace's law"),),
        )

    def __init__(self, plan: AdaptivePlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._steps, self._rest = plan.explore_steps, plan.rest_steps
        self._stated = dict(zip(EXPLORED, plan.gains, strict=True))
        self._coming: deque[Decision] = deque()
        self._explored: defaultdict[float, list[Compressed]] = defaultdict(list)
        self._ratio, self._decided = 0, False
        self._rested = self._rest
        self._usual_gain: float | None = None
        self._gains: deque[float] = deque(maxlen=_GAIN_STEPS)
        self._off_course = False

    def choose_ratio(self, iteration: int) -> tuple[Decision, Sequence[Action]]:
        if not self._coming and self._rested >= self._rest and (not self._explored or self._gain_moved()):
            self._explore()
        if self._coming:
            return self._coming.popleft(), ()
        self._rested += 1
        network = self.sensor.network
        notes = self._choose(network) if network and len(self._explored) == len(EXPLORED) else ()
        return Decision(ratio=self._ratio), notes

    def on_compressed(self, asked: Compress, found: Compressed) -> Iterator[Action]:
        yield from super().on_compressed(asked, found)
        decision = self.decisions[asked.iteration]
        self._off_course = bool(decision.trial) and decision.then != RESTORE
        if decision.then != NOTHING:
            yield Checkpoint(restore=decision.then == RESTORE)

    def on_exchanged(self, iteration: int, found: Compressed) -> Iterator[Action]:
        yield from super().on_exchanged(iteration, found)
        decision = self.decisions[iteration]
        if decision.trial:
            self._explored[self.ratios[decision.ratio]].append(found)
        elif decision.ratio == self._ratio and found.gain is not None:
            self._gains.append(found.gain)
            if self._usual_gain is None and len(self._gains) == _GAIN_STEPS:
                self._usual_gain = statistics.fmean(self._gains)
        if decision.then == SAVE:
            self._explored.clear()

    def on_finish(self) -> Iterator[Action]:
        if self._off_course:
            yield Checkpoint(restore=True)

    def _explore(self) -> None:
        self._coming.append(Decision(ratio=self._ratio, then=SAVE))
        for ratio in map(self.ratios.index, EXPLORED):
            self._coming += [Decision(ratio=ratio, trial=1)] * (self._steps - 1)
            self._coming.append(Decision(ratio=ratio, trial=1, then=RESTORE))
        self._rested, self._decided = 0, False

    def _gain_moved(self) -> bool:
        usual = self._usual_gain
        return usual is not None and abs(statistics.fmean(self._gains) - usual) > GAIN_MOVED * usual

    def _choose(self, network: Network) -> Sequence[Action]:
        times_s = {ratio: statistics.median(each.seconds for each in own) for ratio, own in self._explored.items()}
        gains = {
            ratio: statistics.fmean([each.gain for each in own if each.gain is not None] or [self._stated[ratio]])
            for ratio, own in self._explored.items()
        }
        points = [
            Tradeoff(
                ratio,
                between(times_s, ratio),
                min(self.sensor.modelled_s(exchange, self.keep(at), network) for exchange in self.sensor.exchanges),
                between(gains, ratio),
                on_front=False,
            )
            for at, ratio in enumerate(self.ratios)
        ]
        far = distances(points)
        knee = far.index(min(far))
        if self._decided and far[knee] >= _CLEARLY_NEARER * far[self._ratio]:
            return ()
        self._ratio, self._decided, self._usual_gain = knee, True, None
        self._gains.clear()
        return (Front(points=tuple(with_front(points)), chosen=self.ratios[knee]),)


def distances(points: Sequence[Tradeoff]) -> list[float]:
    """Each point's distance from the ideal one, which has the best of each objective. The knee is the nearest.

    Each objective counts by the logarithm of its multiple of the best. Scaled to its own range, a time that hardly
    depends on the ratio would weigh as much as one that does, and the network would never change the choice.
    """
    costs = [_objectives(point) for point in points]
    ideal = [min(column) for column in zip(*costs, strict=True)]
    return [math.hypot(*(math.log(cost / best) for cost, best in zip(own, ideal, strict=True))) for own in costs]


def with_front(points: Sequence[Tradeoff]) -> list[Tradeoff]:
    """Mark the points that no other beats in one objective without losing in another."""
    costs = [_objectives(point) for point in points]
    return [
        point._replace(on_front=not any(other != own and all(map(float.__le__, other, own)) for other in costs))
        for point, own in zip(points, costs, strict=True)
    ]


def _objectives(point: Tradeoff) -> tuple[float, float, float]:
    return max(point.compression_s, _TINY), max(point.exchange_s, _TINY), 1 / max(point.gain, _TINY)


def between(explored: Mapping[float, float], ratio: float) -> float:
    """Interpolate between the explored ratios, along straight lines on logarithmic axes."""
    ratios = sorted(explored)
    at = min(max(1, bisect.bisect_left(ratios, ratio)), len(ratios) - 1)
    low, high = ratios[at - 1], ratios[at]
    part = math.log(ratio / low) / math.log(high / low)
    return float(max(explored[low], _TINY) ** (1 - part) * max(explored[high], _TINY) ** part)


def laplace_gain(ratio: float) -> float:
    """The share of the squared norm in the top of Laplace-distributed values."""
    threshold = -math.log(ratio)
    return ratio * (threshold**2 + 2 * threshold + 2) / 2
