"""DeFT: delay and merge updates, so that communication fits within compute and compute never waits.

Buckets are cut into *items*. Each pass is a knapsack, to be filled with the items that the links can carry while it
computes. The gradients under way are a *set*: once all its items are sent it is applied, and all gradients that
have added up since become the next. Planning goes on until it repeats, which gives a *cycle*.

The *guard* estimates what merging updates costs in convergence. It ignores staleness, so measure the loss as well.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import Field, JsonValue, StrictBool

from testbed.core.actions import GRADIENT, Action, Move, Slice, Transfer, Update
from testbed.core.errors import InputError
from testbed.core.fields import Size
from testbed.core.program import Phase
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import Bucket, filled, merge
from testbed.schema.costs import CostCurve
from testbed.schema.workload import GradientStatistics

SETS = ("set0", "set1")
"""These buffers take turns to hold the gradients that are being exchanged. Newer ones add up in GRADIENT."""
MOST_MERGED = 8
_MOST_BUCKETS, _MOST_ITEMS = 64, 128
_STEPS = 2**14
"""A knapsack's capacity is divided into this many steps."""
_LONGEST_SEARCH = 32
"""After this many iterations new gradients all wait, which forces the plan to repeat."""
TOLERANCE = 0.01
"""The guard passes a cycle whose `departure` is at most this."""
ENLARGEMENT = 1.1
MOST_ENLARGEMENTS = 10

Send = tuple[int, int]
"""An item, and the link that carries it."""


class Iteration(NamedTuple):
    """What one iteration sends in each pass. `forward` and `backward` are items of the set under way."""

    forward: list[Send]
    backward: list[Send]
    fresh: list[Send] | None
    """The sends of the next set, which takes all gradients since, if that set ends in this iteration."""


class Cycle(NamedTuple):
    """The iterations of a plan, up to the point where it repeats."""

    iterations: list[Iteration]
    start: int
    """The iterations from here on repeat."""

    @property
    def period(self) -> int:
        return len(self.iterations) - self.start

    @property
    def settled(self) -> int:
        """The iterations until times repeat, which is once an update of the cycle has held the compute back."""
        return 1 + next(
            at for at in range(self.start, len(self.iterations)) if self.iterations[at].fresh is not None
        )

    @property
    def merges(self) -> list[int]:
        """For each update of a period, how many iterations it holds."""
        ends = [at for at, planned in enumerate(self.iterations[self.start :]) if planned.fresh is not None]
        return [later - earlier for earlier, later in itertools.pairwise([*ends, ends[0] + self.period])]


class DeftPlan(Plan):
    items: tuple[Slice, ...]
    """The parts of the buckets, each of which is one all-reduce."""
    cycle: Cycle


