"""Time one collective at several sizes, each with its own scaling, and fit its costs."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from testbed.errors import InputError, RunError
from testbed.model.fit import fit
from testbed.results.format import BenchResult, BenchRow, Status
from testbed.results.measured import repeat_times
from testbed.results.statistics import interval
from testbed.results.store import ResultFolder
from testbed.runner.invocation import ARGUMENTS
from testbed.runner.lock import machine_lock
from testbed.runner.machine import describe_machine, free_memory_bytes
from testbed.runner.scaling import IDEAL_MACHINE, Scaler
from testbed.runner.session import Say, Session, calibrated_lab, require_linux
from testbed.schedulers import BENCH
from testbed.spec.costs import Collective, bandwidths_gbit
from testbed.spec.scenario import Choice, Policy, Scenario
from testbed.spec.units import format_size
from testbed.spec.workload import Layer, Workload

# Nothing hides the emulator's cost here, and the figures are meant to be reused. torch also copies an all-gather's
# result while the links idle, for about the share of the time that the links use of the machine's capacity.
_STRAIN: dict[str, Any] = {"collective_cost": 0.025}
_ALL_GATHER_STRAIN: dict[str, Any] = {"collective_cost": 0.012, "capacity_used": 0.006}


def bench(
    scenario: Scenario, collective: Collective, sizes: Sequence[int], out: str | os.PathLike[str] | None, say: Say
) -> BenchResult:
    require_linux()
    if len(scenario.jobs) > 1:
        raise InputError(f"bench times one job, and the scenario {scenario.name!r} has {len(scenario.jobs)}")
    if (job := scenario.jobs[0]).servers or job.compute_jitter or job.straggler != 1:
        raise InputError("bench times a collective, so it takes no servers, compute jitter or straggler")
    workers, free = len(scenario.jobs[0].ranks), free_memory_bytes()
    strain = _ALL_GATHER_STRAIN if collective == "all-gather" else _STRAIN
    scalers = [Scaler(_for_size(scenario, collective, size), free, **strain) for size in sizes]
    for scaler in scalers:
        scaler.check(scaler.choose(IDEAL_MACHINE), IDEAL_MACHINE)
    rows: list[BenchRow] = []
    with ResultFolder(out, collective) as folder, machine_lock(say):
        began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
        with calibrated_lab(scalers[0].scenario, say) as (lab, calibration):
            sessions = [Session(scaler, lab, calibration, say) for scaler in scalers]
            setup_s = time.monotonic() - began

            def save(status: Status, error: str | None = None) -> BenchResult:
                points = [(row.bytes, row.ms / 1000) for row in rows if row.trusted]
                result = BenchResult(
                    status=status,
                    error=error,
                    started=started,
                    command=ARGUMENTS.get(),
                    folder=str(folder.path),
                    collective=collective,
                    workers=workers,
                    rows=tuple(rows),
                    fit=fit(collective, workers, points, "testbed bench"),
                    calibration=calibration,
                    machine=describe_machine(),
                    setup_s=setup_s,
                    wall_s=time.monotonic() - began,
                    scenario=scalers[0].scenario,
                )
                folder.save(result)
                return result

            try:
                for scaler, session in zip(scalers, sessions, strict=True):
                    session.run()
                    rows.append(_row(scaler, session, collective))
                    save("unfinished")
            except (RunError, KeyboardInterrupt) as error:
                if rows:
                    save(*(("failed", str(error)) if isinstance(error, RunError) else ("interrupted", None)))
                    say(f"The sizes that finished are kept in {folder.path}")
                raise
            return save("complete")


def _for_size(scenario: Scenario, collective: Collective, size: int) -> Scenario:
    tensor = Layer(name=collective, bytes=size, forward_ms=0, backward_ms=0)
    job = scenario.jobs[0].model_copy(
        update={"workload": Workload(name=collective, source="bench", layers=(tensor,)), "training": None}
    )
    policy = Policy(
        name=f"{collective} of {format_size(size)}",
        role="baseline",
        scheduler=Choice(name=BENCH, settings={"collective": collective}),
        queue=Choice(name="fifo"),
    )
    return scenario.model_copy(update={"description": "", "jobs": (job,), "policies": (policy,), "costs": None})


def _row(scaler: Scaler, session: Session, collective: Collective) -> BenchRow:
    job, ((forecast,),) = scaler.scenario.jobs[0], scaler.forecasts.values()
    size = job.workload.bytes
    times = interval(repeat_times(scaler.scenario, session.runs))
    algbw, busbw = bandwidths_gbit(collective, len(job.ranks), size, times.median / 1000)
    doubts = tuple(f"repeat {run.repeat}: {doubt}" for run in session.runs for doubt in run.doubts)
    return BenchRow(
        bytes=size,
        ms=times.median,
        interval_ms=times,
        predicted_ms=1000 * forecast.iteration_s,
        algbw_gbit=algbw,
        busbw_gbit=busbw,
        trusted=not doubts,
        doubts=doubts,
        scaling=session.scaling,
        tcp=session.tcp,
        runs=tuple(session.runs),
        discarded=tuple(session.discarded),
    )
