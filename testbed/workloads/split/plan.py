"""The plan of a split model: lanes for its own traffic, and an ordinary scheduler for each stage's gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Self

from testbed.collectives import algorithm_of
from testbed.core.actions import GRADIENT, Action, Dependent, Transfer
from testbed.core.pace import EVEN, Pace
from testbed.core.program import NO_BUCKET, Phase, Step
from testbed.core.timeline import TransferSpan
from testbed.schedulers.base import Plan, Scheduler, reference_to
from testbed.workloads.split.layout import Layout, RankLayout
from testbed.workloads.split.program import Stage, TimedTraffic


class SplitPlan(Plan):
    """A plan whose ranks run the program of a pipeline's stage. Its buckets are those of the first stage."""

    layout: Layout

    @classmethod
    def following(cls, layout: Layout) -> Self:
        first = layout.stages[0]
        return cls(
            scheduler=reference_to(Staged),
            roles=("worker",) * layout.parallel.ranks,
            buckets=first.buckets,
            lanes=tuple(members for _, members in layout.lanes),
            chosen=first.chosen,
            # A stage sends its next message while the later ones still receive the last.
            lead_in=int(layout.bench == "pp") or max(stage.lead_in for stage in layout.stages),
            layout=layout,
        )

    @property
    def data_lanes(self) -> int:
        return max(sum(rank in lane for lane in self.lanes) for rank in self.workers)

    @property
    def small_collectives(self) -> bool:
        return True

    def program(
        self,
        rank: int,
        *,
        warmup: int,
        iterations: int,
        pace: Pace = EVEN,
        keep_going: Callable[[int], bool] = lambda _: False,
    ) -> Iterator[Step]:
        kind = TimedTraffic if self.layout.bench else Stage
        return kind(RankLayout(self.layout, rank), pace).steps(
            warmup, warmup + self.lead_in, iterations, keep_going
        )

    def marks(self, hint: Literal["layer", "size"] | None, levels: int) -> tuple[int, ...]:
        """Gradients are marked as their stage's plan says. The lanes that compute waits for are the most urgent."""
        if hint is None:
            return ()
        layout, marks = self.layout, list[int]()
        while len(marks) < len(self.lanes):
            purpose, members = layout.lanes[len(marks)]
            stage = layout.stages[layout.parallel.position(members[0], "pp")]
            marks += stage.marks(hint, levels) if purpose == "dp" else [0]
        return tuple(marks)

    def messages(self, rank: int, spans: Sequence[TransferSpan]) -> Iterator[TransferSpan]:
        own = RankLayout(self.layout, rank)
        for span in spans:
            if not (algorithm := algorithm_of(span.kind)).uneven:
                yield span
                continue
            for message in algorithm.messages(own.all_to_all(span.name.partition("@")[0]), rank):
                yield span._replace(kind=message.kind, members=message.members, bytes=message.bytes)

    def whole_gradients(self, rank: int) -> tuple[Plan, int] | None:
        own = RankLayout(self.layout, rank)
        return (own.stage_plan, own.replica) if self.layout.scheduled else None


class Staged(Scheduler):
    """Runs a stage's scheduler among the rank's replicas, and gives its transfers the job's ranks and lanes."""

    def __init__(self, plan: SplitPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._own = own = RankLayout(plan.layout, rank)
        self._inner = own.stage_plan.start(own.replica) if plan.layout.scheduled else Scheduler(plan, rank)
        self._prefix = f"dp{own.replicas[0]}/"
        self._sent: dict[str, Transfer] = {}

    def on_iteration(self, iteration: int) -> Iterable[Action]:
        return self._placed(self._inner.on_iteration(iteration))

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return self._placed(self._inner.on_phase_start(iteration, phase))

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return self._placed(self._inner.on_phase_end(iteration, phase))

    def on_gradient(self, iteration: int, bucket: int) -> Iterable[Action]:
        return () if bucket == NO_BUCKET else self._placed(self._inner.on_gradient(iteration, bucket))

    def on_transfer_done(self, transfer: Transfer) -> Iterable[Action]:
        if transfer.buffer != GRADIENT:
            return ()
        return self._placed(self._inner.on_transfer_done(self._sent.pop(transfer.name)))

    def on_finish(self) -> Iterable[Action]:
        return self._placed(self._inner.on_finish())

    def _placed(self, actions: Iterable[Action]) -> Iterator[Action]:
        for action in actions:
            assert isinstance(action, Dependent)  # a scheduler that is `in_stages` emits no others
            name, after = self._prefix + action.name, tuple(self._prefix + each for each in action.after)
            if isinstance(action, Transfer):
                self._sent[name] = action
                lane = self._own.lanes["dp"][action.lane]
                yield action._replace(name=name, after=after, lane=lane, members=self._own.replicas)
            else:
                yield action._replace(name=name, after=after)
