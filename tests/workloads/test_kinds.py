"""Every kind of job: what it demands of a machine, and that its plan reaches a rank whole."""

import pytest

import testbed
from testbed.schedulers.base import Plan
from testbed.schema.workload import ModelChoice, Training
from testbed.simulator.predict import Simulator, jobs_to_probe
from testbed.workloads import workload_of
from testbed.workloads.base import Demands
from tests.support import layers_of, scenario_of

LAYERS = layers_of([1000, 3000])


def test_a_ring_holds_a_gradient_on_each_rank():
    (job,) = scenario_of(LAYERS, workers=3).jobs
    assert workload_of(job).demands == Demands(buffer_bytes=3 * 4000, sent_bytes=2 * 2 * 4000)


def test_servers_also_hold_what_every_worker_pushes():
    (job,) = scenario_of(LAYERS, workers=3, servers=2).jobs
    assert workload_of(job).demands == Demands(buffer_bytes=5 * 4000, sent_bytes=2 * 3 * 4000, inbox_bytes=3 * 4000)


@pytest.mark.parametrize(("device", "gpus"), [("cpu", 0), ("cuda", 2)])
def test_a_trained_model_computes_and_cannot_be_thinned(device, gpus):
    model = ModelChoice(reference="mlp", device=device)
    training = Training(model=model, parameters=(("a",), ("b",)), has_unused=False, gpus=2, memory_bytes=10**6)
    (job,) = scenario_of(LAYERS, workers=3).jobs
    demands = workload_of(job.model_copy(update={"training": training})).demands
    assert (demands.computing_ranks, demands.gpus, demands.process_bytes) == (3, gpus, 3 * 10**6)
    assert demands.why_not_thin


@pytest.mark.parametrize(("servers", "probed"), [(0, [0]), (1, [])])
def test_only_all_reduces_are_probed(servers, probed):
    assert jobs_to_probe(scenario_of(LAYERS, servers=servers, policies=["mg-wfbp"])) == probed


@pytest.mark.parametrize(
    "options", [{"workload": "resnet50", "servers": 2}, {"workload": "gpt-25m", "parallel": "pp2-dp2", "blocks": 2}]
)
def test_a_plan_is_the_same_after_its_way_to_a_rank(options):
    scenario = testbed.load_scenario(policies=["app-priority"], **options)
    (plan,) = Simulator(scenario).plans_of(scenario.policies[0])
    received = Plan.model_validate_json(plan.model_dump_json())
    assert type(received) is type(plan) is not Plan
    assert received == plan
