"""The checkpoints that a scheduler asks for, so that it can try something and then undo it."""

import copy
import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer


class Checkpoints:
    """A state in memory to go back to: model, optimizers, residuals and random generators."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], schedule: Any) -> None:
        """The list of optimizers may still grow. The schedule is the first one's."""
        self._model, self._optimizers, self._schedule = model, optimizers, schedule
        self._device = next(model.parameters()).device
        self._saved: dict[str, Any] = {}

    def save(self, residuals: Sequence[torch.Tensor]) -> None:
        self._saved = {
            "tensors": [tensor.detach().clone() for tensor in self._tensors(residuals)],
            "optimizers": [_copied(each.state) for each in self._optimizers],
            "random": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
            "device": torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None,
        }
        if self._schedule:
            groups = self._optimizers[0].param_groups
            settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
            self._saved["schedule"] = copy.deepcopy((self._schedule.state_dict(), settings))

    def restore(self, residuals: Sequence[torch.Tensor]) -> None:
        with torch.no_grad():
            for tensor, saved in zip(self._tensors(residuals), self._saved["tensors"], strict=True):
                tensor.copy_(saved)
        for optimizer, state in itertools.zip_longest(self._optimizers, self._saved["optimizers"]):
            optimizer.state.clear()
            optimizer.state.update(_copied(state or {}))
        python, numpy, own = self._saved["random"]
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)
        if self._saved["device"] is not None:
            torch.cuda.set_rng_state(self._saved["device"], self._device)
        if self._schedule:
            state, settings = copy.deepcopy(self._saved["schedule"])
            self._schedule.load_state_dict(state)
            for group, saved in zip(self._optimizers[0].param_groups, settings, strict=True):
                group.update(saved)

    def _tensors(self, residuals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [*self._model.parameters(), *self._model.buffers(), *residuals]


def _copied(state: dict[torch.Tensor, Any]) -> dict[torch.Tensor, Any]:
    return {parameter: copy.deepcopy(own) for parameter, own in state.items()}
