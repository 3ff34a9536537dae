"""Try everything that the emulation needs, ending with a real all-reduce."""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from testbed.backends.emulation.features import FEATURES, SANDBOX, WITHOUT_LINUX
from testbed.backends.lock import machine_lock
from testbed.backends.machine import version
from testbed.backends.sandbox import Sandbox
from testbed.errors import TestbedError
from testbed.queues import QUEUES
from testbed.resolve import resolve
from testbed.runner.calibrate import calibrate
from testbed.spec.units import format_rate

_REINSTALL = "Install the testbed again, with scripts/run or `pip install .` in its folder."


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str = ""
    remedy: str = ""
    required: bool = True


def examine(say: Callable[[str], None]) -> Iterator[Check]:
    """Stops after the first group of checks with a failure, as the later ones build on it."""
    for group in (_installation, _kernel, _all_reduce):
        checks = list(group(say))
        yield from checks
        if not all(check.ok for check in checks if check.required):
            return


def _installation(_: Callable[[str], None]) -> Iterator[Check]:
    linux = sys.platform == "linux"
    yield Check("Linux", linux, sys.platform, "" if linux else WITHOUT_LINUX)
    for package in ("torch", "mininet", "pyroute2") if linux else ():
        found = version(package)
        yield Check(package, bool(found), found or "not installed", "" if found else _REINSTALL)


def _kernel(say: Callable[[str], None]) -> Iterator[Check]:
    try:
        with Sandbox(say) as sandbox:
            failures = sandbox.probe()
    except TestbedError as error:
        failures = {SANDBOX: str(error).removesuffix(FEATURES[SANDBOX]).strip()}
    for feature, failure in {SANDBOX: None, **failures}.items():
        remedy = FEATURES.get(feature) or _without(feature)
        yield Check(feature, not failure, failure or "", remedy if failure else "", feature in FEATURES)


def _without(feature: str) -> str:
    """What to do about an optional feature."""
    for name, queue in QUEUES.items():
        if queue.needs == feature:
            return f"Only the queue {name} needs it, and the policy {queue.nearest} is the nearest without it."
    return "A relay makes delay and loss in its place."


def _all_reduce(say: Callable[[str], None]) -> Iterator[Check]:
    name, scenario = "gloo over Mininet", resolve(None, {})
    try:
        with machine_lock(say), Sandbox(say) as sandbox:
            sandbox.build(scenario)
            speed = calibrate(sandbox, scenario)
    except TestbedError as error:
        yield Check(name, False, str(error), _REINSTALL)
    else:
        rate = format_rate(8 * speed.capacity_bytes_per_s)
        yield Check(name, True, f"4 ranks: {rate} in all, {1000 * speed.collective_s:.1f} ms per small all-reduce")
