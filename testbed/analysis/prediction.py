"""Put the model's answers for a scenario into the stored format."""

import math
import warnings
from collections.abc import Iterator, Sequence

from testbed.analysis.split import summarise_parallel
from testbed.analysis.statistics import Estimate, fairness
from testbed.analysis.verdict import judge
from testbed.core import progress
from testbed.core.units import format_duration, format_size
from testbed.queues import QUEUES, make_queue
from testbed.schedulers.buckets import DDP_BUCKETS, cut, describe
from testbed.schema.costs import Costs
from testbed.schema.result import ClosedForms, JobPrediction, PolicyPrediction, Prediction, WorkloadSummary
from testbed.schema.scenario import Choice, Policy, Scenario
from testbed.simulator.crowding import waits_at_switch
from testbed.simulator.predict import Forecast, Simulator
from testbed.topology.packets import all_states, may_drop

_OVERLAP = Policy(name="overlap", role="baseline", scheduler=Choice(name="overlap"), queue=Choice(name="fifo"))


def predict(scenario: Scenario) -> Prediction:
    job = scenario.jobs[0]
    model = Simulator(scenario)
    ddp_jobs = tuple(each.model_copy(update={"buckets": DDP_BUCKETS}) for each in scenario.jobs)
    ddp_model = Simulator(scenario.model_copy(update={"jobs": ddp_jobs}))
    for policy in scenario.policies:  # a scheduler that refuses the job should not wait for the others' simulations
        model.plans_of(policy)
    # One yardstick for all policies, or a policy that is slow alone would seem to share well.
    shared = len(scenario.jobs) > 1 or scenario.background
    alone_ms = [
        1000 * model.alone(number).forecast(_OVERLAP)[0].iteration_s if shared else None
        for number in range(len(scenario.jobs))
    ]
    policies = tuple(_policy(policy, model, ddp_model, alone_ms) for policy in scenario.policies)
    workload, seconds_per_byte = job.workload, model.contexts[0].seconds_per_byte
    buckets = cut(workload.layers, job.buckets)
    summary = WorkloadSummary(
        name=workload.name,
        source=workload.source,
        estimated=workload.estimated,
        layers=len(workload.layers),
        bytes=workload.bytes,
        forward_ms=workload.forward_ms,
        backward_ms=workload.backward_ms,
        transfer_ms=1000 * workload.bytes * seconds_per_byte,
        buckets=describe(job.buckets, len(buckets), len(workload.layers)),
        parallel=summarise_parallel(job, model.routes[0]),
    )
    times = {policy.name: Estimate(policy.predicted_ms) for policy in policies}
    slowdowns = {policy.name: [Estimate(each) for each in _slowdowns(policy.jobs)] for policy in policies}
    verdict = judge(scenario, policies, times, slowdowns, buckets=summary.buckets, repeats=None)
    return Prediction(
        workload=summary, closed_forms=closed_forms(model), policies=policies, verdict=verdict, scenario=scenario
    )


def closed_forms(model: Simulator) -> ClosedForms:
    times_ms = (1000 * seconds for seconds in model.closed_forms_s())
    return ClosedForms(**dict(zip(ClosedForms.model_fields, times_ms, strict=True)))


def _policy(
    policy: Policy, model: Simulator, ddp_model: Simulator, alone_ms: Sequence[float | None]
) -> PolicyPrediction:
    scenario, forecasts = model.scenario, model.forecast(policy)
    jobs = []
    for job, forecast, own_ms in zip(scenario.jobs, forecasts, alone_ms, strict=True):
        jobs.append(JobPrediction(name=job.name, predicted_ms=1000 * forecast.iteration_s, alone_ms=own_ms))
    plan = forecasts[0].plan
    with progress.doing("DDP's buckets"):
        ddp_s = ddp_model.forecast(policy)[0].iteration_s
    return PolicyPrediction(
        name=policy.name,
        role=policy.role,
        knows=policy.knows,
        lossless=policy.lossless,
        predicted_ms=jobs[0].predicted_ms,
        predicted_25mib_ms=1000 * ddp_s,
        idealised=(
            *_costs(scenario.costs, forecasts[0]),
            *_assumptions(scenario, policy, len(plan.lanes)),
            *plan.assumes,
        ),
        plan=plan.summary,
        jobs=tuple(jobs),
        predicted_fairness=fairness(_slowdowns(jobs)),
        predicted_updates_per_s=forecasts[0].timeline.updates_per_s,
    )


def _slowdowns(jobs: Sequence[JobPrediction]) -> list[float]:
    return [job.predicted_ms / job.alone_ms for job in jobs if job.alone_ms]


def _costs(costs: Costs | None, forecast: Forecast) -> Iterator[str]:
    """Where the times of its all-reduces come from."""
    if not costs:
        yield "links are fluid, and have no cost per message beyond their delay"
    elif not costs.curve:
        yield f"each all-reduce costs what was fitted to {costs.source}"
    else:
        yield (
            f"each all-reduce takes the time interpolated between the {len(costs.curve)} sizes of {costs.source}, "
            f"from {format_size(costs.curve[0][0])} to {format_size(costs.curve[-1][0])}, and at most "
            f"{format_duration(costs.startup_s)} of that time overlaps with another all-reduce"
        )
        sizes = [span.bytes for span in forecast.timeline.transfers if span.kind == costs.collective]
        if min(sizes, default=math.inf) < costs.curve[0][0]:
            yield "all-reduces below the smallest measured size are interpolated from the fitted latency"
        if warning := costs.unmeasured(max(sizes, default=0)):
            warnings.warn(warning, stacklevel=1)
            yield warning


def _assumptions(scenario: Scenario, policy: Policy, lanes: int) -> Iterator[str]:
    if may_drop(scenario.topology) or any(link.jitter_s for link in all_states(scenario.topology)):
        yield "loss, jitter and the size of buffers are left out, so the real times can be much longer"
    if lanes > 1 or len(scenario.jobs) > 1 or scenario.background:
        yield QUEUES[policy.queue.name].idealised
    if scenario.jobs[0].servers and make_queue(policy.queue).watches:
        yield "connections that start together are ranked by their ranks' numbers, where really chance decides"
    if policy.queue.name == "fifo" and scenario.background and any(waits_at_switch(scenario)):
        yield "a bulk flow gets no more of a switch's FIFO than a ring does, where really it can take far more"
