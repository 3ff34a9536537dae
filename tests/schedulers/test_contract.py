"""What every scheduler must do, with each rank running on its own at its own pace."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import testbed
from testbed.extend import check
from testbed.queues import QUEUES
from testbed.runtime.rehearsal import rehearse
from testbed.scenario.policies import load_policy
from testbed.scenario.source import presets
from testbed.schedulers import SCHEDULERS, candidate_plans
from testbed.schedulers.base import Plan
from testbed.schema.scenario import Choice
from testbed.simulator.predict import Simulator
from tests.support import layer_lists, layers_of, policy_of, scenario_of

SHIPPED = {policy.scheduler.model_dump_json(): policy for policy in map(load_policy, presets("policy").values())}


def test_every_scheduler_is_shipped_in_a_policy():
    assert {policy.scheduler.name for policy in SHIPPED.values()} == set(SCHEDULERS)


@pytest.mark.parametrize("policy", SHIPPED.values(), ids=lambda policy: policy.name)
@settings(max_examples=6)
@given(layers=layer_lists, buckets=st.sampled_from(["default", "3", "25MiB"]), seed=st.integers(0, 999))
def test_every_gradient_is_applied_once_and_alike_and_the_scheduler_drains(policy, layers, buckets, seed):
    options = {"workers": 2 + seed % 3, "buckets": buckets, "delay": f"{seed % 2}ms", "topology": "dual-rail"}
    simulator = Simulator(scenario_of(layers, policies=["serial"], **options))
    plans = candidate_plans(policy.scheduler, simulator.contexts[0])
    plan = Plan.model_validate_json(plans[seed % len(plans)].model_dump_json())
    assert sum(bucket.layers for bucket in plan.buckets) == len(layers)

    for rank in rehearse(plan, seed, 1 if policy.lossless else 1 + seed % 9):
        assert rank.buffers.checked
        if policy.lossless:
            computes = {step[2:]: step for step in rank.driver.timeline.computes}
            for span in rank.driver.timeline.transfers:
                iteration, bucket = map(int, span.name.split("/")[:2])
                assert span.start_s >= computes[iteration, "backward", bucket].end_s
                assert span.end_s <= computes[iteration + 1, "forward", bucket].start_s


@pytest.mark.parametrize("policy", SHIPPED.values(), ids=lambda policy: policy.name)
def test_it_passes_the_check_that_plug_ins_get(policy):
    assert check(SCHEDULERS[policy.scheduler.name], **policy.scheduler.settings) is None


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_it_combines_with_every_queue(scheduler):
    simulator = Simulator(
        scenario_of(layers_of([3_000_000, 100_000, 9_000_000]), workers=2, rate="2gbit", iterations=1)
    )
    own = {"explore_steps": 1} if "explore_steps" in SCHEDULERS[scheduler].Settings.model_fields else {}
    for queue in QUEUES:
        policy = policy_of(scheduler, **own).model_copy(update={"queue": Choice(name=queue)})
        assert 0.09 <= round(simulator.forecast(policy)[0].iteration_s, 6) < 0.15


@pytest.mark.parametrize("policy", ["deft", "topk-star", "topk-flexible", "topk-lanes"])
def test_what_servers_cannot_carry_is_refused(policy):
    with pytest.raises(testbed.InputError, match="does not work with parameter servers"):
        testbed.predict(servers=2, policies=[policy])


def test_the_verdict_takes_the_best_lossless_rival():
    policies = ["overlap", "net-newest", "mg-wfbp", "us-byte", "deft", "topk-star", "fused-newest"]
    predicted = testbed.predict(policies=policies, servers=0)
    times = {policy.name: policy.predicted_ms for policy in predicted.policies}
    assert max(times["deft"], times["us-byte"]) < times["mg-wfbp"]
    assert times["deft"] < times["us-byte"]
    assert predicted.verdict.rival == "us-byte"
    assert set(predicted.verdict.policies) == {"net-newest", "fused-newest"}
