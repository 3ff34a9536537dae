"""Run one rank's program and scheduler on an executor: the simulator, replay or real training.

The `Driver` walks the program, tells the scheduler what happens, and records the timeline. Its `Dispatcher`
releases the scheduler's actions to the executor as their dependencies finish. The driver also charges what the host
model costs in time, so that all executors pay alike.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

from testbed.collectives import algorithm_of
from testbed.core.actions import Action, Checkpoint, Compress, Compressed, Dependent, Hold, Move, Transfer, Update
from testbed.core.program import NO_BUCKET, Announce, Await, Barrier, Compute, Issue, Mark, Step
from testbed.core.timeline import ComputeSpan, Front, StepChoice, Timeline, TransferSpan
from testbed.schedulers.base import Scheduler
from testbed.schedulers.guard import ScheduleError
from testbed.schema.host import IDEAL_HOST, HostModel

REMEMBERED_ITERATIONS = 64
"""An action may wait for one of this many iterations ago. Endless training forgets older ones."""


class Executor(Protocol):
    """An executor owns the clock, the buffers and the network. It tells the driver when what it began has ended."""

    @property
    def now_s(self) -> float: ...

    def start_compute(self, step: Compute | Compress) -> None: ...

    def start_pause(self) -> None: ...

    def start_transfer(self, transfer: Transfer) -> None:
        """Begin the transfer, and report its end later, never from within this call."""

    def after(self, seconds: float, callback: Callable[[], None]) -> None:
        """Call back once this time has passed, while compute goes on. Only one such call is pending at a time."""

    def apply(self, action: Move | Update) -> None:
        """Carry out the action now."""


class Driver:
    def __init__(
        self, program: Iterable[Step], scheduler: Scheduler, executor: Executor, host: HostModel = IDEAL_HOST
    ) -> None:
        self.timeline = Timeline()
        self._steps = iter(program)
        if host.piece_s and scheduler.pieces:
            self._steps = map(partial(_with_pieces, [host.piece_s * count for count in scheduler.pieces]), program)
        self._host = host
        self._starting: deque[tuple[float, Transfer]] = deque()
        self._scheduler = scheduler
        self._executor = executor
        self._dispatcher = Dispatcher(self._start_transfer, self._apply)
        self.checkpoints: list[Checkpoint] = []
        """The checkpoints that were asked for. An executor with a model takes them between steps."""
        self._step: Step | Compress | None = None
        self._busy_since_s: float | None = None
        self.ended = False
        self._began_s: dict[str, float] = {}

    @property
    def finished(self) -> bool:
        return self.ended and not self._dispatcher.unfinished

    @property
    def unfinished(self) -> list[str]:
        return list(self._dispatcher.unfinished)

    def start(self) -> None:
        self._advance()

    def check_finished(self, rank: int) -> None:
        """Nothing more will happen, so whatever still waits is in a deadlock."""
        if not self.finished:
            waiting = self.unfinished
            raise ScheduleError(f"the scheduler deadlocks: rank {rank} waits for {waiting[:5]}", waiting)

    def is_held(self, bucket: int) -> bool:
        return self._dispatcher.is_held(bucket)

    def flush(self) -> None:
        """Have the scheduler send and apply what it holds back, during a forward pass."""
        self._submit(self._scheduler.on_finish())

    def forget(self) -> None:
        """Keep the memory of an endless program bounded."""
        self.timeline = Timeline()
        self._dispatcher.forget()

    def step_done(self, found: Compressed | None = None) -> None:
        """The compute step, the compression or the pause has ended."""
        step, since_s = self._step, self._busy_since_s
        self._step = self._busy_since_s = None
        if isinstance(step, Compute | Compress) and since_s is not None:
            phase = step.phase if isinstance(step, Compute) else "compress"
            span = ComputeSpan(since_s, self._executor.now_s, step.iteration, phase, step.bucket)
            self.timeline.computes.append(span)
            if isinstance(step, Compress):
                self._submit(self._scheduler.on_compressed(step, found or Compressed(step.seconds)))
            elif phase == "backward":
                self._submit(self._scheduler.on_gradient(step.iteration, step.bucket))
        self._advance()

    def transfer_done(self, transfer: Transfer) -> None:
        name, kind, members, lane = transfer[:4]
        span = TransferSpan(
            self._began_s.pop(name), self._executor.now_s, name, kind, members, lane, transfer.bytes
        )
        self.timeline.transfers.append(span)
        self._scheduler.hear(span, transfer.numbers)
        self._dispatcher.transfer_done(transfer)
        self._submit(self._scheduler.on_transfer_done(transfer))
        self._advance()

    def _start_transfer(self, transfer: Transfer) -> None:
        """A host starts one collective at a time, whatever their lanes. Those in flight go on meanwhile."""
        self._began_s[transfer.name] = self._executor.now_s
        steps = algorithm_of(transfer.kind).host_steps(len(transfer.members)) if self._host.takes_time else None
        if steps is None or not (cost_s := self._host.start_s(steps)):
            self._executor.start_transfer(transfer)
            return
        self._starting.append((cost_s, transfer))
        if len(self._starting) == 1:
            self._executor.after(cost_s, self._started)

    def _started(self) -> None:
        _, transfer = self._starting.popleft()
        if self._starting:
            self._executor.after(self._starting[0][0], self._started)
        self._executor.start_transfer(transfer)

    def _apply(self, action: Move | Update) -> None:
        if isinstance(action, Update) and 0 in action.buckets and not action.trial:
            self.timeline.updates_s.append(self._executor.now_s)
        self._executor.apply(action)

    def _submit(self, actions: Iterable[Action]) -> None:
        for action in actions:
            if isinstance(action, Compress):
                self._step = action
            elif isinstance(action, Checkpoint):
                self.checkpoints.append(action)
            elif isinstance(action, StepChoice):
                self.timeline.choices.append(action.model_copy(update={"at_s": self._executor.now_s}))
            elif isinstance(action, Front):
                self.timeline.fronts.append(action.model_copy(update={"at_s": self._executor.now_s}))
            else:
                self._dispatcher.submit((action,))

    def _advance(self) -> None:
        while self._busy_since_s is None and not self.ended:
            step = self._step = next(self._steps, None) if self._step is None else self._step
            if isinstance(step, Compute | Compress):
                if isinstance(step, Compute) and self._dispatcher.is_held(step.bucket):
                    return
                self._busy_since_s = self._executor.now_s
                self._executor.start_compute(step)
            elif isinstance(step, Announce):
                self._step = None
                self._announce(step)
            elif isinstance(step, Mark):
                self._step = None
                self.timeline.marks_s.append(self._executor.now_s)
            elif isinstance(step, Issue):
                self._step = None
                self._dispatcher.submit(step.actions)
            elif isinstance(step, Await | Barrier):
                if not self._dispatcher.has_passed(step):
                    return
                self._step = None
            elif step is None:
                self.ended = True
                self.flush()
            else:
                self._busy_since_s = self._executor.now_s
                self._executor.start_pause()

    def _announce(self, step: Announce) -> None:
        if step.event == "iteration":
            actions = self._scheduler.on_iteration(step.iteration)
        elif step.event == "phase-start":
            actions = self._scheduler.on_phase_start(step.iteration, step.phase)
        else:
            actions = self._scheduler.on_phase_end(step.iteration, step.phase)
        self._submit(actions)


def _with_pieces(costs_s: Sequence[float], step: Step) -> Step:
    """A bucket's gradient is handed over only when its pieces have been paid for."""
    if isinstance(step, Compute) and step.phase == "backward" and step.bucket != NO_BUCKET:
        return step._replace(seconds=step.seconds + costs_s[step.bucket])
    return step


