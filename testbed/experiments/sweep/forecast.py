"""Predict a sweep's points, and the curves between them. A sweep stores only a fraction of `predict`'s work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from testbed.analysis.statistics import share
from testbed.analysis.sweep.gains import gaps_to_fill
from testbed.analysis.verdict import PolicyRoles
from testbed.core.concurrency import spread
from testbed.core.errors import InputError, TestbedError
from testbed.core.units import parse_rate
from testbed.experiments.sweep import ratios
from testbed.experiments.sweep.grid import Line, Spot
from testbed.schema.result import ClosedForms, Outcome
from testbed.schema.scenario import Policy, Scenario
from testbed.schema.sweep import Curve, Point, PointPolicy
from testbed.simulator.predict import Simulator
from testbed.workloads import workload_of
from testbed.workloads.base import JobWorkload

_CURVE_RATIOS = 81
_ALL_CURVES_RATIOS = 2000
_CURVE_MARGIN = 1.25
_MOST_FILLED = 40
_MOST_RANKS_APART = 8
"""With more ranks that must each be simulated, a prediction takes too long to make dozens more for a curve."""
_KILLED = "its process was killed, perhaps for lack of memory"


@dataclass(frozen=True)
class Figures:
    """The predictions for one series at one rate."""

    compute_ms: float
    transfer_ms: float
    bounds: ClosedForms
    predicted_ms: dict[str, float]
    error: str | None

    @property
    def ratio(self) -> float:
        return self.compute_ms / self.transfer_ms


def figures(scenario: Scenario, error: str | None = None) -> Figures:
    """Predict one scenario. Given an `error`, this simulates nothing."""
    simulator, policies = Simulator(scenario), () if error else scenario.policies
    try:
        times = {each.name: 1000 * simulator.forecast(each)[0].iteration_s for each in policies}
    except TestbedError as failure:
        times, error = {}, str(failure)
    return Figures(
        ratios.compute_ms(scenario), ratios.transfer_ms(simulator), simulator.closed_forms(), times, error
    )


def predict_points(spots: Sequence[Spot]) -> list[Point]:
    return spread(_predict_point, spots, lost=lambda spot: _predict_point(spot, _KILLED))


def _predict_point(spot: Spot, error: str | None = None) -> Point:
    scenario = spot.line.modelled(spot.speed)
    found, roles = figures(scenario, error), PolicyRoles(scenario.policies)
    link_rate_bps = _workload(spot.line).link_rate_bps(scenario.topology)
    speed = f"rate {spot.speed['rate']}" if spot.speed.keys() == {"rate"} else f"ratio {found.ratio:.4g}"
    return Point(
        id=spot.id,
        series=spot.line.name,
        name=f"{spot.line.name}, {speed}",
        settings=spot.line.settings | spot.speed,
        status="failed" if found.error else "predicted",
        error=found.error,
        ratio=found.ratio,
        rate_bps=parse_rate(spot.speed["rate"]) if spot.speed else link_rate_bps,
        compute_ms=found.compute_ms,
        transfer_ms=found.transfer_ms,
        bounds=found.bounds,
        serial=roles.serial,
        baseline=roles.baseline,
        rival=min(roles.rivals, key=lambda name: found.predicted_ms.get(name, 0.0), default=None),
        policies=() if found.error else predicted_policies(scenario.policies, found.predicted_ms),
    )


def predicted_policies(policies: Sequence[Policy], predicted_ms: Mapping[str, float]) -> tuple[PointPolicy, ...]:
    roles = PolicyRoles(policies)
    baseline, judged = roles.baseline, {policy.name for policy in roles.judged}
    rival_ms = min((predicted_ms[name] for name in roles.rivals), default=None)
    rows = []
    for policy in policies:
        own_ms, part = predicted_ms[policy.name], None
        outcome: Outcome = "inconclusive"
        if baseline and rival_ms and policy.name in judged:
            part = share(predicted_ms[baseline], own_ms, rival_ms)
            if part != 0.5:
                outcome = "nothing-to-gain" if part is None else "supported" if part > 0.5 else "refuted"
        rows.append(
            PointPolicy(
                name=policy.name,
                role=policy.role,
                knows=policy.knows,
                lossless=policy.lossless,
                scheduler=policy.scheduler.name,
                predicted_ms=own_ms,
                predicted_share=part,
                predicted_outcome=outcome if policy.name in judged and policy.role == "network" else None,
            )
        )
    return tuple(rows)


def curves(lines: Sequence[Line], points: Sequence[Point], *, measured: bool) -> list[Curve | None]:
    """Each series' curve: its points, with predictions between them until straight lines can join those.

    Measured points are few and take long, so their curves begin from an even grid that reaches a little beyond.
    """
    found: dict[str, dict[float, Figures]] = {line.name: {} for line in lines}
    for point in points:
        if point.ratio and not point.error:
            times = {policy.name: policy.predicted_ms for policy in point.policies}
            own = Figures(point.compute_ms, point.transfer_ms, point.bounds, times, None)
            found[point.series][point.rate_bps] = own
    given = {name: len(own) for name, own in found.items()}
    drawn = [line for line in lines if given[line.name] > 1 and _workload(line).replicated]

    def add(tasks: Sequence[tuple[Line, float]]) -> None:
        answers = spread(lambda task: figures(task[0].at(task[1])), tasks, lost=lambda _: None)
        for (line, rate_bps), each in zip(tasks, answers, strict=True):
            if each and not each.error:
                found[line.name][rate_bps] = each

    share_of_all = _ALL_CURVES_RATIOS // len(lines)
    if measured:
        count = min(_CURVE_RATIOS, max(9, share_of_all))
        gridded = [line for line in drawn if _is_quick(line.scenario) or not _workload(line).in_groups]
        add([(line, rate_bps) for line in gridded for rate_bps in _even_rates(line, found[line.name], count)])
    left = {line.name: min(_MOST_FILLED, share_of_all) * _is_quick(line.scenario) for line in drawn}
    while tasks := [
        (line, rate_bps) for line in drawn for rate_bps in _rates_between(line, found[line.name])[: left[line.name]]
    ]:
        add(tasks)
        for line, _ in tasks:
            left[line.name] -= 1
    return [
        _curve([own[rate_bps] for rate_bps in sorted(own)]) if len(own) > given[name] else None
        for name, own in found.items()
    ]


def _workload(line: Line) -> JobWorkload:
    return workload_of(line.scenario.jobs[0])


def _is_quick(scenario: Scenario) -> bool:
    apart = (job for job in scenario.jobs if not workload_of(job).ranks_alike)
    return sum(len(job.ranks) for job in apart) <= _MOST_RANKS_APART


def _even_rates(line: Line, known: Mapping[float, Figures], count: int) -> list[float]:
    own = [each.ratio for each in known.values()]
    for margin in (_CURVE_MARGIN, 1.0):
        low, high = min(own) / margin, max(own) * margin
        try:
            even = ratios.rates_for([low * (high / low) ** (step / (count - 1)) for step in range(count)], line.at)
        except InputError:  # no rate reaches that far
            continue
        return [rate_bps for rate_bps in even if not any(math.isclose(rate_bps, at, rel_tol=1e-4) for at in known)]
    return []


def _rates_between(line: Line, known: Mapping[float, Figures]) -> list[float]:
    rates_bps, roles = sorted(known), PolicyRoles(line.scenario.policies)
    found = [known[rate_bps] for rate_bps in rates_bps]
    gaps = gaps_to_fill(
        [each.ratio for each in found], [each.predicted_ms for each in found], (roles.serial, roles.baseline)
    )
    return [math.sqrt(rates_bps[gap] * rates_bps[gap + 1]) for gap in gaps]


def _curve(found: Sequence[Figures]) -> Curve:
    return Curve(
        ratios=tuple(each.ratio for each in found),
        predicted_ms={name: tuple(each.predicted_ms[name] for each in found) for name in found[0].predicted_ms},
        serial_ms=tuple(each.bounds.serial_ms for each in found),
        barrier_ms=tuple(each.bounds.barrier_ms for each in found),
        optimal_ms=tuple(each.bounds.optimal_ms for each in found),
        optimal_by_layer_ms=tuple(each.bounds.optimal_by_layer_ms for each in found),
    )
