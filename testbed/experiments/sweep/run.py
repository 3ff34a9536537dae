"""Run a sweep: store each point as it ends, go on after one that fails, and take up what was left.

On this machine, the points on the virtual clock run side by side, and then those on the real clock one by one.
"""

import os
import statistics
import time
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from testbed.analysis.store import Out
from testbed.backends.kernel import cache
from testbed.backends.machine import describe_machine, free_memory_bytes
from testbed.backends.virtual.backend import POOL, guest_bytes
from testbed.core.concurrency import side_by_side
from testbed.core.errors import InputError, RunError
from testbed.core.progress import Notice, Say, reporting
from testbed.core.units import format_duration
from testbed.experiments.lifecycle import Lifecycle, report_beside
from testbed.experiments.platforms import require_linux
from testbed.experiments.sweep import plan as planning
from testbed.experiments.sweep.ledger import Origin, name_clocks
from testbed.experiments.sweep.plan import SweepPlan, make_plan
from testbed.experiments.sweep.slurm import Dispatcher, Settings
from testbed.schema.result import Result
from testbed.schema.scenario import Clock
from testbed.schema.sweep import Point, SweepResult

_BOOT_S = 10.0


def run_sweep(
    scenario: str | os.PathLike[str] | None,
    axes: Mapping[str, Any],
    *,
    predict: bool,
    out: Out,
    retry: bool,
    slurm: Settings | None,
    say: Say,
) -> SweepResult:
    """Predict or measure every point that is left, here or with `slurm`, and store the sweep and its report."""
    plan = make_plan(scenario, axes, predict=predict, out=out, retry=retry)
    if predict and out is None:
        return plan.ledger.result(Lifecycle(plan.folder, say).header("complete") | {"folder": ""})
    if not predict:
        require_linux()
    with plan.folder:
        lifecycle = Lifecycle(plan.folder, say)
        # Slurm is asked first: a job that ends in between is then found in one place or the other.
        dispatcher = Dispatcher(plan, slurm, say) if slurm else None
        plan.take_up()
        if not predict:
            plan.choose_clocks(say, try_here=not slurm)
            if slurm:
                slurm.check(plan.clocks)
            if "virtual" in plan.clocks:
                cache.find()  # without a kernel, stop before anything is stored
            for problem in plan.ledger.unreadable:
                say(problem)
            if not plan.expected:
                say("No point is left to measure.")
        kept = f"The points that finished are kept. Resume with the same command and --out {plan.folder.path}"
        result = lifecycle.run(_measure_all(plan, dispatcher, say), plan.ledger.result, kept=kept)
        report_beside(result.folder, say)
    return result


def _measure_all(plan: SweepPlan, dispatcher: Dispatcher | None, say: Say) -> Generator[None, None, None]:
    """Yield before the first point, and after each. A point is announced only once it has been stored."""
    left, total = len(plan.expected), len(plan.ledger.points)
    if not left:
        return
    runner = dispatcher or Local(plan, say)
    duration = format_duration(round(runner.left_s())) + " of all jobs together" * bool(dispatcher)
    say(
        f"{left} of {total} points to measure, in about {duration}, on {name_clocks(plan.clocks)}. "
        f"If it stops, resume it with --out {plan.folder.path}"
    )
    yield
    with closing(runner.measure()) as points:
        for count, (done, remark) in enumerate(points, total - left + 1):
            yield
            say(f"[{count:{len(str(total))}}/{total}] {done.name}: {_news(done)}{remark}")


def _news(point: Point) -> str:
    if point.status == "failed":
        return f"FAILED: {point.error}"
    doubted = [policy for policy in point.policies if not policy.trusted]
    return f"untrusted ({doubted[0].name}, {doubted[0].doubts[0]})" if doubted else "trusted"


