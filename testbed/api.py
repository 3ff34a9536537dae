"""The public Python API. The command line is a thin layer over it."""

import os
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

from testbed.resolve import resolve
from testbed.results import predicted, store
from testbed.results.format import BenchResult, Prediction, Result
from testbed.spec.files import BenchFlags
from testbed.spec.scenario import Scenario
from testbed.spec.source import Source

PathLike = str | os.PathLike[str]
BENCH_SIZES = ("1MB", "8MB", "64MB")


class Options(TypedDict, total=False):
    """The command line's flags. Each overrides the scenario file, and None leaves it as it is."""

    workload: PathLike | None
    workers: int | None
    buckets: str | int | None
    device_speed: str | None
    batch: int | None
    placement: str | Sequence[str] | None
    topology: PathLike | None
    rate: str | None
    delay: str | None
    congestion_control: str | None
    costs: PathLike | None
    policies: Sequence[PathLike] | None
    iterations: int | None
    repeats: int | None
    seed: int | None
    slow: float | None
    thin: float | None


def load_scenario(scenario: PathLike | None = None, **options: Unpack[Options]) -> Scenario:
    """Resolve a preset's name or a file, or the default scenario. Raises InputError."""
    return resolve(scenario, options)


def predict(
    scenario: Scenario | PathLike | None = None, *, out: PathLike | None = None, **options: Unpack[Options]
) -> Prediction:
    """Answer from the model alone, on any system. It is stored only if `out` is given."""
    prediction = predicted.predict(_resolved(scenario, options))
    if out is not None:
        with store.ResultFolder(out, prediction.workload.name) as folder:
            folder.save(prediction)
    return prediction


def compare(
    scenario: Scenario | PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Measure every policy over emulated links, and store the result in `out` or a new folder of ./results.

    `progress` is called with each line that the command would print while it runs. Raises InputError,
    MachineError or RunError. An untrusted result is returned like any other: check each policy's `trusted`.
    """
    from testbed.runner import comparison  # `predict` should not wait for these imports

    return comparison.compare(_resolved(scenario, options), out, progress or (lambda _: None))


def bench(
    scenario: Scenario | PathLike | None = None,
    *,
    collective: str = "all-reduce",
    sizes: Sequence[str] = BENCH_SIZES,
    out: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> BenchResult:
    """Time a collective at each size among the scenario's workers, and store the result as `compare` does."""
    from testbed.runner import bench as runner

    flags = Source({"collective": collective, "size": [sizes] if isinstance(sizes, str) else list(sizes)})
    chosen = flags.parse(BenchFlags)
    resolved = _resolved(scenario, options)
    return runner.bench(resolved, chosen.collective, sorted(set(chosen.size)), out, progress or (lambda _: None))


def load_result(path: PathLike) -> Result | Prediction | BenchResult:
    """Open a result's folder, or its result.json. Raises InputError."""
    return store.load(path)


def _resolved(scenario: Scenario | PathLike | None, options: Options) -> Scenario:
    if not isinstance(scenario, Scenario):
        return resolve(scenario, options)
    if any(value is not None for value in options.values()):
        raise TypeError("a resolved Scenario takes no options: pass them to load_scenario")
    return scenario
