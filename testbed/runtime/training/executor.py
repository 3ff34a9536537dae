"""The executor of real training, in which the model leads and the program follows.

In simulation and replay, the driver decides when a compute step ends. Here the model's own thread says how far it
has got, and waits only where the scheduler holds a bucket back.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from testbed.core.actions import GRADIENT, Checkpoint, Compress, Compressed, Move, Transfer, Update
from testbed.core.errors import RunError
from testbed.core.program import Compute, Phase, Step
from testbed.core.timeline import Timeline
from testbed.runtime.lanes import Heard
from testbed.schedulers.base import Scheduler
from testbed.schedulers.driver import Driver
from testbed.schema.host import IDEAL_HOST, HostModel


class Carrier:
    """Whatever holds the gradients, and carries out a scheduler's actions on them."""

    def send(self, transfer: Transfer, done: Heard) -> None:
        raise NotImplementedError

    def apply(self, action: Move | Update) -> None:
        if isinstance(action, Move) or action.buffer != GRADIENT or len(action.iterations) > 1:
            raise RunError("this scheduler delays or merges updates, and its plan names no buffer for that")

    def compress(self, asked: Compress) -> Compressed:
        raise RunError("this scheduler compresses, and its plan is not a TopkPlan")


class Pacing(NamedTuple):
    """How a trial controls the time of its training."""

    slow: float = 1.0
    """Above 1, compute is paced: each step lasts that many times its profiled time."""
    pause: Callable[[], None] = lambda: None
    """Returns when the program may go on after its `Pause`."""
    after_compute: Callable[[], None] = lambda: None
    """Called at the end of each compute step, before the step is paced."""
    host: HostModel = IDEAL_HOST
    """The costs that are added to the real ones."""


UNPACED = Pacing()


