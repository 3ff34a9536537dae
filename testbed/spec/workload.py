"""A workload: layers with gradient sizes and compute times, input layer first."""

from pydantic import Field

from testbed.spec.base import Record
from testbed.spec.limits import MAX_LAYER_MS, MAX_LAYERS, MAX_WORKLOAD_BYTES


class Layer(Record):
    name: str
    bytes: int = Field(gt=0, le=MAX_WORKLOAD_BYTES)
    forward_ms: float = Field(ge=0, le=MAX_LAYER_MS)
    backward_ms: float = Field(ge=0, le=MAX_LAYER_MS)


class Workload(Record):
    name: str
    source: str
    """The file that it was read from, or how a built-in's times were estimated."""
    estimated: bool = False
    """True if the compute times come from FLOP counts, not from a profile."""
    layers: tuple[Layer, ...] = Field(min_length=1, max_length=MAX_LAYERS)

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def forward_ms(self) -> float:
        return sum(layer.forward_ms for layer in self.layers)

    @property
    def backward_ms(self) -> float:
        return sum(layer.backward_ms for layer in self.layers)
