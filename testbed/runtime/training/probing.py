"""What `wrap` measures on the real network before it plans, and how it then chooses buckets if asked to."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from testbed.collectives.costs import fit
from testbed.runtime.buffers import Buffers
from testbed.runtime.lanes import Lanes
from testbed.runtime.replay import Replay
from testbed.schedulers.base import Plan
from testbed.schedulers.measuring import PASSES, ProbePlan, fit_curves
from testbed.schema.costs import CostCurve, Costs
from testbed.schema.scenario import Policy
from testbed.simulator.predict import Simulator

_COUNTS = (1, 2, 4, 8, 16, 32)
_WORTH_MORE_BUCKETS = 0.99
_BOOKKEEPING_S = 2e-4
"""What the scheduler and the guards compute for a bucket, as profiled on the built-in Transformer."""
_SMALL_BYTES, _LARGE_BYTES = 1024, 2**23
_PROBES, _SMALL_PROBES = 3, 20


def measure_costs(group: Any, model_bytes: int) -> Costs | None:
    """Fit a line to the times of a small and a large all-reduce."""
    points = []
    for size in (_SMALL_BYTES, min(max(model_bytes, 256 * _SMALL_BYTES), _LARGE_BYTES)):
        probe, times_s = torch.zeros(size // 4, dtype=torch.float32, device="cpu"), []
        for _ in range(_PROBES):
            began = time.perf_counter()
            group.allreduce([probe]).wait()
            times_s.append(time.perf_counter() - began)
        points.append((size, statistics.median(times_s)))
    return fit("all-reduce", group.size(), points, "probes")


def measure_curves(probe: ProbePlan, rank: int, lanes: Lanes) -> tuple[CostCurve, ...]:
    """Replay the probe on the real network."""
    program = probe.program(rank, warmup=PASSES, iterations=0)
    replay: Replay = Replay(
        program, probe.start(rank), lanes, Buffers(probe, rank, 1), slow=1, on_pause=lambda: replay.resume(0)
    )
    return fit_curves(probe, replay.run(time.monotonic()))


def measure_bucket_s(group: Any) -> float:
    """The processor time that one more bucket costs in each step, on gloo's threads too."""
    probe, began = torch.zeros(_SMALL_BYTES // 4, dtype=torch.float32, device="cpu"), time.process_time()
    for _ in range(_SMALL_PROBES):
        group.allreduce([probe]).wait()
    return (time.process_time() - began) / _SMALL_PROBES + _BOOKKEEPING_S


def fastest_plan(simulator: Callable[[str], Simulator], policy: Policy, layers: int, bucket_s: float) -> Plan:
    """Simulate the policy with several numbers of buckets, each of which costs `bucket_s`. More must be faster."""
    counts = sorted({min(count, layers) for count in _COUNTS})
    forecasts = [simulator(str(count)).forecast(policy)[0] for count in counts]
    times_s = [each.iteration_s + len(each.plan.buckets) * bucket_s for each in forecasts]
    return next(
        each.plan
        for each, own_s in zip(forecasts, times_s, strict=True)
        if _WORTH_MORE_BUCKETS * own_s <= min(times_s)
    )
