"""The life of a measurement, which is the same for `compare`, `bench`, `exec`, `sweep` and real hosts.

A measurement sets itself up, and then goes through its steps. After each step its result is stored as unfinished,
so that even a process that is killed leaves what it had. It ends as complete, failed or interrupted.
"""

import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

from testbed.analysis.statistics import import_scipy
from testbed.analysis.store import ResultFolder, Stored
from testbed.core.errors import RunError, TestbedError
from testbed.core.progress import Say
from testbed.schema.result import Calibration, Machine, Status

if TYPE_CHECKING:  # every command imports this module, also those that need no backend
    from testbed.backends.base import Backend

Header = dict[str, Any]
"""The fields that the lifecycle gives a result, which are those of `schema.result.Measurement`."""
AnyResult = TypeVar("AnyResult", bound=Stored)

_ARGUMENTS: ContextVar[tuple[str, ...]] = ContextVar("arguments", default=())


class Lifecycle:
    """The life of one measurement, which starts when this is made, in a folder that the caller has entered."""

    def __init__(self, folder: ResultFolder, say: Say) -> None:
        self._folder = folder
        self._say = say
        self._began = time.monotonic()
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._known: Header = {"started": started, "command": _ARGUMENTS.get(), "folder": str(folder.path)}

    def note_setup(self, backend: "Backend", calibration: Calibration, machine: Machine) -> None:
        """Note that the set-up is over, and on which clock and machine the measurement runs."""
        self._known |= {
            "setup_s": time.monotonic() - self._began,
            "clock": backend.clock,
            "kernel": backend.kernel,
            "calibration": calibration,
            "machine": machine,
        }

    def run(
        self, steps: Generator[None, None, None], so_far: Callable[[Header], AnyResult | None], *, kept: str = ""
    ) -> AnyResult:
        """Go through the steps, and store the result after each of them and at the end.

        `so_far` makes the result from its header, or returns None while nothing has finished that is worth keeping.
        If the steps end early and something is kept, the user is told `kept`, and a RunError carries the result.
        """

        def store(status: Status, error: str | None = None) -> AnyResult | None:
            if result := so_far(self.header(status, error)):
                self._folder.save(result)
            return result

        import_scipy()
        try:
            with closing(steps):
                for _ in steps:
                    store("unfinished")
        except (RunError, KeyboardInterrupt) as ending:
            if isinstance(ending, RunError):
                result = ending.result = store("failed", str(ending))
            else:
                result = store("interrupted")
            if result and kept:
                self._say(kept)
            raise
        result = store("complete")
        assert result
        return result

    def header(self, status: Status, error: str | None = None) -> Header:
        """The header of a result that is stored now. It has the set-up's fields only after `note_setup`."""
        return {**self._known, "status": status, "error": error, "wall_s": time.monotonic() - self._began}


def report_beside(folder: str, say: Say) -> None:
    """Write the report of a stored result into its folder. The result stands even if that fails."""
    from testbed.report.write import write_report  # a measurement that is refused should not wait for this import

    try:
        say(f"Report: {write_report(folder)}")
    except TestbedError as error:
        say(f"The result is stored, but its report is not: {error}")


def remember(arguments: Sequence[str]) -> None:
    """Keep the command line for the results that it leads to. A call from Python has none."""
    _ARGUMENTS.set(tuple(os.fsencode(word).decode(errors="replace") for word in arguments))
