import json
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.core.errors import InputError
from testbed.workloads import huggingface
from testbed.workloads.load import load_workload

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
}
SHAPE = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "tie_word_embeddings")
SMALL = {**LLAMA, **dict(zip(SHAPE, (2, 64, 8, 96, False), strict=True)), "vocab_size": 100}
MIXTRAL = {**SMALL, "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}


def build_here(request):
    from testbed.workloads.huggingface_process import describe

    try:
        return describe(**json.loads(request))
    except InputError as error:
        return {"error": str(error)}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load a configuration from a model's folder. It is built in this process, which saves seconds of imports."""
    monkeypatch.setattr(huggingface, "_build", build_here)
    (tmp_path / "model").mkdir()

    def load(config, **settings):
        (tmp_path / "model" / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return load_workload("model", base=tmp_path, **settings)

    return load


def forward_flops(workload):
    return workload.forward_ms / 1000 * 10e12


def test_a_sweep_names_a_model_of_the_hub_and_never_loads_torch_itself(tmp_path):
    (path := tmp_path / "sweep.toml").write_text(
        "[sweep]\nworkload = ['hf:distilbert/distilgpt2']\nrate = ['10gbit', '20gbit']"
    )
    code = f"""
import sys
from testbed.experiments.sweep.grid import read_grid
grid = read_grid({str(path)!r}, {{}}, predicted=True, spare_seed=1)
print(grid.scenario(grid.spots[1]).jobs[0].workload.model_dump_json())
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True
    )
    workload = json.loads(done.stdout)
    assert (workload["name"], workload["estimated"], len(workload["layers"])) == ("distilgpt2", True, 76)
    assert sum(layer["bytes"] for layer in workload["layers"]) == 4 * 81_912_576
    assert workload["layers"][0]["name"] == "transformer.wte.weight"
    assert "8 sequences of 1,024 tokens at 10 TFLOP/s" in workload["source"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("llama-1b", (16, 2048, 32, 8192, True)),
        ("llama-8b", (32, 4096, 32, 14_336, False)),
        ("llama-70b", (80, 8192, 64, 28_672, False)),
    ],
)
def test_the_built_in_llamas_agree_with_transformers_layer_by_layer(load, name, shape):
    built = load({**LLAMA, **dict(zip(SHAPE, shape, strict=True))}, flops_per_s=400e12)
    own = load_workload(name)
    assert (built.name, built.dtype) == ("model", own.dtype)
    assert [(each.name, each.bytes) for each in built.layers] == [(f"{e.name}.weight", e.bytes) for e in own.layers]
    # Only the built-in counts the norms.
    assert [each.forward_ms for each in built.layers] == pytest.approx([e.forward_ms for e in own.layers], abs=1e-3)


def test_all_experts_are_sent_but_a_token_meets_only_its_own(load):
    dense = load(SMALL, batch=3, sequence=16)
    sparse = load({**MIXTRAL, "num_experts_per_tok": 2}, batch=3, sequence=16)
    expert, router = 3 * 64 * 96, 64 * 8
    assert sparse.bytes - dense.bytes == 2 * 2 * (7 * expert + router)
    assert forward_flops(sparse) - forward_flops(dense) == pytest.approx(2 * 3 * 16 * 2 * (expert + router))


def test_a_sliding_window_counts_only_the_tokens_in_it(load):
    whole, windowed = (load({**MIXTRAL, "sliding_window": size}, batch=1, sequence=16) for size in (None, 4))
    left_out = sum(position - 4 for position in range(5, 17))
    assert forward_flops(whole) - forward_flops(windowed) == pytest.approx(2 * 4 * 64 * left_out)


@pytest.mark.parametrize(
    ("name", "parameters", "multiply_adds"),
    [
        ("microsoft/resnet-50", 25_557_032, 4.09e9),
        ("google-t5/t5-small", 60_506_624, 512 * (6 * 28 * 512**2 + 512 * 32_128 + 6 * 5 * 512 * 512)),
    ],
)
def test_other_kinds_of_model(load, name, parameters, multiply_adds):
    workload = load_workload(f"hf:{name}", batch=2)
    assert workload.bytes == 4 * parameters
    assert forward_flops(workload) == pytest.approx(2 * 2 * multiply_adds, rel=0.001)


SWITCH = {"model_type": "switch_transformers", "architectures": ["SwitchTransformersEncoderModel"], "num_layers": 4}
CROSS = {"model_type": "gpt2", "architectures": ["GPT2Model"], "n_layer": 2, "add_cross_attention": True}
SPEECH = {"model_type": "wav2vec2", "architectures": ["Wav2Vec2Model"], "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ('{"model_type": "llama",', {}, "not valid JSON.*line 1"),
        ({**SMALL, "architectures": None}, {}, "name one class"),
        ({**SMALL, "architectures": ["pipeline"]}, {}, "has no class 'pipeline'"),
        ({**SMALL, "quantization_config": {"bits": 4}}, {}, "quantised"),
        ({**SMALL, "hidden_size": "wide"}, {}, "cannot be built"),
        ({**SMALL, "num_hidden_layers": 10**6}, {}, "beyond the limit"),
        (SMALL, {"sequence": 200_000}, "at most 131,072 tokens"),
        (SMALL, {"batch": 0}, "The batch must be"),
        (SWITCH, {}, "cannot be built and run without its weights.*Give a trace"),
        (CROSS, {}, "crossattention.*take no part"),
        (SPEECH, {}, "its input is input_values"),
    ],
)
def test_refusals(load, config, settings, message):
    with pytest.raises(InputError, match=message):
        load(config, **settings)


def test_a_models_own_code_never_runs(load, tmp_path):
    (tmp_path / "model" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {**SMALL, "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert load(own).layers == load(SMALL).layers
    with pytest.raises(InputError, match="never runs a model's own code"):
        load({**own, "model_type": "own"})
    assert not (tmp_path / "ran").exists()


def test_says_what_to_install(load, monkeypatch):
    monkeypatch.setattr(huggingface, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install transformers"):
        load(SMALL)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:", "not a model's name"),
        ("distilbert/distilgpt2", "write hf:distilbert/distilgpt2"),
        ("llama-7b", "llama-8b.*hf:NAME"),
    ],
)
def test_faulty_names(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        load_workload(name, base=tmp_path)
