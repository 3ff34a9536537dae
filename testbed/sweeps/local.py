"""Measure a sweep's points on this machine: side by side on the virtual clock, and then one by one on the real."""

import statistics
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing

from testbed.backends.machine import describe_machine, free_memory_bytes
from testbed.backends.threads import side_by_side
from testbed.backends.virtual.backend import guest_bytes
from testbed.backends.virtual.pool import POOL
from testbed.errors import InputError, RunError
from testbed.kernel import cache
from testbed.model.progress import reporting
from testbed.results.format import Result
from testbed.results.sweep_format import Point
from testbed.runner.clocks import Say
from testbed.spec.scenario import Clock
from testbed.spec.units import format_duration
from testbed.sweeps import measure
from testbed.sweeps.ledger import Origin
from testbed.sweeps.plan import Plan

_ALWAYS_SAID = ("Another emulation", "Starting again", "This machine refuses")
_BOOT_S = 10.0


class Schedule:
    """The points that are left for one clock, and how they share the machine."""

    def __init__(self, plan: Plan, clock: Clock) -> None:
        self._plan = plan
        self._clock = clock
        expected = {point: each for point, each in plan.expected.items() if each.clock == clock}
        self.width, self.cores = 1, 1
        """How many points run at once, and how many guests each of them may use."""
        if clock == "virtual" and expected:
            with POOL:
                room = POOL.room(round(statistics.mean(guest_bytes(e.members_bytes) for e in expected.values())))
            # A point keeps to its own guests, as a guest that changes points must build its network anew.
            self.width = min(room, len(expected))
            self.cores = room // self.width
            # A virtual clock does not drift, so the longest can go first, and no core waits long at the end.
            expected = dict(sorted(expected.items(), key=lambda pair: -pair[1].seconds))
        self._left_s = {point: self._alone_s(point) for point in expected}
        self._began: dict[str, float] = {}
        # The estimates are for a usual machine, and are corrected by how this one has done so far.
        self._spent_s = self._expected_s = 1.0

    def left_s(self) -> float:
        now, pace = time.monotonic(), self._spent_s / self._expected_s
        each_s = [
            max(1.0, own_s * pace - now + self._began.get(point, now)) for point, own_s in self._left_s.items()
        ]
        boot_s = _BOOT_S if self._clock == "virtual" and each_s and not self._began else 0.0
        return boot_s + max([*each_s, sum(each_s) / self.width])

    def measure(self, say: Say) -> Generator[Point, None, None]:
        if not self._left_s:
            return
        ledger, machine = self._plan.ledger, describe_machine()
        kernel = cache.find().release if self._clock == "virtual" else machine.kernel
        if ledger.is_new(Origin(self._clock, kernel, machine)):
            say("The earlier points ran on an unlike machine or kernel, so the new ones will be judged apart.")
        # Read now, so that a point's scaling does not depend on what its neighbours have taken.
        free_bytes = free_memory_bytes() if self._clock == "virtual" else None
        outcomes = side_by_side(lambda point: self._try(point, say, free_bytes), deque(self._left_s), self.width)
        with POOL, closing(outcomes):
            for point, outcome in outcomes:
                own_s = self._left_s.pop(point)
                if isinstance(outcome, Result):
                    self._spent_s += time.monotonic() - self._began[point]
                    self._expected_s += own_s
                    yield ledger.add(point, outcome, self._plan.folder.path)
                else:
                    yield ledger.fail(point, str(outcome))

    def _alone_s(self, point: str) -> float:
        scenario = self._plan.scenarios[point]
        return self._plan.expected[point].seconds / min(self.cores, len(scenario.policies) * scenario.run.repeats)

    def _try(self, point: str, say: Say, free_bytes: int | None) -> tuple[str, Result | InputError | RunError]:
        """Several threads may be here at once."""
        self._began[point] = time.monotonic()
        overdue = self._began[point] + _BOOT_S + 2 * self._left_s[point] * self._spent_s / self._expected_s

        def pass_on(line: str) -> None:
            """A point's own progress is too much, unless it explains a long wait."""
            if line.startswith(_ALWAYS_SAID) or time.monotonic() > overdue:
                say(f"  Point {point}: {line}")

        scenario, out = self._plan.scenarios[point], self._plan.folder.next_attempt(point)
        try:
            with reporting(pass_on):
                return point, measure.measure(scenario, out, pass_on, self.cores, free_bytes)
        except (InputError, RunError) as error:
            return point, error


class Local:
    def __init__(self, plan: Plan, say: Say) -> None:
        self._say = say
        self._schedules = Schedule(plan, "virtual"), Schedule(plan, "real")

    def left_s(self) -> float:
        return sum(each.left_s() for each in self._schedules)

    def measure(self) -> Generator[tuple[Point, str], None, None]:
        """Each point as it ends, with the time that is left."""
        for schedule in self._schedules:
            with closing(schedule.measure(self._say)) as points:
                for point in points:
                    left_s = self.left_s()
                    yield point, f"  {format_duration(round(left_s))} left" if left_s else ""
