"""Time one collective at several sizes, or a split model's own traffic, and fit the costs.

Each row of the result is a small scenario of its own, whose one policy sends nothing but that collective. The rows
share a network and a calibration, and each has its own scaling. Hosts that are real, or not ideal, are then probed.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from testbed.analysis.statistics import RESOLUTION, interval
from testbed.analysis.store import Out, ResultFolder
from testbed.analysis.summary import repeat_times
from testbed.collectives import algorithm_of
from testbed.collectives.costs import fit
from testbed.core.errors import OptionError
from testbed.core.progress import Say
from testbed.core.units import format_size
from testbed.experiments.host_probe import write_host_model
from testbed.experiments.lifecycle import Header, Lifecycle
from testbed.experiments.platforms import Platform, calibrate, one_collective, running_clock
from testbed.experiments.trials import TrialRunner
from testbed.schedulers.measuring import bench_policy
from testbed.schema.result import BenchResult, BenchRow
from testbed.schema.scenario import Scenario
from testbed.workloads import workload_of

# Nothing hides the emulator's cost here, and the figures are meant to be reused, so the scaling aims lower than
# usual. Where torch copies the result, the links idle for about the share of the machine's capacity that they use.
_AIMS = {"collective_cost": 0.025}
_AIMS_WITH_COPYING = {"collective_cost": 0.012, "capacity_used": 0.006}


class _Case(NamedTuple):
    """What one row of the result times."""

    scenario: Scenario
    collective: str
    bytes: int
    bus_factor: float
    traffic: str | None = None


def bench(
    scenario: Scenario, collective: str, sizes: Sequence[int], out: Out, say: Say, platform: Platform | None = None
) -> BenchResult:
    """Time a collective among all of the job's ranks, at each of these sizes. Without a `platform`, emulate it."""
    check_collective(scenario, collective)
    bus_factor = algorithm_of(collective).bus_factor(len(scenario.jobs[0].ranks))
    cases = [_Case(one_collective(scenario, collective, size), collective, size, bus_factor) for size in sizes]
    return _measure(cases, collective, ResultFolder(out, collective), say, platform)


def check_collective(scenario: Scenario, collective: str) -> None:
    """Refuse a collective whose times would be taken for those of the job's algorithm, which it does not use."""
    if collective != "all-reduce" and (algorithm := scenario.jobs[0].algorithm) != "ring":
        reason = f"the algorithm {algorithm} is an all-reduce, and cannot carry {collective}"
        raise OptionError("collective", f"{reason}: leave this out, or give --algorithm ring")


def bench_traffic(scenario: Scenario, out: Out, say: Say) -> BenchResult:
    """Time each kind of a split model's traffic at its own size, in all of its groups at once."""
    cases = []
    for traffic, exchange in workload_of(scenario.jobs[0]).exchanges.items():
        policy = bench_policy(f"{traffic}, {format_size(exchange.bytes)}", traffic=traffic)
        own = scenario.model_copy(update={"description": "", "policies": (policy,)})
        cases.append(_Case(own, exchange.kind, exchange.bytes, exchange.bus_factor, traffic))
    return _measure(cases, "all-reduce", ResultFolder(out, "traffic"), say)


def _measure(
    cases: Sequence[_Case], collective: str, folder: ResultFolder, say: Say, platform: Platform | None = None
) -> BenchResult:
    """Go through the steps of `compare.measure`, with a scaler and a runner for each case."""
    first, rows = cases[0].scenario, list[BenchRow]()
    workers = len(first.jobs[0].ranks)

    def so_far(header: Header) -> BenchResult | None:
        if not rows:
            return None
        points = [(row.bytes, row.ms / 1000) for row in rows if row.trusted and not row.traffic]
        costs = fit(collective, workers, points, "testbed bench")
        return BenchResult(
            **header,
            collective=collective,
            workers=workers,
            rows=tuple(rows),
            fit=costs,
            scenario=first,
            hosts=hosts,
        )

    with ExitStack() as held:
        lifecycle = Lifecycle(held.enter_context(folder), say)
        platform = platform or held.enter_context(running_clock(first, say))
        aims = [_AIMS_WITH_COPYING if algorithm_of(case.collective).copies_result else _AIMS for case in cases]
        scalers = [platform.scaler(case.scenario, aims=own) for case, own in zip(cases, aims, strict=True)]
        backend = held.enter_context(platform.backend(scalers, say))
        calibration = calibrate(backend, first)
        hosts = platform.real_hosts(first, calibration)
        runners = [TrialRunner(platform, backend, calibration, scaler, say) for scaler in scalers]
        lifecycle.note_setup(backend, calibration, platform.machine())

        def time_each() -> Generator[None, None, None]:
            for case, runner in zip(cases, runners, strict=True):
                for _ in runner.run():
                    pass  # only whole rows are stored
                rows.append(_row(case, runner))
                yield

        result = lifecycle.run(time_each(), so_far, kept=f"The sizes that finished are kept in {folder.path}")
        if hosts or not first.topology.host_model.ideal:
            write_host_model(result, platform, backend, say)
        return result


def _row(case: _Case, runner: TrialRunner) -> BenchRow:
    ((forecast,),) = runner.scaler.forecasts.values()
    times = interval(repeat_times(case.scenario, runner.runs), RESOLUTION[runner.backend.clock])
    algbw = 8 * case.bytes / times.median / 1e6
    doubts = tuple(f"repeat {run.repeat}: {doubt}" for run in runner.runs for doubt in run.doubts)
    return BenchRow(
        traffic=case.traffic,
        bytes=case.bytes,
        ms=times.median,
        interval_ms=times,
        predicted_ms=1000 * forecast.iteration_s,
        algbw_gbit=algbw,
        busbw_gbit=algbw * case.bus_factor,
        trusted=not doubts,
        doubts=doubts,
        scaling=runner.scaling,
        tcp=runner.tcp,
        runs=tuple(runner.runs),
        discarded=tuple(runner.discarded),
    )