class Local:
    """The runner of a sweep's points on this machine. `slurm.Dispatcher` is its counterpart for a cluster."""

    def __init__(self, plan: SweepPlan, say: Say) -> None:
        self._say = say
        self._schedules = _Schedule(plan, "virtual"), _Schedule(plan, "real")

    def left_s(self) -> float:
        return sum(each.left_s() for each in self._schedules)

    def measure(self) -> Generator[tuple[Point, str], None, None]:
        """Yield each point as it ends, with the time that is left."""
        for schedule in self._schedules:
            with closing(schedule.measure(self._say)) as points:
                for point in points:
                    left_s = self.left_s()
                    yield point, f"  {format_duration(round(left_s))} left" if left_s else ""


class _Schedule:
    """The points that are left for one clock, and how they share the machine."""

    def __init__(self, plan: SweepPlan, clock: Clock) -> None:
        self._plan = plan
        self._clock = clock
        expected = {point: each for point, each in plan.expected.items() if each.clock == clock}
        self._width, self._cores = 1, 1
        """How many points run at once, and how many guests each of them may use."""
        if clock == "virtual" and expected:
            with POOL:
                room = POOL.room(round(statistics.mean(guest_bytes(e.members_bytes) for e in expected.values())))
            # A point keeps to its own guests, as a guest that changes points must build its network anew.
            self._width = min(room, len(expected))
            self._cores = room // self._width
            # A virtual clock does not drift, so the longest can go first, and no core waits long at the end.
            expected = dict(sorted(expected.items(), key=lambda pair: -pair[1].seconds))
        runs = {point: len(each.policies) * each.run.repeats for point, each in plan.scenarios.items()}
        self._left_s = {point: each.seconds / min(self._cores, runs[point]) for point, each in expected.items()}
        self._began: dict[str, float] = {}
        # The estimates are for a usual machine, and are corrected by how this one has done so far.
        self._spent_s = self._expected_s = 1.0

    def left_s(self) -> float:
        now, pace = time.monotonic(), self._spent_s / self._expected_s
        each_s = [
            max(1.0, own_s * pace - now + self._began.get(point, now)) for point, own_s in self._left_s.items()
        ]
        boot_s = _BOOT_S if self._clock == "virtual" and each_s and not self._began else 0.0
        return boot_s + max([*each_s, sum(each_s) / self._width])

    def measure(self, say: Say) -> Generator[Point, None, None]:
        if not self._left_s:
            return
        ledger, machine = self._plan.ledger, describe_machine()
        kernel = cache.find().release if self._clock == "virtual" else machine.kernel
        if ledger.is_new(Origin(self._clock, kernel, machine)):
            say("The earlier points ran on an unlike machine or kernel, so the new ones will be judged apart.")
        # Read now, so that a point's scaling does not depend on what its neighbours have taken.
        free_bytes = free_memory_bytes() if self._clock == "virtual" else None
        outcomes = side_by_side(lambda point: self._try(point, say, free_bytes), deque(self._left_s), self._width)
        with POOL, closing(outcomes):
            for point, outcome in outcomes:
                own_s = self._left_s.pop(point)
                if isinstance(outcome, Result):
                    self._spent_s += time.monotonic() - self._began[point]
                    self._expected_s += own_s
                    yield ledger.add(point, outcome, self._plan.folder.path)
                else:
                    yield ledger.fail(point, str(outcome))

    def _try(self, point: str, say: Say, free_bytes: int | None) -> tuple[str, Result | InputError | RunError]:
        """Measure one point, and return its id and its result or error. Several threads may be here at once."""
        self._began[point] = time.monotonic()
        overdue = self._began[point] + _BOOT_S + 2 * self._left_s[point] * self._spent_s / self._expected_s

        def pass_on(line: str) -> None:
            """A point's own progress is too much, unless it explains a long wait."""
            if isinstance(line, Notice) or time.monotonic() > overdue:
                say(f"  Point {point}: {line}")

        scenario, out = self._plan.scenarios[point], self._plan.folder.next_attempt(point)
        try:
            with reporting(pass_on):
                return point, planning.measure(scenario, out, pass_on, self._cores, free_bytes)
        except (InputError, RunError) as error:
            return point, error
