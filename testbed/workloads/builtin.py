"""The built-in workloads: well-known models with exact sizes, and compute times estimated from FLOPs.

Parameters and multiply-adds follow from each model's shapes. The names of its steps are those of torchvision and
Hugging Face Transformers.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from testbed.core.errors import InputError, OptionError
from testbed.core.limits import MAX_BATCH
from testbed.core.units import format_flops
from testbed.schema.workload import DTYPE_BYTES, Dtype, Workload
from testbed.workloads.readers.base import Row, fold

DEFAULT_FLOPS_PER_S = 10e12
_BERT_TOKENS, _GPT2_TOKENS = 128, 1024
_WIDTH = 768
_BLOCKS = 12
_LLAMA_TOKENS, _LLAMA_VOCABULARY, _LLAMA_KEY_HEADS = 8192, 128_256, 8


class Step(NamedTuple):
    """One step of the forward pass, with its work for one sample."""

    name: str
    parameters: int
    multiply_adds: float


def vgg16() -> Iterator[Step]:
    channels, side, index = 3, 224, 0
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            yield _convolution(f"features.{index}", channels, width, kernel=3, side=side, bias=True)
            channels, index = width, index + 2
        side, index = side // 2, index + 1
    yield _linear("classifier.0", channels * side**2, 4096)
    yield _linear("classifier.3", 4096, 4096)
    yield _linear("classifier.6", 4096, 1000)


def resnet50() -> Iterator[Step]:
    yield _convolution("conv1", 3, 64, kernel=7, side=112)
    yield _norm("bn1", 64, 112**2)
    channels, side_in = 64, 56
    for stage, (width, depth, side) in enumerate(((64, 3, 56), (128, 4, 28), (256, 6, 14), (512, 3, 7)), 1):
        for block in range(depth):
            name = f"layer{stage}.{block}"
            # torchvision strides in the second convolution, so the first still sees the larger image.
            yield _convolution(f"{name}.conv1", channels, width, kernel=1, side=side_in)
            yield _norm(f"{name}.bn1", width, side_in**2)
            yield _convolution(f"{name}.conv2", width, width, kernel=3, side=side)
            yield _norm(f"{name}.bn2", width, side**2)
            yield _convolution(f"{name}.conv3", width, 4 * width, kernel=1, side=side)
            yield _norm(f"{name}.bn3", 4 * width, side**2)
            if block == 0:
                yield _convolution(f"{name}.downsample.0", channels, 4 * width, kernel=1, side=side)
                yield _norm(f"{name}.downsample.1", 4 * width, side**2)
            channels, side_in = 4 * width, side
    yield _linear("fc", channels, 1000)


def bert(width: int = _WIDTH, blocks: int = _BLOCKS) -> Iterator[Step]:
    tokens = _BERT_TOKENS
    for table, entries in (("word", 30_522), ("token_type", 2), ("position", 512)):
        yield Step(f"embeddings.{table}_embeddings", entries * width, 0)
    yield _norm("embeddings.LayerNorm", width, tokens)
    for block in range(blocks):
        name = f"encoder.layer.{block}"
        for projection in ("query", "key", "value"):
            yield _linear(f"{name}.attention.self.{projection}", width, width, tokens)
        yield _attention(f"{name}.attention.self", tokens, width)
        yield _linear(f"{name}.attention.output.dense", width, width, tokens)
        yield _norm(f"{name}.attention.output.LayerNorm", width, tokens)
        yield _linear(f"{name}.intermediate.dense", width, 4 * width, tokens)
        yield _linear(f"{name}.output.dense", 4 * width, width, tokens)
        yield _norm(f"{name}.output.LayerNorm", width, tokens)
    yield _linear("pooler.dense", width, width)


def gpt2() -> Iterator[Step]:
    tokens, vocabulary = _GPT2_TOKENS, 50_257
    yield Step("wte", vocabulary * _WIDTH, 0)
    yield Step("wpe", 1024 * _WIDTH, 0)
    for block in range(_BLOCKS):
        name = f"h.{block}"
        yield _norm(f"{name}.ln_1", _WIDTH, tokens)
        yield _linear(f"{name}.attn.c_attn", _WIDTH, 3 * _WIDTH, tokens)
        yield _attention(f"{name}.attn", tokens)
        yield _linear(f"{name}.attn.c_proj", _WIDTH, _WIDTH, tokens)
        yield _norm(f"{name}.ln_2", _WIDTH, tokens)
        yield _linear(f"{name}.mlp.c_fc", _WIDTH, 4 * _WIDTH, tokens)
        yield _linear(f"{name}.mlp.c_proj", 4 * _WIDTH, _WIDTH, tokens)
    yield _norm("ln_f", _WIDTH, tokens)
    # The head shares wte's weights, whose gradient is complete only when backward reaches wte.
    yield Step("lm_head", 0, tokens * _WIDTH * vocabulary)


def llama(tokens: int, *, blocks: int, width: int, heads: int, mlp_width: int, tied: bool) -> Iterator[Step]:
    """Llama 3, in which each module has one tensor and no bias."""

    def projection(name: str, inputs: int, outputs: int) -> Step:
        return Step(name, inputs * outputs, inputs * outputs * tokens)

    key_width = _LLAMA_KEY_HEADS * width // heads
    yield Step("model.embed_tokens", _LLAMA_VOCABULARY * width, 0)
    for block in range(blocks):
        name = f"model.layers.{block}"
        yield Step(f"{name}.input_layernorm", width, width * tokens)
        yield projection(f"{name}.self_attn.q_proj", width, width)
        yield projection(f"{name}.self_attn.k_proj", width, key_width)
        yield projection(f"{name}.self_attn.v_proj", width, key_width)
        # Each token meets only itself and those before it, once for the scores and once for the values.
        yield Step(f"{name}.self_attn", 0, tokens * (tokens + 1) * width)
        yield projection(f"{name}.self_attn.o_proj", width, width)
        yield Step(f"{name}.post_attention_layernorm", width, width * tokens)
        yield projection(f"{name}.mlp.gate_proj", width, mlp_width)
        yield projection(f"{name}.mlp.up_proj", width, mlp_width)
        yield projection(f"{name}.mlp.down_proj", mlp_width, width)
    yield Step("model.norm", width, width * tokens)
    head = projection("lm_head", width, _LLAMA_VOCABULARY)
    yield head._replace(parameters=0) if tied else head


def _convolution(name: str, inputs: int, outputs: int, *, kernel: int, side: int, bias: bool = False) -> Step:
    weights = inputs * outputs * kernel**2
    return Step(name, weights + (outputs if bias else 0), weights * side**2)


def _linear(name: str, inputs: int, outputs: int, positions: int = 1) -> Step:
    return Step(name, (inputs + 1) * outputs, inputs * outputs * positions)


def _norm(name: str, channels: int, positions: int) -> Step:
    return Step(name, 2 * channels, channels * positions)


def _attention(name: str, tokens: int, width: int = _WIDTH) -> Step:
    return Step(name, 0, 2 * tokens**2 * width)


class Model(NamedTuple):
    """A model's steps, with its default batch for one worker and what that batch counts."""

    steps: Callable[[], Iterator[Step]]
    batch: int
    sample: str
    description: str
    dtype: Dtype | None = None
    flops_per_s: float = DEFAULT_FLOPS_PER_S
    inside_bps: float | None = None
    """The usual rate between the GPUs of a machine that trains it."""
    with_sequence: "Callable[[int], Model] | None" = None
    """Gives the same model for sequences of another number of tokens."""


