"""Clipping under `wrap`, on three ranks over loopback."""

import pytest
import torch

import testbed
from tests.runtime.training.clipping_cases import NORMS, POLICIES, STEPS
from tests.runtime.training.test_arithmetic import run_cases


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("clipping"), 3, "cpu", "clipping_cases")


@pytest.mark.parametrize("when", NORMS)
@pytest.mark.parametrize("policy", POLICIES)
def test_it_matches_ddp_whether_or_not_the_clip_bites(ranks, policy, when):
    stock, own = (ranks[0][when][name] for name in ("stock", policy))
    assert stock["bitten"] == (STEPS if when == "always" else 0)
    assert own["parameters"] == pytest.approx(stock["parameters"], abs=1e-6)
    assert all(rank[when][policy]["parameters"] == own["parameters"] for rank in ranks)


def test_only_the_halving_policies_clip_without_a_barrier(ranks):
    deferred = {policy: ranks[0]["always"][policy]["deferred"] for policy in POLICIES}
    assert deferred == {"ddp": 0, "net-newest": 0, "app-split": STEPS - 2, "net-split": STEPS - 2}


def test_gradients_are_never_clipped_before_all_have_been_added(ranks):
    for refusal, passes in ranks[0]["unsynced"]:
        assert "model.no_sync()" in refusal
        assert passes == 6


@pytest.mark.parametrize("clip", [0, -1.0, True, "1", float("nan")])
def test_what_is_no_norm_is_refused(clip):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(testbed.InputError, match="clip must be a norm above 0"):
        testbed.wrap(model, torch.optim.SGD(model.parameters()), clip=clip)
