"""Transformers described by their sizes, for tensor, pipeline, expert and sharded parallelism."""

from collections.abc import Mapping
from typing import Any

from testbed.core.errors import InputError
from testbed.core.limits import MAX_LAYER_MS, MAX_WORKLOAD_BYTES
from testbed.core.units import format_flops, format_size
from testbed.schema.parallel import HALF_BYTES, Transformer
from testbed.schema.workload import Layer, Workload
from testbed.workloads.builtin import DEFAULT_FLOPS_PER_S

TRANSFORMERS: Mapping[str, Mapping[str, int]] = {
    "gpt-25m": {"blocks": 8, "hidden": 512, "sequence": 256, "batch": 4, "micro_batches": 4},
    "gpt-100m": {"blocks": 8, "hidden": 1024, "sequence": 512, "batch": 4, "micro_batches": 4},
    "gpt-1b": {"blocks": 20, "hidden": 2048, "sequence": 1024, "batch": 4, "micro_batches": 4},
    "gpt-3b": {
        "blocks": 54,
        "hidden": 2000,
        "sequence": 1024,
        "batch": 32,
        "micro_batches": 8,
        "parameters": 3 * 10**9,
    },
    "gpt-13b": {"blocks": 40, "hidden": 5120, "sequence": 2048, "batch": 4, "micro_batches": 4},
}


def size_transformer(name: str, changes: Mapping[str, Any]) -> Transformer:
    """One of TRANSFORMERS with some sizes changed. Unless they are given, a block has 12 h² parameters."""
    sizes = {**TRANSFORMERS[name], **changes}
    if "parameters" not in sizes or (changes.keys() & {"blocks", "hidden"} and "parameters" not in changes):
        sizes["parameters"] = 12 * sizes["blocks"] * sizes["hidden"] ** 2
    return Transformer(**sizes)


def describe_transformer(model: Transformer) -> str:
    return (
        f"{model.parameters / 1e6:,.0f} million parameters in {model.blocks} block{'s' * (model.blocks > 1)} of "
        f"hidden size {model.hidden}, with {model.micro_batches} × {model.batch} sequences of "
        f"{model.sequence} tokens"
    )


def build_transformer(name: str, model: Transformer, *, sharing: int, flops_per_s: float | None) -> Workload:
    """A layer for each block, with all of its bytes. Its times are one rank's share of an iteration.

    `sharing` ranks split the model's compute among them.
    """
    flops_per_s = flops_per_s or DEFAULT_FLOPS_PER_S
    if (size := HALF_BYTES * model.parameters) > MAX_WORKLOAD_BYTES:
        raise InputError(f"this model has {format_size(size)}, and the limit is {format_size(MAX_WORKLOAD_BYTES)}")
    tokens = model.micro_batches * model.batch * model.sequence
    forward_ms = 2 * model.parameters / model.blocks * tokens / sharing / flops_per_s * 1000
    backward_ms = model.passes * forward_ms
    if backward_ms > MAX_LAYER_MS:
        raise InputError("a block's backward passes would take over an hour: use smaller sizes or a faster device")
    layers = tuple(
        Layer(
            name=f"block{index}", bytes=max(1, size // model.blocks), forward_ms=forward_ms, backward_ms=backward_ms
        )
        for index in range(model.blocks)
    )
    usual = size_transformer(name, {})
    same = (model.blocks, model.hidden, model.parameters) == (usual.blocks, usual.hidden, usual.parameters)
    source = f"times estimated from FLOPs, for {describe_transformer(model)} at {format_flops(flops_per_s)}"
    return Workload(name=name if same else "gpt", source=source, estimated=True, layers=layers)
