"""Schedulers of other kinds, replayed over gloo by the same executor as the shipped ones."""

import pytest

import testbed
from tests.integration.support import VIRTUAL, assert_as_predicted, trusted
from tests.support import layers_of, named, policy_of, scenario_of

pytestmark = pytest.mark.usefixtures("toys")

LAYERS = layers_of([400_000, 1_000_000, 200_000, 400_000], forward_ms=10, backward_ms=20)
QUICK = {"rate": "200mbit", "iterations": 4, **VIRTUAL}


def test_delayed_merged_chained_and_forward_collectives_give_correct_sums(tmp_path):
    policies = [policy_of(name) for name in ("delayed", "merged", "chained", "fetching")]
    result = trusted(testbed.compare(scenario_of(LAYERS, custom=policies, workers=3, **QUICK), out=tmp_path))
    assert_as_predicted(result, within=0.015, unless={"chained-fifo": 0.09})
    found = named(result)
    for policy in found.values():
        assert policy.runs[0].evidence.updates_checked > 0
    delayed, merged = found["delayed-fifo"], found["merged-fifo"]
    assert delayed.updates_per_s * delayed.iteration_ms.median / 1000 == pytest.approx(1, abs=0.01)
    sent = [policy.runs[0].queues["h0/eth0"].sent_bytes for policy in (merged, delayed)]
    assert sent[0] / sent[1] == pytest.approx(5 / 9, rel=0.05)


def test_push_and_pull(tmp_path):
    roles = ["worker", "worker", "server", "server"]
    result = testbed.compare(
        scenario_of(LAYERS, custom=[policy_of("pushpull")], roles=roles, **QUICK), out=tmp_path
    )
    (policy,) = trusted(result).policies
    assert_as_predicted(result, within=0.03)
    payload = {name: tree.sent_bytes * 1448 / 1514 / 5 for name, tree in policy.runs[0].queues.items()}
    assert [payload[f"h{host}/eth0"] for host in range(4)] == pytest.approx([2e6, 2e6, 1.2e6, 2.8e6], rel=0.05)


def test_a_scheduler_that_loses_bytes_is_untrusted(tmp_path):
    result = testbed.compare(scenario_of(LAYERS, custom=[policy_of("forgetful")], **QUICK), out=tmp_path)
    assert not result.policies[0].trusted
    failed = {check.id: check.value for check in result.policies[0].runs[0].checks if not check.passed}
    assert failed["wrong_sums"] == 4
