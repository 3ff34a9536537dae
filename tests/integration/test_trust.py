"""Runs that must be doubted, and the evidence that raises each doubt."""

import json

import pytest

import testbed
from testbed.backends.kernel import cache
from testbed.backends.virtual.backend import VirtualBackend
from testbed.runtime.trial import TrialReport
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.validity import checks
from testbed.validity.load import Load
from tests.support import layers_of, run, scenario_of, trial_of, write_workload

LAYERS = layers_of([2_000_000] * 4, forward_ms=20, backward_ms=40)
MACHINE = Calibration(collective_s=0.001, capacity_bytes_per_s=3e9)


def test_an_unscaled_run_is_untrusted_gives_no_verdict_and_fails_strict(tmp_path):
    workload = write_workload(tmp_path, [2_000_000] * 4, forward_ms=0.02, backward_ms=0.04)
    policies = ["--policy", "overlap", "--policy", "net-fair", "--policy", "app-priority"]
    options = ["--rate", "400gbit", "--slow", 1, "--thin", 1, "--repeats", 1, "--strict", "--out", tmp_path / "out"]
    done = run("compare", "--workload", workload, "--clock", "virtual", *policies, *options)
    assert done.returncode == 3
    assert "Untrusted" in done.stdout
    assert "No verdict" in done.stdout
    result = testbed.load_result(tmp_path / "out")
    assert result.scaling == Scaling()
    assert not any(policy.trusted for policy in result.policies)
    assert result.verdict.policies["net-fair"].outcome == "inconclusive"


@pytest.fixture(scope="module")
def made():
    """One trial, whose report the tests below spoil in one way each."""
    scenario = scenario_of(LAYERS, rate="500mbit", policies=["net-fair"])
    trial = trial_of(scenario, scenario.policies[0], scaling=Scaling(), stall_s=60)
    return scenario, trial, VirtualBackend(cache.find(), scenario, 0, 1).run(trial).model_dump_json()


def doubts(made, path=None, value=None, calibration=MACHINE, clock="real"):
    scenario, trial, report = made
    data = node = json.loads(report)
    data["cpu"].update(busy=[0.3] * 10, steal=0)
    if path:
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value(node[path[-1]]) if callable(value) else value
    load = Load(scenario, [trial.jobs[0].plan])
    found = checks.check(scenario, trial, TrialReport.model_validate(data), load, calibration, clock)[1]
    return " | ".join(doubt.text for doubt in found)


def test_a_sound_run_has_no_doubts(made):
    assert doubts(made) == ""


PORT = ("ports", "s0/eth1")


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("jobs", 0, 2, "late_s"), {0: 0, 1: 0.1, 2: 0.1}, "timers were late"),
        ((*PORT, "final", "sent_bytes"), lambda sent: sent // 2, "counted only"),
        ((*PORT, "final", "sent_bytes"), lambda sent: sent * 6 // 5, "of the expected bytes"),
        ((*PORT, "final", "drops"), 3, "dropped 3"),
        ((*PORT, "final", "unranked_bytes"), lambda sent: sent + 10**7, "bypassed"),
        ((*PORT, "final", "leaves", 1, "sent_bytes"), 0, "outside every class"),
        ((*PORT, "watcher_failure"), "gone", "watcher failed (gone) at s0/eth1"),
        ((*PORT, "as_asked"), False, "read back"),
        (("wire",), {"method": "relay", "late_max_s": 0.5}, "the relay stalled for 500 ms"),
        (("wire",), {"method": "relay", "late_mean_s": 0.01}, "the relay was late"),
        (("wire",), {"method": "relay", "overflowed": 7}, "lost 7 packets"),
        (("wire",), {"method": "relay", "failure": "it died"}, "the relay failed: it died"),
        (("changes_late_s",), 5, "a change of the links was 5000 ms late"),
        (("timed_s",), lambda seconds: seconds / 10, "faster than the link"),
        (("jobs", 0, 1, "congestion_controls"), ["bbr"], "not reno"),
        (("jobs", 0, 3, "wrong_sums"), ["bucket 2"], "rank 3 had a wrong sum"),
    ],
)
def test_each_kind_of_evidence_raises_its_doubt(made, path, value, words):
    assert words in doubts(made, path, value)
    assert words in doubts(made, path, value, clock="virtual")


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [(("cpu", "busy"), [0.3] * 7 + [0.99] * 3, "saturated"), (("cpu", "steal"), 0.1, "stole")],
)
def test_load_and_steal_matter_on_the_real_clock_alone(made, path, value, words):
    assert words in doubts(made, path, value)
    assert doubts(made, path, value, clock="virtual") == ""


def test_a_slow_machine_raises_doubts_whatever_the_times_were(made):
    found = doubts(made, calibration=Calibration(collective_s=0.1, capacity_bytes_per_s=1e8))
    assert "cost per collective" in found
    assert "handling the collectives" in found
    assert "what this CPU can carry" in found
