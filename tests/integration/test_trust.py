"""The checks, on evidence that a kernel really gave."""

import pytest

import testbed
from testbed.backends.kernel import cache
from testbed.backends.virtual.backend import VirtualBackend
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.validity import judge
from testbed.validity.emulation import EmulatedRun, Load
from tests.support import layers_of, run_here, scenario_of, trial_of, write_workload
from tests.validity.support import changed, failed, passed

LAYERS = layers_of([2_000_000] * 4, forward_ms=20, backward_ms=40)
MACHINE = Calibration(collective_s=0.001, capacity_bytes_per_s=3e9)


def test_an_unscaled_run_is_untrusted_gives_no_verdict_and_fails_strict(tmp_path):
    workload = write_workload(tmp_path, [2_000_000] * 4, forward_ms=0.02, backward_ms=0.04)
    policies = ["--policy", "overlap", "--policy", "net-fair", "--policy", "app-priority"]
    options = ["--rate", "400gbit", "--slow", 1, "--thin", 1, "--repeats", 1, "--strict", "--out", tmp_path / "out"]
    done = run_here("compare", "--workload", workload, "--clock", "virtual", *policies, *options)
    assert done.returncode == 3
    assert "Untrusted" in done.stdout
    assert "No verdict" in done.stdout
    result = testbed.load_result(tmp_path / "out")
    assert result.scaling == Scaling()
    assert not any(policy.trusted for policy in result.policies)
    assert all("capacity_used" in failed(policy.runs[0]) for policy in result.policies)
    assert result.verdict.policies["net-fair"].outcome == "inconclusive"


@pytest.fixture(scope="module")
def measured():
    """One real trial, with all its evidence as the guest's kernel and ranks gave it."""
    scenario = scenario_of(LAYERS, rate="500mbit", policies=["net-fair"])
    trial = trial_of(scenario, scenario.policies[0], scaling=Scaling(), stall_s=60)
    report = VirtualBackend(cache.find(), scenario, 0, 1).run(trial)
    load = Load(scenario, [trial.jobs[0].plan])
    return EmulatedRun(
        scenario=scenario, trial=trial, report=report, calibration=MACHINE, load=load, clock="virtual"
    )


def test_a_sound_run_passes_on_its_own_evidence(measured):
    found = judge(measured)
    assert found.doubts == ()
    assert {"bytes_low", "bytes_high", "unranked", "above_rate", "other_queue", "wrong_sums"} <= passed(found)


@pytest.mark.parametrize(
    ("check_id", "path", "value"),
    [
        ("bytes_low", "trial.scaling", Scaling(thin=0.95)),
        ("bytes_high", "trial.scaling", Scaling(thin=1.1)),
        ("above_rate", "trial.scaling", Scaling(slow=4)),
        ("other_congestion_control", "trial.tcp.congestion_control", "cubic"),
    ],
)
def test_the_same_evidence_fails_a_trial_that_asked_for_something_else(measured, check_id, path, value):
    assert check_id in failed(judge(changed(measured, path, value)))
