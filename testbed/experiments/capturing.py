"""Capture a trial's packets into the result's folder, and measure what capturing did to its times.

The backend records the packets and sends them here in pieces. The same trial is also run without capture, and the
checks doubt a run whose time differs between the two.
"""

import base64
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from testbed.analysis.store import ResultFolder
from testbed.backends.base import Backend
from testbed.backends.channel import Message
from testbed.core.errors import InputError, RunError
from testbed.core.timeline import trim_marks
from testbed.core.units import format_size, parse_size
from testbed.runtime.trial import CAPTURE_LIMIT_BYTES, Trial, TrialReport
from testbed.simulator.predict import iteration_times_s

_LIMIT = "TESTBED_CAPTURE_LIMIT"
_LEAST_LIMIT_BYTES = 1000


def limit_bytes() -> int:
    """The size at which a capture ends. Raises InputError if the environment sets a bad one."""
    try:
        size = parse_size(text) if (text := os.environ.get(_LIMIT)) else CAPTURE_LIMIT_BYTES
    except ValueError as error:
        raise InputError(f"{_LIMIT}: {error}") from None
    if size < _LEAST_LIMIT_BYTES:
        raise InputError(f"{_LIMIT}: give at least 1kB, or unset it")
    return size


def describe_limit() -> str:
    return f"Capturing up to {format_size(limit_bytes())} a run."


@contextmanager
def receiving(folder: ResultFolder, name: str) -> Iterator[Callable[[Message], None]]:
    """Give the function that writes a capture's pieces. Under sudo, a file of the sandbox's would be root's."""
    with folder.open_log(name) as file:

        def add(message: Message) -> None:
            data = memoryview(base64.b64decode(message["data"]))
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError as error:
                raise RunError(f"cannot write {folder.path / name}: {error.strerror}") from None

        try:
            yield add
        finally:
            if not file.tell():  # the run failed
                (folder.path / name).unlink(missing_ok=True)


def run_captured(backend: Backend, trial: Trial, folder: ResultFolder, title: str, *, steady: bool) -> TrialReport:
    """Run the trial with capture and, to compare its times with, without."""
    name = folder.capture_name(title)
    with receiving(folder, name) as add:
        report, change = with_and_without(backend, trial, add, steady=steady)
    assert report.capture
    capture = report.capture.model_copy(update={"file": name, "time_change": change})
    return report.model_copy(update={"capture": capture})


def with_and_without(
    backend: Backend, trial: Trial, add: Callable[[Message], None], *, steady: bool
) -> tuple[TrialReport, float]:
    """Return the report with capture, and the largest change that it made to a job's iteration time."""
    plain = backend.run(trial.model_copy(update={"capture": False}))
    captured = backend.run(trial.model_copy(update={"capture": True, "capture_limit_bytes": limit_bytes()}), add)
    pairs = zip(_times_s(trial, captured, steady), _times_s(trial, plain, steady), strict=True)
    return captured, max((with_s / without_s - 1 for with_s, without_s in pairs), key=abs)


def _times_s(trial: Trial, report: TrialReport, steady: bool) -> list[float]:
    jobs = [
        [ranks[rank].timeline.model_copy(update={"marks_s": [*ranks[rank].timeline.marks_s]}) for rank in workers]
        for workers, ranks in zip((job.plan.workers for job in trial.jobs), report.jobs, strict=True)
    ]
    trim_marks(jobs, trial.iterations, trial.span_s)
    return [(statistics.median if steady else statistics.mean)(iteration_times_s(workers)) for workers in jobs]
