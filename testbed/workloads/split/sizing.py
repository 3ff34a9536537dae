"""Turn a job's strategy and sizes into a split model, and refuse what cannot be built.

`keys` are the job's options that are set, by name. An OptionError names the one at fault.
"""

from collections.abc import Mapping
from typing import Any

from testbed.core.errors import InputError, OptionError
from testbed.core.limits import MAX_PARALLEL_STEPS
from testbed.schema.parallel import Dimension, Parallel, Transformer
from testbed.schema.workload import Workload
from testbed.workloads.split.strategy import sized
from testbed.workloads.split.transformers import TRANSFORMERS, build_transformer, size_transformer

SIZES = ("blocks", "hidden", "sequence", "micro_batches", "parameters", "recompute")
"""The options that change one of TRANSFORMERS."""
NEEDS: Mapping[str, Dimension] = {"prefetch": "fsdp", "skew": "ep", "drift": "ep"}
"""The options that mean something only with one dimension."""


def size_split(keys: Mapping[str, Any], seed: int) -> Parallel | None:
    """How the job is split, or None for plain data parallelism over a workload's layers."""
    try:
        sizes = sized(keys.get("parallel", (("dp", None),)), keys["workers"])
    except InputError as error:
        raise OptionError("parallel", str(error)) from None
    parallel = Parallel(sizes=sizes, seed=seed, **{key: keys[key] for key in NEEDS if key in keys})
    for key, dimension in NEEDS.items():
        if key in keys and parallel.size(dimension) == 1:
            raise OptionError(
                key, f"it would be ignored without {dimension}: add that to --parallel, or leave it out"
            )
    if _name(keys) in TRANSFORMERS and "train" not in keys:
        model = size_transformer(_name(keys), {key: keys[key] for key in (*SIZES, "batch") if key in keys})
        _check_fit(model, parallel, keys)
        return parallel.model_copy(update={"transformer": model})
    dimensions, known = dict(sizes).keys(), ", ".join(TRANSFORMERS)
    if stray := _first_size(keys):
        raise OptionError(stray, f"only a Transformer that is described by its sizes has this: use one of {known}")
    if dimensions & {"tp", "pp", "ep"} and "train" not in keys:  # training is refused with any split, later
        raise OptionError(
            "parallel", f"tp, pp and ep need a Transformer's sizes: give --workload as one of {known}"
        )
    return None if dimensions == {"dp"} else parallel


def transformer_workload(keys: Mapping[str, Any], parallel: Parallel) -> Workload:
    """The layers of a split Transformer, with one rank's share of their times."""
    assert parallel.transformer
    sharing, speed = parallel.size("tp") * parallel.size("pp"), keys.get("device_speed")
    try:
        return build_transformer(_name(keys), parallel.transformer, sharing=sharing, flops_per_s=speed)
    except InputError as error:
        raise OptionError(_first_size(keys) or "workload", str(error)) from None


def _check_fit(model: Transformer, parallel: Parallel, keys: Mapping[str, Any]) -> None:
    tensor, stages, experts = (parallel.size(dimension) for dimension in ("tp", "pp", "ep"))
    if stages > model.blocks:
        raise OptionError(
            "parallel", f"{stages} stages need a block each, and the model has {model.blocks}: lower pp"
        )
    if model.hidden % tensor:
        raise OptionError(
            "parallel", f"tp{tensor} does not divide the hidden size, {model.hidden}: change one of them"
        )
    sent = (tensor > 1) + (experts - 1)
    steps = parallel.ranks // stages * model.micro_batches * model.blocks * 2 * model.passes * max(1, sent)
    if steps > MAX_PARALLEL_STEPS:
        raise OptionError(
            next(key for key in ("micro_batches", "parallel", "workload") if key in keys),
            f"an iteration would have {steps:,} steps on all ranks, and the limit is {MAX_PARALLEL_STEPS:,}: "
            "use fewer micro-batches, blocks or workers",
        )


def _name(keys: Mapping[str, Any]) -> str:
    return str(keys["workload"]).strip().lower()


def _first_size(keys: Mapping[str, Any]) -> str | None:
    return next((key for key in SIZES if key in keys), None)
