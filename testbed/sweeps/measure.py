"""Measure one point, and tell beforehand what that takes. Nothing here knows of the other points."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from testbed.errors import InputError, MachineError
from testbed.results.format import Calibration, Result
from testbed.results.repeats import first_repeats
from testbed.runner import comparison
from testbed.runner.clocks import Say, choose_clock
from testbed.runner.scaling import IDEAL_MACHINE, Scaler
from testbed.runner.virtual_scaling import VirtualScaler
from testbed.spec.packets import impaired_links, may_drop
from testbed.spec.scenario import Clock, Scenario

_SETUP_S = 3.0
_USUAL_MEMORY_BYTES = 8 * 2**30


class Expected(NamedTuple):
    """What a point takes on a usual machine, without retries."""

    clock: Clock
    seconds: float
    """On the virtual clock, with one core."""
    members_bytes: float
    """The memory that the ranks of one run need together."""
    problem: str | None = None
    """Why it would be refused."""


def measure(
    scenario: Scenario, out: Path, say: Say, cores: int | None = None, free_bytes: int | None = None
) -> Result:
    return comparison.compare(scenario, out, say, quickest=_quickest(scenario), cores=cores, free_bytes=free_bytes)


def expect(scenario: Scenario) -> Expected:
    """The scenario's clock is no longer `auto`."""
    clock: Clock = "virtual" if scenario.run.clock == "virtual" else "real"
    calibration, members_bytes = _usual_calibration(scenario, clock), 0.0
    try:
        with suppress(MachineError):  # another machine may measure it
            choose_clock(scenario)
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
    """Roughly that of two cores of a 2.6 GHz Xeon, or that of a guest on any machine."""
    ranks = max(len(job.ranks) for job in scenario.jobs)
    four_ranks_s, capacity = (3e-4, 7.8e10) if clock == "virtual" else (1.7e-3, 4.5e9)
    collective_s = four_ranks_s * ranks * (ranks - 1) / 12
    if impaired_links(scenario.topology) and clock == "real":  # a guest needs no relay
        collective_s, capacity = 2 * collective_s, capacity / 6
    if may_drop(scenario.topology):
        capacity /= 4
    return Calibration(
        collective_s=collective_s, capacity_bytes_per_s=capacity, round_trip_s=collective_s / (2 * ranks - 2)
    )
