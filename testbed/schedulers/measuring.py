"""Two schedulers that train nothing, and only have the network timed.

`Bench` runs one collective in each iteration, for `testbed bench`. `Probe` runs all-reduces of several sizes, alone
and two at once, which give the cost curves that other schedulers plan from.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import AfterValidator

from testbed.collectives import ALGORITHMS, ALL_REDUCES, algorithm_of
from testbed.core.actions import Action, Transfer, Update
from testbed.core.errors import suggest
from testbed.core.program import Phase
from testbed.core.timeline import Timeline
from testbed.schedulers.base import Plan, PlanContext, Scheduler, reference_to
from testbed.schedulers.buckets import Bucket
from testbed.schema.costs import CostCurve
from testbed.schema.scenario import Choice, Policy

BENCH = "bench"
"""The name under which a policy stores the scheduler `Bench`."""
BENCH_COLLECTIVES = tuple(
    kind
    for kind, algorithm in ALGORITHMS.items()
    if not (algorithm.point_to_point or algorithm.uneven) and algorithm.result(0, 2) and algorithm.result(1, 2)
    if kind not in ALL_REDUCES
)
"""The kinds that all workers can run together given only a size, and that leave each of them a result to check.

"all-reduce" stands for whichever one the job has as its algorithm.
"""
PASSES = 3
"""How often a probe times each size."""
_SYNC_BYTES = 64


def _known_collective(kind: str) -> str:
    if kind not in BENCH_COLLECTIVES:
        raise ValueError(f"unknown name {kind!r}. {suggest(kind, BENCH_COLLECTIVES)}")
    return kind


BenchCollective = Annotated[str, AfterValidator(_known_collective)]


def bench_policy(name: str, **settings: str) -> Policy:
    """A policy that runs `Bench` with these settings, over FIFO queues."""
    scheduler = Choice(name=BENCH, settings={**settings})
    return Policy(name=name, role="baseline", scheduler=scheduler, queue=Choice(name="fifo"))


class BenchPlan(Plan):
    collective: str


class Bench(Scheduler):
    """Each part of the collective is a bucket, so that replay checks it as it does any gradient."""

    # A split model sends its own traffic under this scheduler, whatever its strategy.
    in_stages = True
    sharding = "blocking"

    class Settings(Scheduler.Settings):
        collective: BenchCollective = "all-reduce"
        traffic: str | None = None
        """The traffic of a split model to time instead, which its own program then sends."""

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> BenchPlan:
        kind = context.algorithm if settings.collective == "all-reduce" else settings.collective
        algorithm = algorithm_of(kind)
        parts = algorithm.parts(len(context.roles))
        size = math.ceil(sum(layer.bytes for layer in context.layers) / parts)
        buckets = (Bucket(layers=1, bytes=size, forward_s=0, backward_s=0),) * parts
        # A root starts its next broadcast while the tree still forwards the last, as it does in nccl-tests.
        lead_in = 2 if algorithm.runs_ahead else 0
        return BenchPlan.of(cls, context, buckets=buckets, collective=kind, lead_in=lead_in)

    def __init__(self, plan: BenchPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._collective = plan.collective
        result = algorithm_of(self._collective).result(rank, len(plan.roles))
        self._summed = {part: tuple(member for member, _ in terms) for part, terms in result.items()}

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "backward":
            name, buckets = str(iteration), range(len(self.buckets))
            slices = tuple(piece for bucket in buckets for piece in self.whole(bucket))
            yield Transfer(name, self._collective, self.lanes[0], 0, slices)
            for bucket in buckets:
                of = self._summed.get(bucket)
                yield Update(f"{name}/{bucket}/update", (bucket,), (iteration,), (name,), of=of)


class ProbePlan(Plan):
    """The probe's plan: a tiny bucket, and for each rail and size one to send alone and two to send at once."""

    sizes: tuple[int, ...]
    probed_rails: tuple[int, ...]


class Probe(Scheduler):
    """Each rail has two lanes. A tiny all-reduce comes first, so that the ranks begin together."""

    @classmethod
    def of(
        cls, workers: int, sizes: Sequence[int], rails: Sequence[int], algorithm: str = "all-reduce"
    ) -> ProbePlan:
        sent = [_SYNC_BYTES, *(size for _ in rails for size in sizes for _ in range(3))]
        return ProbePlan(
            scheduler=reference_to(cls),
            roles=("worker",) * workers,
            buckets=tuple(Bucket(layers=1, bytes=size, forward_s=0, backward_s=0) for size in sent),
            lanes=(tuple(range(workers)),) * (2 * len(rails)),
            rails={lane: rails[lane // 2] for lane in range(2, 2 * len(rails))},
            algorithm=algorithm,
            sizes=tuple(sizes),
            probed_rails=tuple(rails),
        )

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "forward":
            return
        previous: list[Transfer] = [self.all_reduce(iteration, 0)]
        yield from previous
        for first in range(1, len(self.buckets), 3):
            lane = 2 * ((first - 1) * (len(self.lanes) // 2) // (len(self.buckets) - 1))
            for together in ((first,), (first + 1, first + 2)):
                after = tuple(transfer.name for transfer in previous)
                previous = [self.all_reduce(iteration, each, lane + at, after) for at, each in enumerate(together)]
                yield from previous
        yield self.update(iteration, range(len(self.buckets)), tuple(transfer.name for transfer in previous))


def fit_curves(plan: ProbePlan, timeline: Timeline) -> tuple[CostCurve, ...]:
    """The curves that a probe measured. Each time is the best of its passes, as a busy machine only adds to it."""
    spans = {span.name: span for span in timeline.transfers}
    passes = {name.partition("/")[0] for name in spans}

    def best_s(*buckets: int) -> float:
        tries = ([spans[f"{iteration}/{bucket}"] for bucket in buckets] for iteration in passes)
        return min(max(span.end_s for span in sent) - min(span.start_s for span in sent) for sent in tries)

    curves, each_rail = [], 3 * len(plan.sizes)
    for number, rail in enumerate(plan.probed_rails):
        firsts = range(1 + number * each_rail, 1 + (number + 1) * each_rail, 3)
        alone_s, pair_s = tuple(map(best_s, firsts)), tuple(best_s(first + 1, first + 2) for first in firsts)
        curves.append(CostCurve(rail=rail, bytes=plan.sizes, alone_s=alone_s, pair_s=pair_s))
    return tuple(curves)
