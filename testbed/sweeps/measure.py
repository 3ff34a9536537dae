"""Measure one point, and tell beforehand how long that takes. Nothing here knows of the other points."""

from pathlib import Path

from testbed.errors import InputError
from testbed.results.format import Calibration, Result
from testbed.runner import comparison
from testbed.runner.clocks import Say
from testbed.runner.scaling import Scaler
from testbed.spec.packets import impaired_links, may_drop
from testbed.spec.scenario import Scenario

_SETUP_S = 3.0
_USUAL_MEMORY_BYTES = 8 * 2**30


def measure(scenario: Scenario, out: Path, say: Say) -> Result:
    return comparison.compare(scenario, out, say, quickest=True)


def expect(scenario: Scenario) -> tuple[float, str | None]:
    """Its real duration on a usual machine, without retries, and why it would be refused, if so."""
    calibration = _usual_calibration(scenario)
    try:
        scaler = Scaler(scenario, _USUAL_MEMORY_BYTES, quickest=True)
        scaling = scaler.choose(calibration)
        scaler.check(scaling, calibration)
    except InputError as error:
        return 0.0, str(error)
    return _SETUP_S + scaler.duration_s(scaling, calibration), None


def _usual_calibration(scenario: Scenario) -> Calibration:
    """Roughly that of two cores of a 2.6 GHz Xeon."""
    ranks = max(len(job.ranks) for job in scenario.jobs)
    collective_s, capacity = 1.7e-3 * ranks * (ranks - 1) / 12, 4.5e9
    if impaired_links(scenario.topology):
        collective_s, capacity = 2 * collective_s, capacity / 6
    if may_drop(scenario.topology):
        capacity /= 4
    return Calibration(
        collective_s=collective_s, capacity_bytes_per_s=capacity, round_trip_s=collective_s / (2 * ranks - 2)
    )
