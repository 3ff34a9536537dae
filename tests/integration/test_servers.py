"""Parameter servers, jitter and stragglers over emulated links."""

import json
from pathlib import Path

import pytest

import testbed
from tests.integration.support import VIRTUAL, assert_as_predicted, trusted
from tests.support import layers_of, named, scenario_of

LAYERS = layers_of([400_000, 1_000_000, 1, 600_000], forward_ms=10, backward_ms=20)
QUICK = {"rate": "200mbit", "iterations": 2, **VIRTUAL}


def events(result, policy, rank):
    file = Path(result.folder, named(result)[policy].runs[0].jobs[0].timelines[rank])
    return [event for event in json.loads(file.read_text())["traceEvents"] if event["ph"] == "X"]


def test_every_scheduler_sums_correctly_through_sharded_servers(tmp_path):
    policies = ["serial", "overlap", "net-newest", "net-marked", "app-priority"]
    result = testbed.compare(scenario_of(LAYERS, workers=3, servers=2, policies=policies, **QUICK), out=tmp_path)
    assert_as_predicted(trusted(result), unless={"overlap": 0.03, "net-newest": 0.06})
    for policy in result.policies:
        (run,) = policy.runs
        assert run.evidence.updates_checked >= 3 * 3 * 4
        payload = [run.queues[f"h{host}/eth0"].sent_bytes * 1448 / 1514 / 3 for host in range(5)]
        assert payload == pytest.approx([2e6] * 3 + [3e6] * 2, rel=0.08)

    def pulls_before_the_last_push(policy):
        spans = [event for event in events(result, policy, 3) if event["name"].partition(" ")[2].startswith("1/")]
        pushed = max(event["ts"] + event["dur"] for event in spans if event["name"].startswith("push"))
        return sum(event["ts"] < pushed - 1000 for event in spans if event["name"].startswith("pull"))

    assert pulls_before_the_last_push("serial") == 0 < pulls_before_the_last_push("overlap")
    assert "3 workers and 2 servers" in (tmp_path / "report.html").read_text()


def test_ranks_compute_for_their_seeded_times_under_every_policy(tmp_path):
    options = {"workers": 2, "compute_jitter": "20%", "straggler": 2, "policies": ["overlap", "app-priority"]}
    result = testbed.compare(scenario := scenario_of(LAYERS, **options, **QUICK), out=tmp_path)
    assert_as_predicted(trusted(result))
    for policy in options["policies"]:
        for rank in (0, 1):
            steps = [event for event in events(result, policy, rank) if event["name"].startswith("backward")]
            spent_us = sum(step["dur"] for step in steps if step["args"]["iteration"] == 1)
            assert spent_us == pytest.approx(80_000 * scenario.pace(0, 1).factor(rank, 2, 1, "backward"), abs=20)