class TrainingExecutor:
    """Transfers end on gloo's threads, which start the next ones themselves. All else is the model's thread."""

    def __init__(self, program: Iterable[Step], scheduler: Scheduler, carrier: Carrier, pacing: Pacing) -> None:
        self._driver = Driver(program, scheduler, self, pacing.host)
        self._carrier = carrier
        self._slow, self._pause, self._after_compute, _ = pacing
        self._changed = threading.Condition()
        self._ended: deque[tuple[Transfer, BaseException | None]] = deque()
        self._driving = self._paused = self._kept_waiting = False
        self._failure: BaseException | None = None
        self._step: Compute | Compress | None = None
        self._origin = self._due = 0.0
        self._in_flight = 0
        self._process = os.getpid()
        self.buckets = scheduler.buckets
        self.iteration = 0
        self.has_barrier = False
        """Whether the latest update was one for all buckets."""
        self.progress = 0
        """The number of compute steps and transfers begun, for the watchdog."""
        self.late_s: dict[int, float] = {}
        """For each iteration, the latest that a paced gradient was handed over, in scenario time."""

    @property
    def timeline(self) -> Timeline:
        return self._driver.timeline

    def start(self, origin: float) -> None:
        """Begin the program at this time of the monotonic clock."""
        time.sleep(max(0.0, origin - time.monotonic()))
        self._origin = self._due = origin
        self._drive(self._driver.start)

    def reach(self, phase: Phase, bucket: int) -> bool:
        """End every step before this one, and wait until it may begin. False if the program ends first."""
        goal = _position(self.iteration, phase, bucket)
        while step := self._next_step():
            if isinstance(step, Compute) and _position(step.iteration, step.phase, step.bucket) >= goal:
                return True
            self._end(step)
        return False

    def hand_over(self, bucket: int) -> None:
        """This bucket's gradient is in its buffer. The last bucket comes first."""
        self.reach("backward", bucket)
        assert self._step is not None
        self._end(self._step)
        if isinstance(self._step, Compress):
            self._end(self._step)
        if bucket == 0:
            self.iteration += 1

    def wait_for_update(self, bucket: int) -> None:
        """Wait until a bucket's buffers hold all that the scheduler applies before the next forward pass."""
        if os.getpid() == self._process:
            self.wait_until(lambda: not self._driver.is_held(bucket))
        elif self._driver.is_held(bucket):  # gloo's threads did not come along
            raise RunError("this process was forked during an exchange: call model.synchronize() before the fork")

    def has_update(self, bucket: int) -> bool:
        """Whether `wait_for_update` would return at once."""
        with self._changed:
            return not self._driver.is_held(bucket)

    def wait_until(self, over: Callable[[], bool]) -> None:
        """Wait for a condition that the end of a transfer brings about. Raises RunError if one has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or over())
            if self._failure:
                raise RunError(f"the exchange of gradients failed: {self._failure}") from self._failure

    def flush(self) -> None:
        """Between two steps, exchange what the scheduler holds back. At the program's end that has begun."""
        with self._changed:
            if not self._driver.ended:
                self._drive(self._driver.flush)
        for bucket in range(len(self.buckets)):
            self.wait_for_update(bucket)

    def take_checkpoints(self) -> list[Checkpoint]:
        with self._changed:
            due, self._driver.checkpoints = self._driver.checkpoints, []
        return due

    def drain(self, patience_s: float, *, despite_failure: bool = False) -> bool:
        """Wait for the transfers in flight, for as long as they keep ending. True if none is left."""
        with self._changed:
            while self._in_flight and (despite_failure or not self._failure) and self._changed.wait(patience_s):
                pass
            return not self._in_flight

    def forget(self) -> None:
        with self._changed:
            self._driver.forget()

    @property
    def now_s(self) -> float:
        return (time.monotonic() - self._origin) / self._slow

    def start_compute(self, step: Compute | Compress) -> None:
        self.progress += 1
        # A step that overran is made up for by the next, unless a wait lies between them.
        self._due = (time.monotonic() if self._kept_waiting else self._due) + step.seconds * self._slow
        self._step = step

    def after(self, seconds: float, callback: Callable[[], None]) -> None:
        timer = threading.Timer(seconds * self._slow, self._drive, (callback,))
        timer.daemon = True
        timer.start()

    def start_pause(self) -> None:
        self._paused = True

    def start_transfer(self, transfer: Transfer) -> None:
        self.progress += 1
        self._carrier.send(transfer, partial(self._transfer_ended, transfer))
        self._in_flight += 1

    def apply(self, action: Move | Update) -> None:
        self._carrier.apply(action)
        if isinstance(action, Update):
            self.has_barrier = len(action.buckets) == len(self.buckets)

    def _next_step(self) -> Compute | Compress | None:
        self.wait_until(lambda: bool(self._step) or self._paused or self._driver.finished)
        if self._paused:
            self._paused = False
            self._pause()
            self._drive(self._driver.step_done)
            return self._next_step()
        return self._step

    def _end(self, step: Compute | Compress) -> None:
        found = self._carrier.compress(step) if isinstance(step, Compress) else None
        self._after_compute()
        if self._slow > 1:
            time.sleep(max(0.0, self._due - time.monotonic()))
            found = found and found._replace(seconds=step.seconds)
            if isinstance(step, Compress) or step.phase == "backward":
                late_s = (time.monotonic() - self._due) / self._slow
                self.late_s[step.iteration] = max(self.late_s.get(step.iteration, 0.0), late_s)
        with self._changed:
            self._step, self._kept_waiting = None, False
            self._drive(partial(self._driver.step_done, found))

    def _transfer_ended(
        self, transfer: Transfer, error: BaseException | None, numbers: tuple[float, ...] = ()
    ) -> None:
        with self._changed:
            self._in_flight -= 1
            self._ended.append((transfer._replace(numbers=numbers) if numbers else transfer, error))
            if not self._driving:  # gloo calls back at once if a transfer ends while it is being started
                self._drive(lambda: None)

    def _drive(self, event: Callable[[], None]) -> None:
        with self._changed:
            self._driving = True
            try:
                event()
                self._kept_waiting = True
                while self._ended:
                    transfer, error = self._ended.popleft()
                    if error:
                        raise error
                    self._driver.transfer_done(transfer)
            except Exception as error:  # noqa: BLE001 - the model's thread raises it at its next wait
                self._failure = self._failure or error
            finally:
                self._driving = False
                self._changed.notify_all()


def _position(iteration: int, phase: Phase, bucket: int) -> tuple[int, bool, int]:
    return (iteration, False, bucket) if phase == "forward" else (iteration, True, -bucket)
