"""Measure a scenario's policies, and store what comes of it, also if it ends early."""

import os
import time
from datetime import UTC, datetime

from testbed.analysis.prediction import predict
from testbed.analysis.store import ResultFolder
from testbed.analysis.summary import summarise
from testbed.backends.machine import describe_machine, free_memory_bytes
from testbed.core.errors import RunError
from testbed.core.units import format_size
from testbed.experiments.calibration import calibrate
from testbed.experiments.capturing import limit_bytes
from testbed.experiments.clocks import Say, running_clock
from testbed.experiments.invocation import ARGUMENTS
from testbed.experiments.session import Session
from testbed.schema.machine import RealHosts
from testbed.schema.result import Machine, Prediction, Result, Status
from testbed.schema.scenario import Scenario
from testbed.validity.scaling import IDEAL_MACHINE


def compare(
    scenario: Scenario,
    out: str | os.PathLike[str] | None,
    say: Say,
    *,
    quickest: bool = False,
    cores: int | None = None,
    free_bytes: int | None = None,
) -> Result:
    """`cores` and `free_bytes` are for comparisons that share the machine, on the virtual clock."""
    began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    with running_clock(scenario, say, cores) as clock:
        scaler = clock.scaler.checked(scenario, free_bytes or free_memory_bytes(), quickest=quickest)
        if scenario.run.capture:
            say(
                f"Capturing up to {format_size(limit_bytes())} a run. "
                "Each run is also made without capture, to check that its time is the same."
            )
        with (
            ResultFolder(out, scenario.jobs[0].workload.name) as folder,
            clock.backend(scenario, scaler.memory_bytes(scaler.choose(IDEAL_MACHINE)), say) as backend,
        ):
            prediction, machine = predict(scenario), describe_machine()
            calibration = calibrate(backend, scenario)
            session = Session(scaler, backend, calibration, say, folder if scenario.run.capture else None)
            result = run_and_store(session, prediction, folder, say, began, started=started, machine=machine)
    for run in session.runs:
        for gap in run.capture.gaps if run.capture else ():
            say(f"{run.policy}, repeat {run.repeat}: {gap}.")
    return result


def run_and_store(
    session: Session,
    prediction: Prediction,
    folder: ResultFolder,
    say: Say,
    began: float,
    *,
    started: str,
    machine: Machine,
    hosts: RealHosts | None = None,
) -> Result:
    """`began` is `started` on the monotonic clock."""
    scenario, backend, setup_s = prediction.scenario, session.backend, time.monotonic() - began

    def save(status: Status = "unfinished", error: str | None = None) -> Result:
        speedup_over, policies, verdict = summarise(prediction, session.runs, backend.clock, backend.kernel)
        result = Result(
            status=status,
            error=error,
            started=started,
            command=ARGUMENTS.get(),
            folder=str(folder.path),
            workload=prediction.workload,
            closed_forms=prediction.closed_forms,
            speedup_over=speedup_over,
            policies=policies,
            verdict=verdict.model_copy(update={"sentences": verdict.sentences + (hosts.limits if hosts else ())}),
            scaling=session.scaling,
            discarded=tuple(session.discarded),
            tcp=session.tcp,
            probed={scenario.jobs[number].name: curves for number, curves in session.probed.items()},
            calibration=session.calibration,
            clock=backend.clock,
            kernel=backend.kernel,
            machine=machine,
            setup_s=setup_s,
            wall_s=time.monotonic() - began,
            scenario=scenario,
            hosts=hosts,
        )
        folder.save(result)
        return result

    try:
        session.run(folder.save_timelines, after_each=save)
    except RunError as error:
        if session.runs or session.discarded:
            error.result = save("failed", str(error))
        raise
    except KeyboardInterrupt:
        if session.runs or session.discarded:
            save("interrupted")
            say(f"The runs that finished are kept in {folder.path}")
        raise
    return save("complete")
