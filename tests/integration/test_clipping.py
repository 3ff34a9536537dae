"""Clipping, accumulation and the gradients' type, in replay and in real training."""

import pytest

from tests.integration.support import assert_as_predicted, measure, times_ms


def test_the_halving_policies_keep_their_gain_under_clipping(tmp_path):
    policies = ["overlap", "net-newest", "app-split", "net-split"]
    result = measure("equal-layers", out=tmp_path, clip=True, policies=policies, thin=4, iterations=1)
    times = times_ms(result)
    assert times["net-newest"] == pytest.approx(times["overlap"], rel=0.01)
    assert max(times["app-split"], times["net-split"]) <= 530
    assert_as_predicted(result, unless={"net-split": 0.04})


def test_training_that_accumulates_and_clips_in_bf16_follows_ddp(tmp_path):
    options = {"clip_norm": 0.05, "accumulate": 2, "dtype": "bf16", "workers": 2, "iterations": 3, "batch": 64}
    result = measure(out=tmp_path, train="mlp", rate="100mbit", policies=["ddp", "app-split"], **options)
    assert result.scenario.jobs[0].workload.optimizer_ms > 0
    for policy in result.policies:
        assert policy.numerics.loss_difference < 1e-3
        assert policy.iteration_ms.median == pytest.approx(policy.predicted_ms, rel=0.05)
