"""The built-in workloads: well-known models with exact sizes, and compute times estimated from FLOPs.

Parameters and multiply-adds follow from each model's shapes. The names of its steps are those of torchvision and
Hugging Face Transformers.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.core.limits import MAX_BATCH
from testbed.core.units import format_flops
from testbed.schema.workload import Workload
from testbed.workloads.readers.base import Row, fold

DEFAULT_FLOPS_PER_S = 10e12
_FLOAT32_BYTES = 4
_BERT_TOKENS, _GPT2_TOKENS = 128, 1024
_WIDTH = 768
_BLOCKS = 12


class Step(NamedTuple):
    """One step of the forward pass, with its work for one sample."""

    name: str
    parameters: int
    multiply_adds: int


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


def _convolution(name: str, inputs: int, outputs: int, *, kernel: int, side: int, bias: bool = False) -> Step:
    weights = inputs * outputs * kernel**2
    return Step(name, weights + (outputs if bias else 0), weights * side**2)


def _linear(name: str, inputs: int, outputs: int, positions: int = 1) -> Step:
    return Step(name, (inputs + 1) * outputs, inputs * outputs * positions)


def _norm(name: str, channels: int, positions: int) -> Step:
    return Step(name, 2 * channels, channels * positions)


def _attention(name: str, tokens: int, width: int = _WIDTH) -> Step:
    return Step(name, 0, 2 * tokens**2 * width)


class Builtin(NamedTuple):
    """A built-in model, with its default batch for one worker and what that batch counts."""

    steps: Callable[[], Iterator[Step]]
    batch: int
    sample: str
    description: str


BUILTINS = {
    "vgg16": Builtin(vgg16, 64, "images", "VGG-16: 138 million parameters, most of them in the last three layers"),
    "resnet50": Builtin(resnet50, 128, "images", "ResNet-50: 26 million parameters in many small layers"),
    "bert": Builtin(
        bert,
        32,
        f"sequences of {_BERT_TOKENS} tokens",
        "BERT-base: 109 million parameters in an embedding and 12 equal blocks",
    ),
    "bert-large": Builtin(
        partial(bert, width=1024, blocks=24),
        8,
        f"sequences of {_BERT_TOKENS} tokens",
        "BERT-large: 335 million parameters in an embedding and 24 equal blocks",
    ),
    "gpt2": Builtin(
        gpt2,
        4,
        f"sequences of {_GPT2_TOKENS} tokens",
        "GPT-2 small: 124 million parameters in a tied embedding and 12 equal blocks",
    ),
}


def build_builtin(name: str, *, flops_per_s: float | None = None, batch: int | None = None) -> Workload:
    """Build the workload of one of BUILTINS. `batch` is per worker."""
    builtin = BUILTINS[name]
    flops_per_s = DEFAULT_FLOPS_PER_S if flops_per_s is None else flops_per_s
    batch = builtin.batch if batch is None else batch
    if not 0 < flops_per_s < math.inf:
        raise InputError(f"The device speed must be above 0 and finite, such as 10tflops, not {flops_per_s:g}.")
    if not 1 <= batch <= MAX_BATCH:
        raise InputError(f"The batch must be from 1 to {MAX_BATCH:,}, not {batch}.")
    setting = f"batch of {batch} {builtin.sample} at {format_flops(flops_per_s)}"
    rows = []
    for step in builtin.steps():
        forward_ms = 2 * step.multiply_adds * batch / flops_per_s * 1000
        size = step.parameters * _FLOAT32_BYTES
        rows.append(Row(f"{name} with a {setting}", step.name, size, forward_ms, 2 * forward_ms))
    source = f"times estimated from FLOPs, for a {setting}"
    return Workload(name=name, source=source, estimated=True, layers=fold(rows, name))
