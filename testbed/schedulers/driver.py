"""Walk one rank's program, tell its scheduler what happens, and record the timeline."""

from collections.abc import Iterable
from typing import Protocol

from testbed.schedulers.actions import Move, Transfer, Update
from testbed.schedulers.base import Scheduler
from testbed.schedulers.dispatch import Dispatcher, Performer
from testbed.schedulers.program import Announce, Communicate, Compute, Mark, Step
from testbed.spec.timeline import ComputeSpan, Timeline, TransferSpan


class Executor(Performer, Protocol):
    """Owns the clock, the buffers and the network. It calls the driver back when what it began has ended."""

    @property
    def now_s(self) -> float: ...

    def start_compute(self, step: Compute) -> None: ...

    def start_pause(self) -> None: ...


class Driver:
    def __init__(self, program: Iterable[Step], scheduler: Scheduler, executor: Executor) -> None:
        self.timeline = Timeline()
        self._steps = iter(program)
        self._scheduler = scheduler
        self._executor = executor
        self._dispatcher = Dispatcher(self)
        self._step: Step | None = None
        self._busy_since_s: float | None = None
        self._ended = False
        self._started_s: dict[str, float] = {}

    @property
    def finished(self) -> bool:
        return self._ended and not self._dispatcher.unfinished

    @property
    def unfinished(self) -> list[str]:
        return list(self._dispatcher.unfinished)

    def start(self) -> None:
        self._advance()

    def forget(self) -> None:
        """Keep the memory of an endless program bounded."""
        self.timeline = Timeline()
        self._dispatcher.forget()

    def step_done(self) -> None:
        """The compute step or the pause has ended."""
        step, since_s = self._step, self._busy_since_s
        self._step = self._busy_since_s = None
        if isinstance(step, Compute) and since_s is not None:
            span = ComputeSpan(since_s, self._executor.now_s, step.iteration, step.phase, step.bucket)
            self.timeline.computes.append(span)
            if step.phase == "backward":
                self._dispatcher.submit(self._scheduler.on_gradient(step.iteration, step.bucket))
        self._advance()

    def transfer_done(self, transfer: Transfer) -> None:
        name, kind, members, lane = transfer[:4]
        span = TransferSpan(
            self._started_s.pop(name), self._executor.now_s, name, kind, members, lane, transfer.bytes
        )
        self.timeline.transfers.append(span)
        self._dispatcher.transfer_done(transfer)
        if isinstance(self._step, Communicate) and self._step.transfer.name == name:
            self._step = self._busy_since_s = None
        else:
            self._dispatcher.submit(self._scheduler.on_transfer_done(transfer))
        self._advance()

    def start_transfer(self, transfer: Transfer) -> None:
        self._started_s[transfer.name] = self._executor.now_s
        self._executor.start_transfer(transfer)

    def apply(self, action: Move | Update) -> None:
        if isinstance(action, Update) and 0 in action.buckets:
            self.timeline.updates_s.append(self._executor.now_s)
        self._executor.apply(action)

    def _advance(self) -> None:
        while self._busy_since_s is None and not self._ended:
            step = self._step = next(self._steps, None) if self._step is None else self._step
            if isinstance(step, Compute):
                if self._dispatcher.is_held(step.bucket):
                    return
                self._busy_since_s = self._executor.now_s
                self._executor.start_compute(step)
            elif isinstance(step, Announce):
                self._step = None
                self._announce(step)
            elif isinstance(step, Mark):
                self._step = None
                self.timeline.marks_s.append(self._executor.now_s)
            elif isinstance(step, Communicate):
                self._busy_since_s = self._executor.now_s
                self._dispatcher.submit([step.transfer])
            elif step is None:
                self._ended = True
                self._dispatcher.submit(self._scheduler.on_finish())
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
        self._dispatcher.submit(actions)
