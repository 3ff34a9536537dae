"""A real model to train, and what profiling it found."""

from typing import Literal

from testbed.spec.base import Record
from testbed.spec.workload import Workload

Device = Literal["cpu", "cuda"]

BUILTIN_MODELS = {
    "cnn": "A VGG-like CNN of 1.5 million parameters, on 1,797 handwritten digits",
    "transformer": "A Transformer of 0.8 million parameters, on the characters of Python's reference manual",
}


class ModelChoice(Record):
    reference: str
    """A built-in's name, module:function or file.py:function."""
    folder: str = ""
    """Where a user's module or file is looked for."""
    device: Device = "cpu"
    batch: int | None = None

    @property
    def name(self) -> str:
        return self.reference.replace("\\", "/").rpartition("/")[2]


class Training(Record):
    model: ModelChoice
    parameters: tuple[tuple[str, ...], ...]
    """The names of those of each of the workload's layers."""
    has_unused: bool
    """Whether one of them got no gradient in some profiled step."""
    gpus: int
    memory_bytes: int
    """Of a process that trains it."""


class Profiled(Record):
    workload: Workload
    training: Training
