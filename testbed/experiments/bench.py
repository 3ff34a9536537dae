"""Time one collective at several sizes, each with its own scaling, and fit its costs."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any, NamedTuple

from testbed.analysis.statistics import RESOLUTION, interval
from testbed.analysis.store import ResultFolder
from testbed.analysis.summary import repeat_times
from testbed.backends.machine import describe_machine, free_memory_bytes
from testbed.collectives.fit import fit
from testbed.core.errors import InputError, RunError
from testbed.core.units import format_size
from testbed.experiments.calibration import calibrate
from testbed.experiments.clocks import Say, running_clock
from testbed.experiments.invocation import ARGUMENTS
from testbed.experiments.session import Session
from testbed.schedulers import BENCH
from testbed.schema.costs import Collective, bus_factor
from testbed.schema.result import BenchResult, BenchRow, Status
from testbed.schema.scenario import Choice, Policy, Scenario
from testbed.schema.workload import Layer, Workload
from testbed.validity.scaling import IDEAL_MACHINE, Scaler
from testbed.workloads.split.layout import exchanges

# Nothing hides the emulator's cost here, and the figures are meant to be reused. torch also copies an all-gather's
# result while the links idle, for about the share of the time that the links use of the machine's capacity.
_STRAIN: dict[str, Any] = {"collective_cost": 0.025}
_ALL_GATHER_STRAIN: dict[str, Any] = {"collective_cost": 0.012, "capacity_used": 0.006}


class _Probe(NamedTuple):
    scenario: Scenario
    bytes: int
    bus_factor: float
    strain: dict[str, Any]
    traffic: str | None = None


def bench(
    scenario: Scenario, collective: Collective, sizes: Sequence[int], out: str | os.PathLike[str] | None, say: Say
) -> BenchResult:
    strain = _ALL_GATHER_STRAIN if collective == "all-gather" else _STRAIN
    factor = bus_factor(collective, len(scenario.jobs[0].ranks))
    probes = [_Probe(_for_size(scenario, collective, size), size, factor, strain) for size in sizes]
    return _bench(scenario, collective, probes, out, say)


def bench_traffic(scenario: Scenario, out: str | os.PathLike[str] | None, say: Say) -> BenchResult:
    """Time each kind of a parallel job's traffic at its own size, in all of its groups at once."""
    job, probes = scenario.jobs[0], []
    assert job.parallel
    for traffic, exchange in exchanges(job.parallel, job.workload.layers).items():
        policy = _policy(f"{traffic}, {format_size(exchange.bytes)}", {"traffic": traffic})
        own = scenario.model_copy(update={"description": "", "policies": (policy,)})
        strain = _ALL_GATHER_STRAIN if exchange.kind == "all-gather" else _STRAIN
        probes.append(_Probe(own, exchange.bytes, exchange.bus_factor, strain, traffic))
    return _bench(scenario, "all-reduce", probes, out, say)


def _bench(
    scenario: Scenario,
    collective: Collective,
    probes: Sequence[_Probe],
    out: str | os.PathLike[str] | None,
    say: Say,
) -> BenchResult:
    if len(scenario.jobs) > 1:
        raise InputError(f"bench times one job, and the scenario {scenario.name!r} has {len(scenario.jobs)}")
    if (job := scenario.jobs[0]).servers or job.compute_jitter or job.straggler != 1:
        raise InputError("bench times a collective, so it takes no servers, compute jitter or straggler")
    began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    rows: list[BenchRow] = []
    with ExitStack() as cleanup:
        clock = cleanup.enter_context(running_clock(probes[0].scenario, say))
        scalers = [clock.scaler.checked(probe.scenario, free_memory_bytes(), aims=probe.strain) for probe in probes]
        folder = cleanup.enter_context(ResultFolder(out, "traffic" if probes[0].traffic else collective))
        memory_bytes = max(scaler.memory_bytes(scaler.choose(IDEAL_MACHINE)) for scaler in scalers)
        backend = cleanup.enter_context(clock.backend(probes[0].scenario, memory_bytes, say))
        calibration = calibrate(backend, probes[0].scenario)
        sessions = [Session(scaler, backend, calibration, say) for scaler in scalers]
        workers, setup_s = len(job.ranks), time.monotonic() - began

        def save(status: Status, error: str | None = None) -> BenchResult:
            points = [(row.bytes, row.ms / 1000) for row in rows if row.trusted and not row.traffic]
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
                clock=backend.clock,
                kernel=backend.kernel,
                machine=describe_machine(),
                setup_s=setup_s,
                wall_s=time.monotonic() - began,
                scenario=scalers[0].scenario,
            )
            folder.save(result)
            return result

        try:
            for probe, scaler, session in zip(probes, scalers, sessions, strict=True):
                session.run()
                rows.append(_row(probe, scaler, session))
                save("unfinished")
        except (RunError, KeyboardInterrupt) as error:
            if rows:
                save(*(("failed", str(error)) if isinstance(error, RunError) else ("interrupted", None)))
                say(f"The sizes that finished are kept in {folder.path}")
            raise
        return save("complete")


def _for_size(scenario: Scenario, collective: Collective, size: int) -> Scenario:
    tensor = Layer(name=collective, bytes=size, forward_ms=0, backward_ms=0)
    workload = Workload(name=collective, source="bench", layers=(tensor,))
    job = scenario.jobs[0].model_copy(update={"workload": workload, "training": None, "parallel": None})
    policy = _policy(f"{collective} of {format_size(size)}", {"collective": collective})
    return scenario.model_copy(update={"description": "", "jobs": (job,), "policies": (policy,), "costs": None})


def _policy(name: str, settings: dict[str, Any]) -> Policy:
    return Policy(
        name=name, role="baseline", scheduler=Choice(name=BENCH, settings=settings), queue=Choice(name="fifo")
    )


def _row(probe: _Probe, scaler: Scaler, session: Session) -> BenchRow:
    ((forecast,),) = scaler.forecasts.values()
    times = interval(repeat_times(scaler.scenario, session.runs), RESOLUTION[session.backend.clock])
    algbw = 8 * probe.bytes / times.median / 1e6
    doubts = tuple(f"repeat {run.repeat}: {doubt}" for run in session.runs for doubt in run.doubts)
    return BenchRow(
        traffic=probe.traffic,
        bytes=probe.bytes,
        ms=times.median,
        interval_ms=times,
        predicted_ms=1000 * forecast.iteration_s,
        algbw_gbit=algbw,
        busbw_gbit=algbw * probe.bus_factor,
        trusted=not doubts,
        doubts=doubts,
        scaling=session.scaling,
        tcp=session.tcp,
        runs=tuple(session.runs),
        discarded=tuple(session.discarded),
    )
