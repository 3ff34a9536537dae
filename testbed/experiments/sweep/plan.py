"""A sweep that is ready to run: its points, what its folder already holds, and how long the rest will take.

The end of the file measures one point, which is the same on this machine and on a node of a cluster.
"""

import os
import random
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from testbed.analysis.statistics import first_repeats
from testbed.analysis.store import Out
from testbed.analysis.sweep.store import SweepFolder
from testbed.core.concurrency import spread
from testbed.core.errors import InputError, MachineError
from testbed.core.progress import Say
from testbed.experiments import compare
from testbed.experiments.platforms import running_clock, virtual_kernel
from testbed.experiments.sweep.grid import Grid, fingerprint, read_grid
from testbed.experiments.sweep.ledger import Ledger
from testbed.schema.result import Calibration, Result
from testbed.schema.scenario import Clock, Scenario
from testbed.schema.sweep import SweepResult
from testbed.topology.packets import impaired_links
from testbed.validity.scaling import IDEAL_MACHINE, Scaler, VirtualScaler

_SETUP_S = 3.0
_USUAL_MEMORY_BYTES = 8 * 2**30


class Expected(NamedTuple):
    """What a point takes on a usual machine, without retries."""

    clock: Clock
    seconds: float
    """The point's duration. On the virtual clock, that is with one core."""
    members_bytes: float
    """The memory that the ranks of one run need together."""
    problem: str | None = None
    """The reason why the point would be refused."""


@dataclass
class SweepPlan:
    """A sweep's work. After `take_up` and then `choose_clocks`, `expected` has the points that are left."""

    grid: Grid
    ledger: Ledger
    folder: SweepFolder
    scenarios: dict[str, Scenario]
    """The scenario of each point to measure. All are resolved first, as a file may be edited during the run."""
    retry: bool

    def take_up(self) -> None:
        """Read what the folder holds. Raises InputError if that belongs to another sweep."""
        ledger, earlier = self.ledger, self.folder.earlier()
        if earlier:
            self._check_same_grid(earlier)
            ledger.earlier = earlier
        for point in self.folder.stored_ids():
            wanted = self.scenarios.get(point)
            for found in self.folder.attempts(point):
                if isinstance(found, InputError):
                    ledger.unreadable.append(f"{found}. It is left as it is, and not used.")
                elif not wanted or fingerprint(found.scenario) != fingerprint(wanted):
                    raise InputError(f"{found.folder} holds a point of another sweep: choose another --out")
                elif found.status == "complete":
                    if wanted.run.clock not in ("auto", found.clock):
                        raise InputError(
                            f"{self.folder.path} holds points that were measured on the {found.clock} clock: "
                            f"resume it with --clock {found.clock}, or choose another --out"
                        )
                    # A point that stopped when its runs agreed is measured again if --repeats now asks for all.
                    if all(len(policy.runs) >= first_repeats(wanted, found.clock) for policy in found.policies):
                        ledger.add(point, found, self.folder.path)
                        break

    def choose_clocks(self, say: Say, *, try_here: bool) -> None:
        """Replace `auto` by one clock for all its points, so that they can be judged together.

        Call it after `take_up`. With `try_here`, a guest must also start here. Without, nothing is run.
        """
        automatic = {point: each for point, each in self.scenarios.items() if each.run.clock == "auto"}
        earlier = (self.ledger.points[point].clock for point in automatic)
        left = [automatic[point] for point in self._left() if point in automatic]
        if clock := next(filter(None, earlier), None):
            if clock == "real" and left:
                say("Using the real clock: the earlier points of this sweep were measured on it.")
        elif sys.platform != "linux" or not all(virtual_kernel(each, say) for each in left):
            clock = "real"
        elif try_here and left:
            with running_clock(left[0], say) as platform:
                clock = platform.clock
        for point, each in automatic.items():
            run = each.run.model_copy(update={"clock": clock or "virtual"})
            self.scenarios[point] = each.model_copy(update={"run": run})

    @property
    def clocks(self) -> set[Clock]:
        """The clocks of the points that are left."""
        return {each.clock for each in self.expected.values()}

    @cached_property
    def expected(self) -> dict[str, Expected]:
        """What each of the points that are left should take.

        They are in shuffled order, so that a drift of the machine cannot pass for an effect of an axis. This forks,
        so ask for it after `choose_clocks` and while no guest exists.
        """
        left = self._left()
        return dict(zip(left, spread(_expect, [self.scenarios[point] for point in left]), strict=True))

    def _left(self) -> list[str]:
        order = random.Random(self.grid.seed).sample(list(self.scenarios), len(self.scenarios))
        points = [self.ledger.points[point] for point in order]
        return [
            point.id for point in points if point.status == "pending" or (self.retry and point.trusted is False)
        ]

    def _check_same_grid(self, earlier: SweepResult) -> None:
        before = {each.name: each.fingerprint for each in earlier.series}
        now = {each.name: each.fingerprint for each in self.ledger.series}
        old_rates = [point.settings.get("rate") for point in earlier.points]
        rates = [point.settings.get("rate") for point in self.ledger.points.values()]
        if not self.scenarios:
            why = "it was measured, and this one is predicted"
        elif list(before) != list(now) or old_rates != rates:
            why = "its points are not these"
        elif changed := [name for name in now if now[name] != before[name]]:
            why = f"the settings or the files of {changed[0]} have changed"
        else:
            return
        raise InputError(
            f"{self.folder.path} holds another sweep: {why}. Choose another --out, or resume it: {earlier.command}"
        )


