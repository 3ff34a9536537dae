"""A Hugging Face model as a workload, from its config.json alone.

Building the model needs torch, so huggingface_process.py does that in a process of its own. That process gets the
configuration as data, and is kept offline, so it can fetch neither weights nor code.
"""

import json
import os
import subprocess
import sys
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from testbed.core.errors import InputError
from testbed.core.text import quote, read_text
from testbed.schema.workload import Workload
from testbed.workloads.builtin import Model, Step, check_batch, estimate

HUB_PREFIX = "hf:"
CONFIG_FILE = "config.json"
_PATIENCE_S = 300


def names_hub(text: str) -> bool:
    return text.strip().lower().startswith(HUB_PREFIX)


@lru_cache(maxsize=64)
def fetch_config(name: str) -> str:
    """Return the text of the config.json that the hub has under this name. Nothing else is downloaded."""
    _need_transformers()
    from huggingface_hub import errors, hf_hub_download

    try:
        return read_text(Path(hf_hub_download(name, CONFIG_FILE)))
    except errors.HFValidationError:
        why = "it is not a model's name, such as hf:distilbert/distilgpt2"
    except errors.GatedRepoError:
        why = "the model is gated, so accept its terms and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        why = "the hub has no such model, or it is private and needs `hf auth login`"
    except errors.LocalEntryNotFoundError:
        why = "the hub cannot be reached or refuses it, and the file is not in its cache"
    except (errors.EntryNotFoundError, OSError) as error:
        why = str(error).strip().partition("\n")[0].rstrip(".")
    raise InputError(f"Cannot get the {CONFIG_FILE} of {quote(name)}: {why}. You can also give the file's path.")


def from_config(
    text: str, name: str, source: str, *, flops_per_s: float | None, batch: int | None, sequence: int | None
) -> Workload:
    """Build the workload of the model that a config.json describes. `source` names the file."""
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InputError(
            f"{source} is JSON, but neither a trace of torch.profiler, which has `traceEvents`, "
            f"nor the {CONFIG_FILE} of a model of transformers, which has `model_type`."
        )
    if batch is not None:
        check_batch(batch)
    _need_transformers()
    answer = _build(json.dumps({"config": config, "batch": batch, "sequence": sequence}))
    if "error" in answer:
        raise InputError(f"{source}: {answer['error']}")
    batch = answer["batch"]
    steps = [Step(tensor, values, flops / 2 / batch) for tensor, values, flops in answer["tensors"]]
    model = Model(lambda: iter(steps), batch, answer["sample"], name, dtype=answer["dtype"])
    workload = estimate(name, model, flops_per_s, batch)
    return workload.model_copy(update={"source": ". ".join([workload.source, *answer["notes"]])})


def _need_transformers() -> None:
    if find_spec("transformers") is None:
        raise InputError(
            "A Hugging Face model needs the package transformers. Install it with "
            f"`{sys.executable} -m pip install transformers`, or install the testbed with its extra `huggingface`."
        )


@lru_cache(maxsize=64)  # A sweep resolves its scenario again for each point.
def _build(request: str) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "testbed.workloads.huggingface_process"],
            input=request.encode(),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"},
            timeout=_PATIENCE_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"the model was not built and run within {_PATIENCE_S} s. Give a trace of it instead."}
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        return {"error": f"the process that builds the model failed: {reason}"}
    answer: dict[str, Any] = json.loads(done.stdout)
    return answer
