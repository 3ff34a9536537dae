"""The public Python API. The command line is a thin layer over it."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import SupportsFloat, SupportsIndex, TypedDict, Unpack

from testbed.analysis import prediction as predicted
from testbed.analysis import store
from testbed.core.errors import InputError, RunError, TestbedError
from testbed.core.progress import reporting
from testbed.experiments.sweep.run import sweep as sweep
from testbed.scenario.options import BenchFlags, ProfileFlags
from testbed.scenario.resolve import resolve
from testbed.scenario.source import Source
from testbed.schema.result import BenchResult, Prediction, Result
from testbed.schema.scenario import Scenario
from testbed.schema.sweep import SweepResult as SweepResult
from testbed.schema.workload import ModelChoice, Profiled, Workload
from testbed.workloads.load import check_free, choose_model, save_table

PathLike = str | os.PathLike[str]
BENCH_SIZES = ("1MB", "8MB", "64MB")


class Options(TypedDict, total=False):
    """The command line's flags. Each overrides the scenario file, and None leaves it as it is."""

    workload: PathLike | Workload | None
    train: str | None
    device: str | None
    workers: SupportsIndex | None
    servers: SupportsIndex | None
    compute_jitter: str | None
    straggler: SupportsFloat | None
    buckets: str | SupportsIndex | None
    device_speed: str | None
    batch: SupportsIndex | None
    parallel: str | None
    blocks: SupportsIndex | None
    hidden: SupportsIndex | None
    sequence: SupportsIndex | None
    micro_batches: SupportsIndex | None
    prefetch: SupportsIndex | None
    skew: SupportsFloat | None
    placement: str | Sequence[str] | None
    topology: PathLike | None
    rate: str | None
    delay: str | None
    congestion_control: str | None
    costs: PathLike | None
    policies: Sequence[PathLike] | None
    topk_ratio: SupportsFloat | None
    target_loss: SupportsFloat | None
    target_accuracy: SupportsFloat | None
    iterations: SupportsIndex | None
    repeats: SupportsIndex | None
    seed: SupportsIndex | None
    slow: SupportsFloat | None
    thin: SupportsFloat | None
    capture: bool | None
    clock: str | None


def load_scenario(
    scenario: PathLike | None = None, *, progress: Callable[[str], None] | None = None, **options: Unpack[Options]
) -> Scenario:
    """Resolve a preset's name, a file or the default scenario, and profile any real model. Raises InputError."""
    return resolve(scenario, options, profiler=partial(_profiled, progress))


def predict(
    scenario: Scenario | PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> Prediction:
    """Answer from the model alone, on any system. It is stored only if `out` is given.

    `progress` is called with a line now and then, once the prediction has taken 2 s.
    """
    resolved = _resolved(scenario, options, progress)
    # The folder comes first, so that a bad one is refused before a long simulation.
    place = nullcontext() if out is None else store.ResultFolder(out, resolved.jobs[0].workload.name)
    with place as folder, reporting(progress):
        prediction = predicted.predict(resolved)
        if folder:
            folder.save(prediction)
    return prediction


def compare(
    scenario: Scenario | PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Measure every policy over emulated links, and store the result and its report in `out` or in ./results.

    `progress` is called with each line that the command would print while it runs. Raises InputError,
    MachineError or RunError. An untrusted result is returned like any other: check each policy's `trusted`.
    """
    from testbed.experiments import compare as comparison  # `predict` should not wait for these imports

    say = progress or (lambda _: None)
    try:
        with reporting(progress):
            result = comparison.compare(_resolved(scenario, options, progress), out, say)
    except RunError as error:
        if error.result:
            _report_beside(error.result, say)
        raise
    _report_beside(result, say)
    return result


def bench(
    scenario: Scenario | PathLike | None = None,
    *,
    collective: str | None = None,
    sizes: Sequence[str] | None = None,
    out: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> BenchResult:
    """Time a collective at each size among the scenario's workers, and store the result as `compare` does.

    Without a collective or sizes, a parallel job has each kind of its own traffic timed. For any other job they
    are all-reduce and BENCH_SIZES.
    """
    from testbed.experiments import bench as runner

    resolved, say = _resolved(scenario, options), progress or (lambda _: None)
    if resolved.jobs[0].parallel and collective is None and sizes is None:
        return runner.bench_traffic(resolved, out, say)
    collective, sizes = "all-reduce" if collective is None else collective, BENCH_SIZES if sizes is None else sizes
    flags = Source({"collective": collective, "size": [sizes] if isinstance(sizes, str) else list(sizes)})
    chosen = flags.parse(BenchFlags)
    return runner.bench(resolved, chosen.collective, sorted(set(chosen.size)), out, say)


def profile(
    model: str,
    *,
    out: PathLike | None = None,
    device: str = "cpu",
    batch: SupportsIndex | None = None,
    steps: SupportsIndex = 10,
    threads: SupportsIndex = 1,
    workers: SupportsIndex = 1,
    progress: Callable[[str], None] | None = None,
) -> Workload:
    """Time a real model's layers in another process. `out` is a new file for its workload table."""
    flags = Source(
        {"device": device, "batch": batch, "steps": steps, "threads": threads, "workers": workers}
    ).parse(ProfileFlags)
    if flags.workers > 1 and (flags.threads > 1 or flags.device != "cpu"):
        raise InputError("--workers runs copies with one CPU thread each, so it takes no --threads or GPU")
    choice = choose_model(model, base=Path(), device=flags.device, batch=flags.batch)
    if path := None if out is None else Path(out).expanduser():
        check_free(path)
    workload = _profiled(progress, choice, flags.workers, steps=flags.steps, threads=flags.threads).workload
    if path:
        save_table(workload, path)
    return workload


def write_report(
    folder: PathLike,
    *,
    out: PathLike | None = None,
    figures: PathLike | None = None,
    formats: Sequence[str] = ("svg",),
) -> Path:
    """Write a stored result as one HTML file, by default beside it, and its figures into `figures`."""
    from testbed.report import write  # nothing else should wait for matplotlib

    return write.write_report(folder, out=out, figures=figures, formats=formats)


def load_result(path: PathLike) -> store.Stored:
    """Open a result's folder, or its result.json. Raises InputError."""
    return store.load(path)


def _report_beside(result: Result, say: Callable[[str], None]) -> None:
    try:
        say(f"Report: {write_report(result.folder)}")
    except TestbedError as error:
        say(f"The result is stored, but its report is not: {error}")


def _profiled(
    progress: Callable[[str], None] | None, choice: ModelChoice, workers: int, **settings: int
) -> Profiled:
    from testbed.experiments.profiling import profile_model

    return profile_model(choice, progress or (lambda _: None), workers=workers, **settings)


def _resolved(
    scenario: Scenario | PathLike | None, options: Options, progress: Callable[[str], None] | None = None
) -> Scenario:
    if not isinstance(scenario, Scenario):
        return load_scenario(scenario, progress=progress, **options)
    if any(value is not None for value in options.values()):
        raise TypeError("a resolved Scenario takes no options: pass them to load_scenario")
    return scenario
