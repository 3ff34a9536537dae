"""A workload is a model's layers with their gradient sizes and compute times, input layer first.

A model that is really trained also has the records here that say which it is, and what profiling it found.
"""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field

from testbed.core.limits import MAX_LAYER_MS, MAX_LAYERS, MAX_WORKLOAD_BYTES
from testbed.core.record import Record


class Layer(Record):
    name: str
    bytes: int = Field(gt=0, le=MAX_WORKLOAD_BYTES)
    forward_ms: float = Field(ge=0, le=MAX_LAYER_MS)
    backward_ms: float = Field(ge=0, le=MAX_LAYER_MS)


class Workload(Record):
    name: str
    source: str
    """The file that the workload was read from, or how a built-in's times were estimated."""
    estimated: bool = False
    """True if the compute times come from FLOP counts, not from a profile."""
    layers: tuple[Layer, ...] = Field(min_length=1, max_length=MAX_LAYERS)
    optimizer_ms: float = Field(default=0.0, ge=0, le=MAX_LAYER_MS, exclude_if=lambda ms: not ms)
    """The time of the optimizer's step, beyond the layers' own times."""

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def forward_ms(self) -> float:
        return sum(layer.forward_ms for layer in self.layers)

    @property
    def backward_ms(self) -> float:
        return sum(layer.backward_ms for layer in self.layers)

    @property
    def compute_ms(self) -> float:
        """The time of one iteration without communication."""
        return self.forward_ms + self.backward_ms + self.optimizer_ms

    @property
    def updated_layers(self) -> tuple[Layer, ...]:
        """The layers, each with its bytes' share of the optimizer's time added to its forward pass.

        That is where an update lies under every scheduler: after the layer's exchange, and before its next use.
        """
        if not (ms_per_byte := self.optimizer_ms / self.bytes):
            return self.layers
        return tuple(
            layer.model_copy(update={"forward_ms": layer.forward_ms + layer.bytes * ms_per_byte})
            for layer in self.layers
        )

    def slowed(self, factor: float) -> Self:
        """The same workload with all of its times multiplied."""
        layers = tuple(
            each.model_copy(update={key: factor * getattr(each, key) for key in ("forward_ms", "backward_ms")})
            for each in self.layers
        )
        return self.model_copy(update={"layers": layers, "optimizer_ms": factor * self.optimizer_ms})


Device = Literal["cpu", "cuda"]

BUILTIN_MODELS = {
    "cnn": "A VGG-like CNN of 1.5 million parameters, on 1,797 handwritten digits",
    "mlp": "A perceptron of 0.3 million parameters, on the same digits, with a fifth held out to measure accuracy",
    "transformer": "A Transformer of 0.8 million parameters, on the characters of Python's reference manual",
}


class ModelChoice(Record):
    reference: str
    """A built-in's name, module:function or file.py:function."""
    folder: str = ""
    """The folder in which a user's module or file is looked for."""
    device: Device = "cpu"
    batch: int | None = None

    @property
    def name(self) -> str:
        return self.reference.replace("\\", "/").rpartition("/")[2]


class GradientStatistics(Record):
    """How a step of plain SGD changes the loss: by learning_rate × (mean ± deviation / √batches)."""

    loss: float = Field(gt=0)
    learning_rate: float = Field(gt=0)
    mean: float = Field(ge=0)
    """The squared norm of the true gradient."""
    deviation: float = Field(ge=0)
    """The standard deviation of the dot product of one worker's gradient with the true one."""


class CompressionTime(Record):
    """The time to compress a whole model's gradient and to unpack what arrives."""

    fixed_s: float
    per_ratio_s: float = 0.0

    @classmethod
    def through(cls, measure_s: Callable[[float], float]) -> Self:
        """Draw a line through the times at a small and at a large ratio."""
        small, large = 0.001, 0.1
        small_s, large_s = measure_s(small), measure_s(large)
        slope = max(0.0, large_s - small_s) / (large - small)
        return cls(fixed_s=max(0.0, small_s - small * slope), per_ratio_s=slope)

    def at(self, ratio: float) -> float:
        return self.fixed_s + ratio * self.per_ratio_s


class Training(Record):
    model: ModelChoice
    parameters: tuple[tuple[str, ...], ...]
    """The names of the parameters in each of the workload's layers."""
    has_unused: bool
    """Whether any parameter got no gradient in some profiled step."""
    gpus: int
    memory_bytes: int
    """The memory of a process that trains the model."""
    value_bytes: int = 4
    statistics: GradientStatistics | None = None
    compression: CompressionTime | None = None


class Profiled(Record):
    workload: Workload
    training: Training
