"""Replay: compute is a timer, and communication is real tensors over gloo."""

import math
import queue
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch

from testbed.core.actions import NUMBERS, Compress, Move, Transfer, Update
from testbed.core.program import Compute, Step
from testbed.core.timeline import Timeline
from testbed.runtime.buffers import Buffers
from testbed.runtime.lanes import Lanes
from testbed.schedulers.base import Scheduler
from testbed.schedulers.driver import Driver
from testbed.schema.host import IDEAL_HOST, HostModel


class Replay:
    """One thread handles all events, in the order of the times at which they happened.

    Its clock reads the time of the event in hand: a timer's deadline, or the moment at which gloo finished.
    So a late wake-up delays the transfer that it starts, but does not add up over the layers, just as a
    GPU keeps computing while its host is slow. How late the timers were is evidence for the trust checks.
    """

    def __init__(
        self,
        program: Iterable[Step],
        scheduler: Scheduler,
        lanes: Lanes,
        buffers: Buffers,
        *,
        slow: float,
        on_pause: Callable[[], None],
        host: HostModel = IDEAL_HOST,
    ) -> None:
        self._driver = Driver(program, scheduler, self, host)
        self._lanes = lanes
        self._buffers = buffers
        self._slow = slow
        self._on_pause = on_pause
        self._events: queue.SimpleQueue[tuple[float, Callable[[], None]]] = queue.SimpleQueue()
        self._origin = self._clock = 0.0
        self._computing: Compute | Compress | None = None
        self._deadline = self._alarm = math.inf
        self._on_alarm: Callable[[], None] = lambda: None
        self.progress = 0
        """The number of compute steps and transfers that have begun, for the watchdog."""
        self.late_s: dict[int, float] = {}
        """For each iteration, the longest delay with which a gradient was handed over, in scenario time."""

    def run(self, origin: float) -> Timeline:
        """Start at this time of the monotonic clock, which all ranks share."""
        time.sleep(max(0.0, origin - time.monotonic()))
        self._origin = self._clock = origin
        self._driver.start()
        while not self._driver.finished:
            wait_s = max(0.0, min(self._deadline, self._alarm) - time.monotonic())
            try:
                at, handle = self._events.get(timeout=wait_s if wait_s < math.inf else None)
            except queue.Empty:
                self._end_next_timer()
                continue
            while min(self._deadline, self._alarm) <= at:
                self._end_next_timer()
            self._clock = max(self._clock, at)
            handle()
        return self._driver.timeline

    def resume(self, at: float) -> None:
        """End the pause at this time. Call it from another thread."""
        time.sleep(max(0.0, at - time.monotonic()))
        self._events.put((at, self._driver.step_done))

    @property
    def now_s(self) -> float:
        return (self._clock - self._origin) / self._slow

    @property
    def timed_s(self) -> float:
        """The scenario's time since the first mark."""
        return self.now_s - self._driver.timeline.marks_s[0]

    def start_compute(self, step: Compute | Compress) -> None:
        self.progress += 1
        self._computing, self._deadline = step, self._clock + step.seconds * self._slow

    def after(self, seconds: float, callback: Callable[[], None]) -> None:
        self._alarm, self._on_alarm = self._clock + seconds * self._slow, callback

    def start_pause(self) -> None:
        self._on_pause()

    def start_transfer(self, transfer: Transfer) -> None:
        self.progress += 1

        def done(unstage: Callable[[], None], error: BaseException | None, numbers: tuple[float, ...] = ()) -> None:
            ended = transfer._replace(numbers=numbers) if numbers else transfer
            self._events.put((time.monotonic(), partial(self._end_transfer, ended, unstage, error)))

        if transfer.buffer == NUMBERS:
            self._lanes.tell(transfer, partial(done, lambda: None))
        else:
            values, unstage = self._buffers.stage(transfer)
            self._lanes.start(transfer, torch.from_numpy(values), partial(done, unstage))

    def apply(self, action: Move | Update) -> None:
        self._buffers.apply(action)

    def _end_next_timer(self) -> None:
        if self._alarm < self._deadline:
            self._clock, self._alarm = self._alarm, math.inf
            self._on_alarm()
        else:
            self._end_compute()

    def _end_compute(self) -> None:
        step, self._clock = self._computing, self._deadline
        self._computing, self._deadline = None, math.inf
        if isinstance(step, Compute) and step.phase == "backward":
            self._buffers.add_gradient(step.iteration, step.bucket)
            late_s = (time.monotonic() - self._clock) / self._slow
            self.late_s[step.iteration] = max(self.late_s.get(step.iteration, 0.0), late_s)
        self._driver.step_done()

    def _end_transfer(self, transfer: Transfer, unstage: Callable[[], None], error: BaseException | None) -> None:
        if error:
            raise error
        unstage()
        self._driver.transfer_done(transfer)