class Deft(Scheduler):
    """Sends what the plan's cycle says in each pass, and applies each set of gradients once all of it is sent."""

    knows = ("layer sizes", "layer times")
    lossless = False
    with_servers = False

    class Settings(Scheduler.Settings):
        links: int = Field(default=1, ge=1, le=2, strict=True)
        bucket: Size = 25_000_000
        guard: StrictBool = True
        statistics: GradientStatistics | None = None
        """Statistics for the guard, in place of those that are measured of a real model."""

    @classmethod
    def links_to_probe(cls, settings: Settings) -> int:
        return settings.links

    @classmethod
    def needs_statistics(cls, settings: Settings) -> bool:
        return settings.guard and settings.statistics is None

    @classmethod
    def describe_change(cls, summary: Mapping[str, Any]) -> str:
        return "late updates, {updates} for every {period} iterations; guard: {guard}".format_map(summary)

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> Plan:
        if len(context.curves) < settings.links:
            raise InputError(
                "deft with links = 2 needs a second link on every worker, and these have one: "
                "use --topology dual-rail, or links = 1"
            )
        curves, workers = context.curves[: settings.links], context.workers
        buckets, items = _cut(context, curves, settings.bucket)
        times_s = [[curve.alone(stop - start) for _, start, stop in items] for curve in curves]
        # With no compute at all there would be no capacity to enlarge.
        backward_s = [max(context.slowest * bucket.backward_s, 1e-6 * sum(times_s[0])) for bucket in buckets]
        forward_s = context.slowest * sum(bucket.forward_s for bucket in buckets)
        problem = Problem(times_s, [item.bucket for item in items], forward_s, backward_s)
        statistics = (settings.statistics or context.statistics) if settings.guard else None
        cycle, chosen = _solve(problem, statistics, len(workers))
        if statistics is None:
            chosen["guard"] = "no statistics" if settings.guard else "off"
        caution = (
            f"deft's convergence guard failed: with {len(cycle.merges)} updates in {cycle.period} steps, "
            "expect the loss to fall more slowly than under DDP."
        )
        return DeftPlan.of(
            cls,
            context,
            buckets=buckets,
            lanes=(workers,) * settings.links,
            rails={lane: curve.rail for lane, curve in enumerate(curves) if lane},
            buffers=(GRADIENT, *SETS),
            chosen=chosen,
            items=items,
            cycle=cycle,
            lead_in=cycle.settled,
            period=cycle.period,
            cautions=[caution] if chosen["guard"] == "failed" else [],
        )

    def __init__(self, plan: DeftPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._items, self._cycle = plan.items, plan.cycle
        self._at = 0
        self._current: _Set | None = None
        self._ending: _Set | None = None
        self._future: list[int] = []
        self._sets = 0
        self._last: dict[int, str] = {}

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterator[Action]:
        planned = self._cycle.iterations[self._at]
        yield from self._send(planned.forward if phase == "forward" else planned.backward)
        if phase == "backward":
            self._future.append(iteration)
            if planned.fresh is not None:
                self._open()

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        if (fresh := self._cycle.iterations[self._at].fresh) is not None:
            yield from self._move(bucket, [send for send in fresh if self._items[send[0]].bucket == bucket])

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "backward":
            yield from self._apply()
            self._at = self._at + 1 if self._at + 1 < len(self._cycle.iterations) else self._cycle.start

    def on_transfer_done(self, transfer: Transfer) -> tuple[Action, ...]:
        if self._last.get(transfer.lane) == transfer.name:
            del self._last[transfer.lane]
        return ()

    def on_finish(self) -> Iterator[Action]:
        """Send and apply both sets. If training goes on, the cycle begins again."""
        if self._current:
            yield from self._send([(item, 0) for item in sorted(self._current.unsent)])
        self._open()
        yield from self._apply()
        if self._current and self._current.iterations:
            for bucket in reversed(range(len(self.buckets))):
                yield from self._move(bucket, [])
            yield from self._send((item, 0) for item in range(len(self._items)))
            self._ending = self._current
            yield from self._apply()
        self._current, self._at = None, 0

    def _open(self) -> None:
        self._ending, self._current = self._current, _Set(self._sets, self._future, len(self._items))
        self._sets, self._future = self._sets + 1, []

    def _move(self, bucket: int, sends: Iterable[Send]) -> Iterator[Action]:
        assert self._current is not None
        yield Move(f"set{self._current.number}/{bucket}/move", (bucket,), GRADIENT, self._current.buffer)
        yield from self._send(sends)

    def _send(self, sends: Iterable[Send]) -> Iterator[Action]:
        """Send these items one at a time on each link, as the knapsacks count them."""
        kind = self.planned.algorithm
        for item, lane in sends:
            own = self._current
            assert own is not None
            name, after = f"set{own.number}/{item}", (self._last[lane],) if lane in self._last else ()
            self._last[lane] = own.last[lane] = name
            own.unsent.remove(item)
            yield Transfer(name, kind, self.lanes[lane], lane, (self._items[item],), after, own.buffer)

    def _apply(self) -> Iterator[Action]:
        own, self._ending = self._ending, None
        if own:
            buckets, after = tuple(range(len(self.buckets))), tuple(own.last.values())
            yield Update(f"set{own.number}/update", buckets, own.iterations, after, own.buffer)


class _Set:
    """The summed gradients of some iterations, on their way."""

    def __init__(self, number: int, iterations: Iterable[int], items: int) -> None:
        self.number, self.buffer, self.iterations = number, SETS[number % 2], tuple(iterations)
        self.unsent = set(range(items))
        self.last: dict[int, str] = {}


def _cut(
    context: PlanContext, curves: Sequence[CostCurve], bucket_bytes: int
) -> tuple[tuple[Bucket, ...], list[Slice]]:
    """The buckets, and their equal parts that fit the smallest knapsack."""
    layers, total = context.layers, context.bytes
    passes_ms = (sum(layer.forward_ms for layer in layers), sum(layer.backward_ms for layer in layers))
    smallest_s = context.slowest * min(filter(None, passes_ms), default=0.0) / 1000
    size = max(bucket_bytes, total / _MOST_BUCKETS)
    # Below this, a part would be mostly start-up, and splitting would only add to the time.
    least = max(total / _MOST_ITEMS, curves[0].startup_s / curves[0].seconds_per_byte)
    while size > least and any(curve.alone(size) > smallest_s for curve in curves):
        size *= 0.9
    buckets = merge(layers, filled(layers, math.ceil(max(size, total / _MOST_BUCKETS))))
    items = []
    for index, bucket in enumerate(buckets):
        fits = all(curve.alone(bucket.bytes) <= smallest_s for curve in curves)
        parts = 1 if fits and bucket.bytes < 2 * size else math.ceil(bucket.bytes / max(size, 4))
        items += [Slice(index, bucket.bytes * at // parts, bucket.bytes * (at + 1) // parts) for at in range(parts)]
    return buckets, items


@dataclass(frozen=True)
class Problem:
    """The times from which a cycle is planned."""

    times_s: Sequence[Sequence[float]]
    """For each link, the time of each item."""
    buckets: Sequence[int]
    """The bucket of each item, in rising order."""
    forward_s: float
    backward_s: Sequence[float]
    """The backward time of each bucket."""

    def solve(self, enlarged: float = 1.0) -> Cycle:
        """Plan iterations until one repeats, with knapsacks `enlarged` times as long as the passes."""
        links, everything = len(self.times_s), range(len(self.buckets))
        iterations: list[Iteration] = []
        seen: dict[tuple[int, ...], int] = {}
        current: tuple[int, ...] = ()
        while current not in seen:
            seen[current] = len(iterations)
            forward = fill_links(current, self.times_s, [enlarged * self.forward_s] * links)
            current = _without(current, forward)
            backward = fill_links(current, self.times_s, [enlarged * sum(self.backward_s)] * links)
            if current and not forward and not backward:
                backward = [(current[0], 0)]
            current, fresh = _without(current, backward), None
            if not current:
                fresh = self._fresh(backward, enlarged) if len(iterations) < _LONGEST_SEARCH else []
                current = _without(everything, fresh)
            iterations.append(Iteration(forward, backward, fresh))
        return Cycle(iterations, seen[current])

    def _fresh(self, older: Sequence[Send], enlarged: float) -> list[Send]:
        """The new gradients that fit beside the older ones. The first bucket, which is ready last, always waits.

        The buckets up to `top` can use only the part of the backward pass that follows it.
        """
        left_s = [
            enlarged * sum(self.backward_s) - sum(times_s[item] for item, own in older if own == link)
            for link, times_s in enumerate(self.times_s)
        ]
        choices: list[list[Send]] = [[]]
        for top in reversed(range(1, len(self.backward_s))):
            items = [item for item, bucket in enumerate(self.buckets) if 1 <= bucket <= top][::-1]
            after_s = enlarged * sum(self.backward_s[:top])
            choices.append(fill_links(items, self.times_s, [min(seconds, after_s) for seconds in left_s]))
        return max(choices, key=lambda sends: sum(self.times_s[0][item] for item, _ in sends))


def _solve(
    problem: Problem, statistics: GradientStatistics | None, workers: int
) -> tuple[Cycle, dict[str, JsonValue]]:
    """Enlarge the knapsacks until updates merge few enough iterations, and then until the guard passes."""
    compute_s = problem.forward_s + sum(problem.backward_s)
    links_s = 1 / sum(1 / sum(times_s) for times_s in problem.times_s)
    enlarged = max(1.0, links_s / compute_s / MOST_MERGED)
    while max((cycle := problem.solve(enlarged)).merges) > MOST_MERGED:
        enlarged *= 1.25
    chosen: dict[str, JsonValue] = {}
    if statistics:
        for _ in range(MOST_ENLARGEMENTS):
            if departure(cycle.merges, statistics, workers) <= TOLERANCE:
                break
            enlarged *= ENLARGEMENT
            cycle = problem.solve(enlarged)
        departed = departure(cycle.merges, statistics, workers)
        chosen = {"guard": "passed" if departed <= TOLERANCE else "failed", "guard_departure": departed}
    return cycle, {
        "coverage_rate": sum(problem.times_s[0]) / compute_s,
        "period": cycle.period,
        "updates": len(cycle.merges),
        "capacity": enlarged,
        **chosen,
    }


def fill_links(
    items: Sequence[int], times_s: Sequence[Sequence[float]], capacities_s: Sequence[float]
) -> list[Send]:
    """Fill a knapsack for each link. A later one takes from what the earlier ones leave."""
    sends: list[Send] = []
    for link, capacity_s in enumerate(capacities_s):
        chosen = fill(items, times_s[link], capacity_s)
        sends += [(item, link) for item in chosen]
        items = [item for item in items if item not in chosen]
    return sends


def fill(items: Sequence[int], times_s: Sequence[float], capacity_s: float) -> list[int]:
    """The items with the largest total time that fits, and at a tie the earlier ones.

    Bit n of `sums` tells whether some add up to n steps.
    """
    fitting = [item for item in items if times_s[item] <= capacity_s]
    if sum(times_s[item] for item in fitting) <= capacity_s:
        return fitting
    weights = [max(1, round(times_s[item] / capacity_s * _STEPS)) for item in fitting]
    sums, within = [1], (2 << _STEPS) - 1
    for weight in weights:
        sums.append((sums[-1] | sums[-1] << weight) & within)
    total, chosen = sums[-1].bit_length() - 1, []
    for at in reversed(range(len(fitting))):
        if not sums[at] >> total & 1:
            chosen.append(fitting[at])
            total -= weights[at]
    return chosen[::-1]


def _without(items: Sequence[int], sends: Sequence[Send]) -> tuple[int, ...]:
    return tuple(sorted(set(items) - {item for item, _ in sends}))


def departure(merges: Sequence[int], seen: GradientStatistics, workers: int) -> float:
    """How far the loss after one period lies from that after as many plain steps, as a share of the latter."""
    merged = plain = seen.loss
    for count in merges:
        merged = next_loss(merged, seen, count * workers)
        for _ in range(count):
            plain = next_loss(plain, seen, workers)
    return abs(merged - plain) / max(plain, 1e-12 * seen.loss)


def next_loss(loss: float, seen: GradientStatistics, batches: float) -> float:
    """The expected loss after one step on this many batches: the mean of a normal law, folded at zero."""
    drift = loss - seen.learning_rate * seen.mean
    spread = seen.learning_rate * seen.deviation / math.sqrt(batches)
    if not spread:
        return abs(drift)
    z = drift / spread
    return drift * math.erf(z / math.sqrt(2)) + spread * math.sqrt(2 / math.pi) * math.exp(-z * z / 2)