def make_plan(
    scenario: str | os.PathLike[str] | None, flags: Mapping[str, Any], *, predict: bool, out: Out, retry: bool
) -> SweepPlan:
    """Read the grid and predict its points. This writes nothing. Raises InputError."""
    if retry and (predict or out is None):
        raise InputError(
            "--retry measures an earlier sweep's untrusted points again: give its --out, and no --predict"
        )
    folder = SweepFolder(out, "sweep")
    grid = read_grid(scenario, flags, predicted=predict, spare_seed=_seed(folder))
    ledger = Ledger(grid, "predicted" if predict else "measured")
    return SweepPlan(
        grid, ledger, folder, {spot.id: grid.scenario(spot) for spot in grid.spots if not predict}, retry
    )


def _seed(folder: SweepFolder) -> int:
    """The seed for a sweep that names none: the one that it had before, or else a random one."""
    if earlier := folder.earlier():
        return earlier.seed
    stored = (found for point in folder.stored_ids() for found in folder.attempts(point))
    return next((found.scenario.run.seed for found in stored if isinstance(found, Result)), random.randrange(2**31))


def measure(
    scenario: Scenario, out: Path, say: Say, cores: int | None = None, free_bytes: int | None = None
) -> Result:
    """Measure one point. On the virtual clock, `cores` and `free_bytes` are its part of the machine."""
    platform = running_clock(scenario, say, cores, free_bytes)
    return compare.measure(scenario, platform, out, say, quickest=_quickest(scenario))


def _expect(scenario: Scenario) -> Expected:
    """Estimate what a point takes, once its clock has been chosen."""
    clock: Clock = "virtual" if scenario.run.clock == "virtual" else "real"
    calibration, members_bytes = _usual_calibration(scenario, clock), 0.0
    try:
        with suppress(MachineError):  # another machine may measure it
            virtual_kernel(scenario, lambda _: None)
        scaler = (VirtualScaler if clock == "virtual" else Scaler)(
            scenario, _USUAL_MEMORY_BYTES, quickest=_quickest(scenario)
        )
        members_bytes = scaler.memory_bytes(scaler.choose(IDEAL_MACHINE))
        scaling = scaler.choose(calibration)
        scaler.check(scaling, calibration)
    except InputError as error:
        return Expected(clock, 0.0, members_bytes, str(error))
    repeat_s = sum(scaler.run_s(policy.name, scaling, calibration) for policy in scenario.policies)
    return Expected(clock, _SETUP_S + first_repeats(scenario, clock) * repeat_s, members_bytes)


def _quickest(scenario: Scenario) -> bool:
    """Shorter iterations cost some accuracy, and on the virtual clock they would save next to no time."""
    return scenario.run.clock != "virtual"


def _usual_calibration(scenario: Scenario, clock: Clock) -> Calibration:
    """A rough calibration: that of two cores of a 2.6 GHz Xeon, or that of a guest on any machine."""
    ranks = max(len(job.ranks) for job in scenario.jobs)
    four_ranks_s, capacity = (3e-4, 7.8e10) if clock == "virtual" else (1.7e-3, 4.5e9)
    collective_s = four_ranks_s * ranks * (ranks - 1) / 12
    if impaired_links(scenario.topology) and clock == "real":  # a guest needs no relay
        collective_s, capacity = 2 * collective_s, capacity / 6
    if scenario.topology.signals_congestion:
        capacity /= 4
    return Calibration(
        collective_s=collective_s, capacity_bytes_per_s=capacity, round_trip_s=collective_s / (2 * ranks - 2)
    )
