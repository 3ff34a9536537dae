"""From what the user typed to a real model."""

import re
from pathlib import Path

from testbed.errors import InputError, suggest
from testbed.spec.training import BUILTIN_MODELS, Device, ModelChoice

_FUNCTION = re.compile(r"(?:.+\.py|\w+(?:\.\w+)*):\w+")


def choose_model(reference: str, *, base: Path, device: Device, batch: int | None) -> ModelChoice:
    if reference.strip().lower() in BUILTIN_MODELS:
        return ModelChoice(reference=reference.strip().lower(), device=device, batch=batch)
    if not _FUNCTION.fullmatch(reference):
        raise InputError(
            f"unknown model {reference!r}. {suggest(reference, BUILTIN_MODELS)} "
            "Or name a function of your own, as module:function or file.py:function."
        )
    return ModelChoice(reference=reference, folder=str(base.absolute()), device=device, batch=batch)
