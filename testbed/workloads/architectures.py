"""Parameters and multiply-adds of well-known models, derived from their shapes.

Names are those of torchvision and Hugging Face Transformers. Work is for one sample.
"""

from collections.abc import Iterator
from typing import NamedTuple

BERT_TOKENS = 128
GPT2_TOKENS = 1024
_WIDTH = 768
_BLOCKS = 12


class Step(NamedTuple):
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


def bert() -> Iterator[Step]:
    tokens = BERT_TOKENS
    for table, entries in (("word", 30_522), ("token_type", 2), ("position", 512)):
        yield Step(f"embeddings.{table}_embeddings", entries * _WIDTH, 0)
    yield _norm("embeddings.LayerNorm", _WIDTH, tokens)
    for block in range(_BLOCKS):
        name = f"encoder.layer.{block}"
        for projection in ("query", "key", "value"):
            yield _linear(f"{name}.attention.self.{projection}", _WIDTH, _WIDTH, tokens)
        yield _attention(f"{name}.attention.self", tokens)
        yield _linear(f"{name}.attention.output.dense", _WIDTH, _WIDTH, tokens)
        yield _norm(f"{name}.attention.output.LayerNorm", _WIDTH, tokens)
        yield _linear(f"{name}.intermediate.dense", _WIDTH, 4 * _WIDTH, tokens)
        yield _linear(f"{name}.output.dense", 4 * _WIDTH, _WIDTH, tokens)
        yield _norm(f"{name}.output.LayerNorm", _WIDTH, tokens)
    yield _linear("pooler.dense", _WIDTH, _WIDTH)


def gpt2() -> Iterator[Step]:
    tokens, vocabulary = GPT2_TOKENS, 50_257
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


def _attention(name: str, tokens: int) -> Step:
    return Step(name, 0, 2 * tokens**2 * _WIDTH)
