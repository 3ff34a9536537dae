"""Ask the model how a comparison would go with faster or slower compute."""

import math
from collections.abc import Collection

from testbed.analysis.prediction import predict
from testbed.analysis.sweep.gains import gaps_to_fill
from testbed.analysis.verdict import PolicyRoles
from testbed.core.errors import TestbedError
from testbed.schema.result import Prediction, Result
from testbed.schema.scenario import Scenario
from testbed.schema.sweep import Curve

_OCTAVES = 3
_MOST_STEPS = 4
"""In each octave."""
_HALVINGS = 3
_MOST_WORK = 6000
"""In buckets simulated. The more of them the policies have, the fewer ratios are tried."""
_WORK_OF_A_CONNECTION = 2
_PLANS_WITH_DELAY = 3
"""Roughly, since a scheduler then simulates several plans to choose one."""


class NoCurveError(Exception):
    """Its text says why."""


def ratio_of(stored: Result | Prediction) -> float:
    return (stored.workload.forward_ms + stored.workload.backward_ms) / stored.workload.transfer_ms


def curve_around(stored: Result | Prediction, names: Collection[str]) -> Curve:
    """The network stays as it is, since delays and measured costs would not scale with its rate."""
    scenario, own = stored.scenario, ratio_of(stored)
    if len(scenario.jobs) > 1 or scenario.background or scenario.topology.schedule:
        raise NoCurveError("with competing traffic or changing links, no single ratio describes the job")
    if not own:
        raise NoCurveError("the workload has no compute")
    planned = [policy.plan.get("buckets") for policy in stored.policies if policy.name in names]
    work = sum(buckets for buckets in planned if isinstance(buckets, int)) + 1 + stored.workload.layers // 4
    job = scenario.jobs[0]
    if job.servers:  # every connection is simulated, and no two share a route
        work *= _WORK_OF_A_CONNECTION * job.workers * job.servers
    elif job.compute_jitter or job.straggler != 1:
        work *= job.workers * scenario.run.iterations * (scenario.run.repeats if job.compute_jitter else 1) // 2
    if any(link.delay_s for link in scenario.topology.links):
        work *= _PLANS_WITH_DELAY
    steps = min(_MOST_STEPS, max(1, _MOST_WORK // (2 * _OCTAVES * work)))
    if work > _MOST_WORK:
        raise NoCurveError("so many buckets or ranks take long to simulate. Use testbed sweep --predict")
    grid = [2 ** (step / steps) for step in range(-_OCTAVES * steps, _OCTAVES * steps + 1)]
    while own < grid[0]:
        grid.insert(0, grid[0] / 2)
    while own > grid[-1]:
        grid.append(grid[-1] * 2)
    policies = tuple(policy for policy in scenario.policies if policy.name in names)
    known = _predict_around(scenario.model_copy(update={"policies": policies}), own, {*grid, own})
    ratios, found = sorted(known), [known[ratio] for ratio in sorted(known)]
    return Curve(
        ratios=tuple(ratios),
        predicted_ms={
            policy.name: tuple(each.policies[number].predicted_ms for each in found)
            for number, policy in enumerate(policies)
        },
        serial_ms=tuple(each.closed_forms.serial_ms for each in found),
        barrier_ms=tuple(each.closed_forms.barrier_ms for each in found),
        optimal_ms=tuple(each.closed_forms.optimal_ms for each in found),
        optimal_by_layer_ms=tuple(each.closed_forms.optimal_by_layer_ms for each in found),
    )


def _predict_around(scenario: Scenario, own: float, wanted: set[float]) -> dict[float, Prediction]:
    """At these ratios, and at a few more where the speed-ups bend most, as they do at a peak."""
    cast = PolicyRoles(scenario.policies)
    known: dict[float, Prediction] = {}
    for _ in range(1 + _HALVINGS):
        try:
            known |= {ratio: predict(_with_compute(scenario, ratio / own)) for ratio in wanted}
        except (
            TestbedError,
            LookupError,
            ValueError,
        ) as error:  # such as a scheduler that only another release has
            raise NoCurveError(f"this release cannot simulate the stored scenario ({error})") from None
        ratios = sorted(known)
        times_ms = [{policy.name: policy.predicted_ms for policy in known[ratio].policies} for ratio in ratios]
        gaps = gaps_to_fill(ratios, times_ms, (cast.serial, cast.baseline))
        wanted = {math.sqrt(ratios[gap] * ratios[gap + 1]) for gap in gaps[:2]}
    return known


def _with_compute(scenario: Scenario, factor: float) -> Scenario:
    (job,) = scenario.jobs
    layers = tuple(
        layer.model_copy(
            update={"forward_ms": layer.forward_ms * factor, "backward_ms": layer.backward_ms * factor}
        )
        for layer in job.workload.layers
    )
    job = job.model_copy(update={"workload": job.workload.model_copy(update={"layers": layers})})
    return scenario.model_copy(update={"jobs": (job,)})