def _llama(description: str, steps: Callable[[int], Iterator[Step]], tokens: int = _LLAMA_TOKENS) -> Model:
    return Model(
        partial(steps, tokens),
        1,
        f"sequences of {tokens:,} tokens",
        description,
        dtype="bf16",
        flops_per_s=400e12,
        inside_bps=1.6e12,
        with_sequence=partial(_llama, description, steps),
    )


BUILTINS = {
    "vgg16": Model(vgg16, 64, "images", "VGG-16: 138 million parameters, most of them in the last three layers"),
    "resnet50": Model(resnet50, 128, "images", "ResNet-50: 26 million parameters in many small layers"),
    "bert": Model(
        bert,
        32,
        f"sequences of {_BERT_TOKENS} tokens",
        "BERT-base: 109 million parameters in an embedding and 12 equal blocks",
    ),
    "bert-large": Model(
        partial(bert, width=1024, blocks=24),
        8,
        f"sequences of {_BERT_TOKENS} tokens",
        "BERT-large: 335 million parameters in an embedding and 24 equal blocks",
    ),
    "gpt2": Model(
        gpt2,
        4,
        f"sequences of {_GPT2_TOKENS} tokens",
        "GPT-2 small: 124 million parameters in a tied embedding and 12 equal blocks",
    ),
    "llama-1b": _llama(
        "Llama 3.2 1B: 1.2 billion parameters in bf16, in a tied embedding and 16 equal blocks",
        partial(llama, blocks=16, width=2048, heads=32, mlp_width=8192, tied=True),
    ),
    "llama-8b": _llama(
        "Llama 3.1 8B: 8.0 billion parameters in bf16, in an embedding, 32 equal blocks and a head",
        partial(llama, blocks=32, width=4096, heads=32, mlp_width=14_336, tied=False),
    ),
    "llama-70b": _llama(
        "Llama 3.1 70B: 70.6 billion parameters in bf16, in an embedding, 80 equal blocks and a head",
        partial(llama, blocks=80, width=8192, heads=64, mlp_width=28_672, tied=False),
    ),
}


def build_builtin(
    name: str, *, flops_per_s: float | None = None, batch: int | None = None, sequence: int | None = None
) -> Workload:
    """Build the workload of one of BUILTINS. `batch` is per worker, and `sequence` is in tokens."""
    model = BUILTINS[name]
    if sequence is not None:
        if not model.with_sequence:
            raise OptionError("sequence", f"{name} has only {model.sample}: leave it out")
        model = model.with_sequence(sequence)
    return estimate(name, model, flops_per_s, batch)


def check_batch(batch: int) -> None:
    if not 1 <= batch <= MAX_BATCH:
        raise InputError(f"The batch must be from 1 to {MAX_BATCH:,}, not {batch}.")


def estimate(name: str, model: Model, flops_per_s: float | None, batch: int | None) -> Workload:
    """Turn a model's steps into layers, with the times that their multiply-adds take at this speed."""
    flops_per_s = model.flops_per_s if flops_per_s is None else flops_per_s
    batch = model.batch if batch is None else batch
    if not 0 < flops_per_s < math.inf:
        raise InputError(f"The device speed must be above 0 and finite, such as 10tflops, not {flops_per_s:g}.")
    check_batch(batch)
    samples = re.sub(r"^(\w+)s\b", r"\1", model.sample) if batch == 1 else model.sample
    setting = f"batch of {batch} {samples} at {format_flops(flops_per_s)}"
    rows = []
    for step in model.steps():
        forward_ms = 2 * step.multiply_adds * batch / flops_per_s * 1000
        size = step.parameters * DTYPE_BYTES[model.dtype or "fp32"]
        rows.append(Row(f"{name} with a {setting}", step.name, size, forward_ms, 2 * forward_ms))
    source = f"times estimated from FLOPs, for a {setting}"
    return Workload(name=name, source=source, estimated=True, layers=fold(rows, name), dtype=model.dtype)
