"""Put the model's answers for a scenario into the stored format."""

from testbed.model import closed_form
from testbed.model.predict import Forecast, JobModel
from testbed.queues import QUEUES
from testbed.queues.base import LEVELS
from testbed.results.format import ClosedForms, PolicyPrediction, Prediction, WorkloadSummary
from testbed.results.statistics import Estimate
from testbed.results.verdict import judge
from testbed.spec.buckets import DDP_BUCKETS, cut, describe
from testbed.spec.scenario import Policy, Scenario


def predict(scenario: Scenario) -> Prediction:
    job = scenario.jobs[0]
    model = JobModel(job, scenario.topology)
    ddp_model = JobModel(job.model_copy(update={"buckets": DDP_BUCKETS}), scenario.topology)
    policies = tuple(
        _policy(policy, model.forecast(policy), ddp_model.forecast(policy)) for policy in scenario.policies
    )
    workload, seconds_per_byte = job.workload, model.situation.seconds_per_byte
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
    )
    closed_forms = ClosedForms(
        serial_ms=1000 * closed_form.serial_s(buckets, seconds_per_byte),
        barrier_ms=1000 * closed_form.barrier_s(buckets, seconds_per_byte),
        optimal_ms=1000 * closed_form.optimal_s(buckets, seconds_per_byte),
        optimal_by_layer_ms=1000 * closed_form.optimal_s(cut(workload.layers, "layer"), seconds_per_byte),
    )
    times = {policy.name: Estimate(policy.predicted_ms) for policy in policies}
    verdict = judge(scenario, policies, times, buckets=summary.buckets, repeats=None)
    return Prediction(
        workload=summary, closed_forms=closed_forms, policies=policies, verdict=verdict, scenario=scenario
    )


def _policy(policy: Policy, forecast: Forecast, with_ddp_buckets: Forecast) -> PolicyPrediction:
    plan = forecast.plan
    idealised = ["links are fluid, lose nothing and have no cost per message beyond their delay"]
    if len(plan.lanes) > 1 and QUEUES[policy.queue.name].watches:
        idealised.append(f"the queue preempts at once, on HTB's {LEVELS} levels")
    elif len(plan.lanes) > 1:
        idealised.append("TCP connections share a FIFO equally, which real ones only roughly do")
    return PolicyPrediction(
        name=policy.name,
        role=policy.role,
        knows=policy.knows,
        lossless=policy.lossless,
        predicted_ms=1000 * forecast.iteration_s,
        predicted_25mib_ms=1000 * with_ddp_buckets.iteration_s,
        idealised=tuple(idealised),
        plan={"buckets": len(plan.buckets), "lanes": len(plan.lanes), **plan.chosen},
    )
