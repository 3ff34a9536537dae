"""Real training, paced to a profile that is made outside the guest."""

import pytest

import testbed
from tests.integration.support import VIRTUAL, trusted
from tests.support import ROOT

OWN = ROOT / "tests" / "runtime" / "training" / "own_models.py"


@pytest.fixture(scope="module")
def scenario():
    """A guest has one core, so any two ranks are more than that."""
    policies = ["ddp", "overlap", "net-newest", "app-priority"]
    options = {"policies": policies, "workers": 3, "iterations": 6, "rate": "200mbit", "batch": 64}
    return testbed.load_scenario(train="mlp", **VIRTUAL, **options)


def test_more_ranks_than_cores_train_as_ddp_does_in_the_profiled_time(tmp_path, scenario):
    result = trusted(testbed.compare(scenario, out=tmp_path))
    forms = result.closed_forms
    for policy in result.policies:
        assert (policy.numerics.reference, policy.numerics.steps) == ("ddp", 8)
        assert policy.numerics.loss_difference < 1e-5
        assert policy.numerics.last_loss < policy.numerics.first_loss
        assert abs(policy.runs[0].evidence.compute_drift) < 0.002
        assert 0.998 * forms.optimal_ms < policy.iteration_ms.median < 1.1 * forms.serial_ms


def test_training_that_runs_freely_is_refused(tmp_path, scenario):
    free = scenario.model_copy(update={"run": scenario.run.model_copy(update={"slow": 1})})
    with pytest.raises(testbed.InputError, match="with --slow 1 training runs freely"):
        testbed.compare(free, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_error_in_a_users_code_names_the_rank_and_the_line(tmp_path):
    with pytest.raises(testbed.RunError, match=r"rank 1 \(host h1\) failed: .*own_models.py, line \d+: TypeError"):
        testbed.compare(
            train=f"{OWN}:dying_on_rank_one", policies=["lanes"], rate="100mbit", out=tmp_path, **VIRTUAL
        )
