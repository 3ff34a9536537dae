"""Every shipped policy runs on the virtual clock, is trusted, and takes the time that it should."""

import pytest

import testbed
from testbed.queues import make_queue
from testbed.queues.base import Queue
from testbed.scenario.source import presets
from testbed.schedulers import scheduler_of
from tests.integration.support import assert_as_predicted, measure
from tests.support import write_scenario, write_workload

SIZES = [4_800_000, 1_600_000, 3_200_000]
POLICIES = testbed.load_scenario(topology="dual-rail", policies=list(presets("policy"))).policies


def family_of(policy):
    if type(make_queue(policy.queue)).qdisc is not Queue.qdisc:
        return "kernel"
    if scheduler_of(policy.scheduler).sparsifies:
        return "top-k"
    return policy.role if policy.role in ("application", "network") else "others"


FAMILIES = {
    family: [policy.name for policy in POLICIES if family_of(policy) == family]
    for family in ("kernel", "application", "network", "top-k", "others")
}
KERNEL = FAMILIES.pop("kernel")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_policy_is_trusted_and_as_predicted(tmp_path, family):
    network = {"topology": "dual-rail", "workers": 2, "rate": "200mbit"}
    workload = write_workload(tmp_path, SIZES, forward_ms=40, backward_ms=80)
    options = {"policies": FAMILIES[family], "topk_ratio": 0.1 if family == "top-k" else None, "iterations": 1}
    result = measure(workload=workload, out=tmp_path / "out", **network, **options)
    assert_as_predicted(result, within=0.015, unless={"topk-adaptive": 0.04})  # its ratio follows what it sees


def test_every_kernel_policy_carries_correct_all_reduces_over_netem(tmp_path):
    text = '[[jobs]]\nworkload = "model.csv"\nworkers = 2\n[topology]\nrate = "20mbit"\ndelay = "10ms"'
    scenario = write_scenario(tmp_path, text, [200_000, 100_000], forward_ms=50, backward_ms=100)
    result = measure(scenario, policies=KERNEL, iterations=1, out=tmp_path / "out")
    kinds = set()
    for policy in result.policies:
        (repeat,) = policy.runs
        assert (repeat.wire.method, repeat.wire.overflowed) == ("netem", 0)
        assert repeat.wire.forwarded > 0
        assert repeat.evidence.updates_checked == 2 * 2 * 2
        # The last bucket's ring takes two round trips after the backward pass.
        assert policy.iteration_ms.median > 300 + 2 * 20
        kinds |= {tree.qdisc.kind for tree in repeat.queues.values()}
    assert kinds == {"prio", "sfq", "drr", "fq", "fq_codel", "cake"}
    assert_as_predicted(result, within=0.015)
