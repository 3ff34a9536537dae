"""Choose the clock that a scenario runs on. The clock then gives the scaler and the backend."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar

from testbed.backends.base import Backend
from testbed.backends.kernel import cache
from testbed.backends.machine import WITHOUT_LINUX, machine_lock
from testbed.backends.sandbox import Sandbox
from testbed.backends.virtual.backend import POOL, VirtualBackend, guest_bytes
from testbed.core.errors import InputError, MachineError
from testbed.schema.scenario import Scenario
from testbed.validity.scaling import Scaler
from testbed.validity.virtual_scaling import VirtualScaler

Say = Callable[[str], None]


class Clock(ABC):
    scaler: ClassVar[type[Scaler]]

    @abstractmethod
    def backend(self, scenario: Scenario, members_bytes: float, say: Say) -> AbstractContextManager[Backend]:
        """The backend for this scenario's network. `members_bytes` is the memory that its ranks need together."""


class RealClock(Clock):
    scaler = Scaler

    @contextmanager
    def backend(self, scenario: Scenario, members_bytes: float, say: Say) -> Iterator[Backend]:
        with machine_lock(say), built_sandbox(scenario, say) as sandbox:
            yield sandbox


class VirtualClock(Clock):
    scaler = VirtualScaler

    def __init__(self, kernel: cache.Kernel, cores: int | None = None) -> None:
        self.kernel = kernel
        self._cores = cores or len(os.sched_getaffinity(0))

    def backend(self, scenario: Scenario, members_bytes: float, say: Say) -> AbstractContextManager[Backend]:
        runs = len(scenario.policies) * scenario.run.repeats
        backend = VirtualBackend(self.kernel, scenario, members_bytes, min(runs, self._cores))
        guests = f"{backend.width} guests" if backend.width > 1 else "a guest"
        say(f"Building the network on the virtual clock, in {guests} of Linux {self.kernel.release}.")
        return nullcontext(backend)


@contextmanager
def running_clock(scenario: Scenario, say: Say, cores: int | None = None) -> Iterator[Clock]:
    """As `choose_clock`, but a virtual clock has also shown that it starts here, and its guests last meanwhile."""
    clock = choose_clock(scenario, say, cores)
    with POOL:
        if isinstance(clock, VirtualClock):
            try:
                POOL.try_to_boot(clock.kernel, guest_bytes(0))
            except MachineError as error:
                clock = _fall_back(scenario, error, say)
        yield clock


def choose_clock(scenario: Scenario, say: Say = lambda _: None, cores: int | None = None) -> Clock:
    """`auto` is the virtual clock wherever that can serve. Where it cannot, one line says why."""
    require_linux()
    if scenario.run.clock == "real":
        return RealClock()
    try:
        _check_virtual(scenario)
        return VirtualClock(cache.find(), cores)
    except (InputError, MachineError) as error:
        return _fall_back(scenario, error, say)


def require_linux() -> None:
    if sys.platform != "linux":
        raise MachineError(f"the emulation needs Linux. {WITHOUT_LINUX}")


@contextmanager
def built_sandbox(scenario: Scenario, say: Say) -> Iterator[Sandbox]:
    """Call it with the machine's lock."""
    say("Building the network and calibrating this machine.")
    with Sandbox(say) as sandbox:
        sandbox.build(scenario)
        yield sandbox


def _check_virtual(scenario: Scenario) -> None:
    trained = [job.training for job in scenario.jobs if job.training]
    if any(training.model.device == "cuda" for training in trained):
        raise InputError("CUDA cannot run on the virtual clock; use --device cpu, or the real clock")
    if trained and scenario.run.slow == 1:
        raise InputError(
            "with --slow 1 training runs freely, and on the virtual clock its compute would take no time; "
            "leave --slow out to pace it, or use the real clock"
        )


def _fall_back(scenario: Scenario, error: InputError | MachineError, say: Say) -> Clock:
    if scenario.run.clock == "virtual":
        raise error
    say(f"Using the real clock: {error}.")
    return RealClock()
