import math

import pytest

from testbed.core.errors import InputError
from testbed.workloads.builtin import build_builtin


@pytest.mark.parametrize(
    ("name", "parameters", "layers"),
    [
        ("vgg16", 138_357_544, 16),
        ("resnet50", 25_557_032, 107),
        ("bert", 109_482_240, 101),
        ("bert-large", 335_141_888, 197),
        ("gpt2", 124_439_808, 75),
    ],
)
def test_sizes_are_exact_and_times_are_labelled_as_estimates(name, parameters, layers):
    workload = build_builtin(name)
    assert workload.bytes == 4 * parameters
    assert len({layer.name for layer in workload.layers}) == len(workload.layers) == layers
    assert workload.backward_ms == pytest.approx(2 * workload.forward_ms)
    assert workload.estimated
    assert "estimated" in workload.source
    assert "10 TFLOP/s" in workload.source


def transformer_multiply_adds(tokens):
    return 12 * tokens * (12 * 768**2 + 2 * tokens * 768)


@pytest.mark.parametrize(
    ("name", "multiply_adds"),
    [
        ("vgg16", 15.47e9),
        ("resnet50", 4.09e9),
        ("bert", transformer_multiply_adds(128)),
        ("bert-large", 24 * 128 * (12 * 1024**2 + 2 * 128 * 1024)),
        ("gpt2", transformer_multiply_adds(1024) + 1024 * 768 * 50_257),
    ],
)
def test_time_follows_work_batch_and_speed(name, multiply_adds):
    workload = build_builtin(name, flops_per_s=1e12, batch=3)
    assert workload.forward_ms == pytest.approx(2 * multiply_adds * 3 / 1e12 * 1000, rel=0.005)


@pytest.mark.parametrize(
    "setting",
    [
        {"batch": 0},
        {"batch": 10**400},
        *({"flops_per_s": speed} for speed in (0, 1, 1e-320, math.nan, math.inf)),
    ],
)
def test_refuses_impossible_settings(setting):
    with pytest.raises(InputError):
        build_builtin("vgg16", **setting)
