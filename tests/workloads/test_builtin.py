import math

import pytest

from testbed.core.errors import InputError
from testbed.scenario.resolve import resolve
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


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [("llama-1b", 1_235_814_400, 146), ("llama-8b", 8_030_261_248, 291), ("llama-70b", 70_553_706_496, 723)],
)
def test_llamas_have_a_layer_for_each_tensor_in_bf16(name, parameters, tensors):
    workload = build_builtin(name)
    assert (workload.bytes, len(workload.layers), workload.dtype) == (2 * parameters, tensors, "bf16")
    assert "1 sequence of 8,192 tokens at 400 TFLOP/s" in workload.source
    widened = resolve(None, {"workload": name, "dtype": "fp32"}, command="predict").jobs[0].workload
    assert widened.bytes == 4 * parameters


@pytest.mark.parametrize("tokens", [None, 1024])
def test_a_llama_costs_six_flops_for_each_weight_and_token_and_its_causal_attention(tokens):
    workload, tokens = build_builtin("llama-8b", batch=2, sequence=tokens), tokens or 8192
    flops_per_token = 6 * (8_030_261_248 - 128_256 * 4096) + 6 * 32 * 4096 * tokens
    assert workload.compute_ms == pytest.approx(1000 * 2 * tokens * flops_per_token / 400e12, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "flags", "inside_bps"),
    [
        ("", {"gpus_per_machine": 2}, 1.6e12),
        ("", {"gpus_per_machine": 2, "topology": "leaf-spine"}, 1.6e12),
        ("", {"gpus_per_machine": 2, "inside": "300gbit"}, 300e9),
        ("", {"gpus_per_machine": 2, "topology": "machines"}, 200e9),
        ("", {"gpus_per_machine": 2, "workload": "bert"}, 80e9),
        ("", {"gpus_per_machine": 1}, 10e9),
        ("", {}, 10e9),
        ("[topology]\ngpus_per_machine = 2", {}, 1.6e12),
        ("[topology]\ngpus_per_machine = 2", {"topology": "leaf-spine"}, 1.6e12),
        ("[topology]\ngpus_per_machine = 2\ninside = '300gbit'", {"topology": "leaf-spine"}, 300e9),
    ],
)
def test_a_llama_has_its_own_rate_inside_a_machine_unless_one_is_named(tmp_path, text, flags, inside_bps):
    (path := tmp_path / "job.toml").write_text(f"[[jobs]]\nworkload = 'llama-1b'\n{text}")
    topology = resolve(path, {"rate": "10gbit", **flags}, command="predict").topology
    assert topology.ports_of("h0")[0].link.rate_bps == inside_bps


def test_the_length_of_a_sequence_reaches_a_model_that_has_one():
    workload = resolve(None, {"workload": "llama-1b", "sequence": 2048}, command="predict").jobs[0].workload
    assert "1 sequence of 2,048 tokens" in workload.source
    with pytest.raises(InputError, match="--sequence: vgg16 has only images"):
        resolve(None, {"workload": "vgg16", "sequence": 2048}, command="predict")