class Dispatcher:
    """A dispatcher holds each action until its dependencies are done, and keeps a lane's collectives in order."""

    def __init__(self, start: Callable[[Transfer], None], apply: Callable[[Move | Update], None]) -> None:
        self._start, self._apply = start, apply
        self.unfinished: dict[str, int] = {}
        """The name of each action that is not done, with the number of others that it still waits for."""
        self._done: set[str] = set()
        self._done_earlier: set[str] = set()
        self._dependents: defaultdict[str, list[Dependent]] = defaultdict(list)
        self._lanes: defaultdict[int, deque[Transfer]] = defaultdict(deque)
        self._holds: Counter[int] = Counter()
        self._ready: deque[Dependent] = deque()

    def is_held(self, bucket: int) -> bool:
        return self._holds[bucket] > 0

    def has_passed(self, wait: Await | Barrier) -> bool:
        if isinstance(wait, Await):
            return self.unfinished.keys().isdisjoint(wait.names)
        return not any(self._holds.values())

    def submit(self, actions: Iterable[Dependent]) -> None:
        for action in actions:
            if action.name in self.unfinished or action.name in self._done:
                raise ScheduleError(f"the scheduler used the name {action.name!r} twice", [action.name])
            if not isinstance(action, Transfer):
                for bucket in action.buckets:
                    self._holds[bucket] += 1
            elif not algorithm_of(action.kind).point_to_point:
                self._lanes[action.lane].append(action)
            unmet = set(action.after) - self._done - self._done_earlier
            self.unfinished[action.name] = len(unmet)
            for name in unmet:
                self._dependents[name].append(action)
            if not unmet:
                self._ready.append(action)
                self._drain()

    def transfer_done(self, transfer: Transfer) -> None:
        self._finish(transfer)
        self._drain()

    def forget(self) -> None:
        """Drop the names of what was done before the last call of this."""
        self._done_earlier, self._done = self._done, set()

    def _drain(self) -> None:
        while self._ready:
            action = self._ready.popleft()
            if not isinstance(action, Transfer):
                if not isinstance(action, Hold):
                    self._apply(action)
                for bucket in action.buckets:
                    self._holds[bucket] -= 1
                self._finish(action)
            elif algorithm_of(action.kind).point_to_point:
                self._start(action)
            else:
                # In the order of emission, whatever order their dependencies finish in on this rank.
                lane = self._lanes[action.lane]
                while lane and not self.unfinished[lane[0].name]:
                    self._start(lane.popleft())

    def _finish(self, action: Dependent) -> None:
        del self.unfinished[action.name]
        self._done.add(action.name)
        for dependent in self._dependents.pop(action.name, ()):
            self.unfinished[dependent.name] -= 1
            if not self.unfinished[dependent.name]:
                self._ready.append(dependent)


def match_ends(ranks: Sequence[Timeline]) -> None:
    """Give a point-to-point transfer one span at both ends: from when both had started it, until it had arrived.

    A receive is posted long before, and a send returns while its socket still holds the data.
    """
    spans: dict[str, TransferSpan] = {}
    for span in (span for rank in ranks for span in rank.transfers if algorithm_of(span.kind).point_to_point):
        other = spans.get(span.name, span)
        spans[span.name] = span._replace(
            start_s=max(span.start_s, other.start_s), end_s=max(span.end_s, other.end_s)
        )
    for rank in ranks if spans else ():
        rank.transfers[:] = [spans.get(span.name, span) for span in rank.transfers]
