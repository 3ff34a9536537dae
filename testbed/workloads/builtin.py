"""Built-in workloads: exact sizes, with compute times estimated from FLOPs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from testbed.errors import InputError
from testbed.spec.limits import MAX_BATCH
from testbed.spec.units import format_flops
from testbed.spec.workload import Workload
from testbed.workloads import architectures
from testbed.workloads.rows import Row, fold

DEFAULT_FLOPS_PER_S = 10e12
_FLOAT32_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Builtin:
    description: str
    steps: Callable[[], Iterable[architectures.Step]]
    batch: int
    sample: str


BUILTINS: Mapping[str, Builtin] = {
    "vgg16": Builtin(
        description="VGG-16: 138 million parameters, most of them in the last three layers",
        steps=architectures.vgg16,
        batch=64,
        sample="images",
    ),
    "resnet50": Builtin(
        description="ResNet-50: 26 million parameters in many small layers",
        steps=architectures.resnet50,
        batch=128,
        sample="images",
    ),
    "bert": Builtin(
        description="BERT-base: 109 million parameters in an embedding and 12 equal blocks",
        steps=architectures.bert,
        batch=32,
        sample=f"sequences of {architectures.BERT_TOKENS} tokens",
    ),
    "gpt2": Builtin(
        description="GPT-2 small: 124 million parameters in a tied embedding and 12 equal blocks",
        steps=architectures.gpt2,
        batch=4,
        sample=f"sequences of {architectures.GPT2_TOKENS} tokens",
    ),
}


def build_builtin(name: str, *, flops_per_s: float | None = None, batch: int | None = None) -> Workload:
    """The workload of one of BUILTINS. `batch` is per worker."""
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
