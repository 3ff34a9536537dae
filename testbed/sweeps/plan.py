"""A sweep that is ready to run: its points, what its folder already holds, and how long the rest will take."""

import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from testbed.errors import InputError
from testbed.results.format import Result
from testbed.results.repeats import first_repeats
from testbed.results.sweep_format import SweepResult
from testbed.results.sweep_store import SweepFolder
from testbed.spec.scenario import Clock, Scenario
from testbed.sweeps.forecast import curves, predict_points
from testbed.sweeps.grid import Grid, fingerprint, read_grid
from testbed.sweeps.ledger import Ledger
from testbed.sweeps.parallel import spread

if TYPE_CHECKING:
    from testbed.sweeps.measure import Expected

PathLike = str | os.PathLike[str]


@dataclass
class Plan:
    grid: Grid
    ledger: Ledger
    folder: SweepFolder
    scenarios: dict[str, Scenario]
    """By point, and none in a predicted sweep. They are resolved first, as a file may be edited during the run."""
    retry: bool

    def take_up(self) -> None:
        """Read what the folder holds. Raises InputError if that belongs to another sweep."""
        ledger, earlier = self.ledger, self.folder.earlier()
        if earlier:
            self._check_same_grid(earlier)
            ledger.started, ledger.earlier_s = earlier.started, earlier.wall_s
        for point in self.folder.stored_ids():
            for found in self.folder.attempts(point):
                if isinstance(found, InputError):
                    ledger.unreadable.append(f"{found}. It is left as it is, and not used.")
                elif point not in self.scenarios or fingerprint(found.scenario) != fingerprint(
                    self.scenarios[point]
                ):
                    raise InputError(f"{found.folder} holds a point of another sweep: choose another --out")
                elif found.status == "complete":
                    if self.scenarios[point].run.clock not in ("auto", found.clock):
                        raise InputError(
                            f"{self.folder.path} holds points that were measured on the {found.clock} clock: "
                            f"resume it with --clock {found.clock}, or choose another --out"
                        )
                    if _has_the_repeats(found, self.scenarios[point]):
                        ledger.add(point, found, self.folder.path)
                        break

    def choose_clocks(self, say: Callable[[str], None], *, try_here: bool) -> None:
        """Replace `auto` by one clock for all its points, so that they can be judged together.

        Call it after `take_up`. With `try_here`, a guest must also start here. Without, nothing is run.
        """
        from testbed.runner.clocks import RealClock, choose_clock, running_clock

        automatic = {point: each for point, each in self.scenarios.items() if each.run.clock == "auto"}
        earlier = (self.ledger.points[point].clock for point in automatic)
        left = [automatic[point] for point in self._left() if point in automatic]
        if clock := next(filter(None, earlier), None):
            if clock == "real" and left:
                say("Using the real clock: the earlier points of this sweep were measured on it.")
        elif sys.platform != "linux" or any(isinstance(choose_clock(each, say), RealClock) for each in left):
            clock = "real"
        elif try_here and left:
            with running_clock(left[0], say) as running:
                clock = "real" if isinstance(running, RealClock) else "virtual"
        for point, each in automatic.items():
            run = each.run.model_copy(update={"clock": clock or "virtual"})
            self.scenarios[point] = each.model_copy(update={"run": run})

    @property
    def clocks(self) -> set[Clock]:
        """Those of the points that are left."""
        return {each.clock for each in self.expected.values()}

    @cached_property
    def expected(self) -> dict[str, "Expected"]:
        """The points that are left. It forks, so ask for it after `choose_clocks` and while no guest exists.

        They are in shuffled order, so that a drift of the machine cannot pass for an effect of an axis.
        """
        from testbed.sweeps.measure import expect  # a predicted sweep should not wait for the runner's imports

        left = self._left()
        return dict(zip(left, spread(lambda point: expect(self.scenarios[point]), left), strict=True))

    def _left(self) -> list[str]:
        order = random.Random(self.grid.seed).sample(list(self.scenarios), len(self.scenarios))
        points = [self.ledger.points[point] for point in order]
        return [
            point.id for point in points if point.status == "pending" or (self.retry and point.trusted is False)
        ]

    def _check_same_grid(self, earlier: SweepResult) -> None:
        before = {each.name: each.fingerprint for each in earlier.series}
        now = {each.name: each.fingerprint for each in self.ledger.series}
        rates = [
            [point.settings.get("rate") for point in each] for each in (earlier.points, self.ledger.points.values())
        ]
        if not self.scenarios:
            why = "it was measured, and this one is predicted"
        elif list(before) != list(now) or rates[0] != rates[1]:
            why = "its points are not these"
        elif changed := [name for name in now if now[name] != before[name]]:
            why = f"the settings or the files of {changed[0]} have changed"
        else:
            return
        raise InputError(
            f"{self.folder.path} holds another sweep: {why}. Choose another --out, or resume it: {earlier.command}"
        )


def make_plan(
    scenario: PathLike | None, flags: Mapping[str, Any], *, predict: bool, out: PathLike | None, retry: bool
) -> Plan:
    """It writes nothing. Raises InputError."""
    if retry and (predict or out is None):
        raise InputError(
            "--retry measures an earlier sweep's untrusted points again: give its --out, and no --predict"
        )
    folder = SweepFolder(out, "sweep")
    grid = read_grid(scenario, flags, predicted=predict, spare_seed=_seed(folder))
    spots = grid.spots
    points = predict_points(spots)
    predicted_curves = curves(grid.lines, points, measured=not predict)
    if predict:
        return Plan(grid, Ledger(grid, "predicted", points, predicted_curves), folder, {}, retry)
    scenarios = {spot.id: grid.scenario(spot) for spot in spots}
    points = [point if point.error else point.model_copy(update={"status": "pending"}) for point in points]
    return Plan(grid, Ledger(grid, "measured", points, predicted_curves), folder, scenarios, retry)


def _has_the_repeats(found: Result, wanted: Scenario) -> bool:
    """A point that stopped when its runs agreed is measured again if --repeats now asks for all of them."""
    return all(len(policy.runs) >= first_repeats(wanted, found.clock) for policy in found.policies)


def _seed(folder: SweepFolder) -> int:
    """A sweep that chose its seed at random resumes with it."""
    if earlier := folder.earlier():
        return earlier.seed
    stored = (found for point in folder.stored_ids() for found in folder.attempts(point))
    return next((found.scenario.run.seed for found in stored if isinstance(found, Result)), random.randrange(2**31))
