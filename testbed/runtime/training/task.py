"""What `--train` names: call a setup function, train what it returns, and evaluate its accuracy.

The function is the user's own, or one of those in `models`.
"""

import importlib
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from testbed.core.errors import InputError, MachineError, TestbedError, suggest
from testbed.runtime.training.parameters import check_model
from testbed.schema.workload import BUILTIN_MODELS, ModelChoice

Setup = tuple[Any, ...]
"""The model, its optimizer, its batches, its loss, and optionally a learning-rate schedule and an accuracy."""

_CONTRACT = "must return (model, optimizer, batches, loss), and may add a learning-rate schedule and an accuracy"
_MOST_COPIES = 128
_MOST_BYTES = 2**28


class Task:
    """One rank's model, optimizer and batches."""

    def __init__(self, choice: ModelChoice, device: torch.device, *, rank: int, workers: int, seed: int) -> None:
        self._device = device
        function = find_function(choice)
        accepted = inspect.signature(function).parameters
        offered = {"rank": rank, "workers": workers, "device": device}
        arguments = {name: value for name, value in offered.items() if name in accepted}
        if choice.batch and "batch" not in accepted:
            raise InputError(f"{choice.name} takes no argument 'batch', so --batch would be ignored")
        _seed(seed)
        returned = function(**arguments, **({"batch": choice.batch} if choice.batch else {}))
        _seed(seed + 1 + rank)  # the same initial model, and then other batches and dropout
        if not isinstance(returned, tuple | list) or len(returned) not in (4, 5, 6):
            raise InputError(f"{choice.name} {_CONTRACT}, but returned {type(returned).__name__}")
        self.model, self.optimizer, batches, self._loss = returned[:4]
        self.schedule, self.accuracy = (*returned[4:], None, None)[:2]
        callables = callable(self._loss) and (self.accuracy is None or callable(self.accuracy))
        if not (isinstance(self.optimizer, Optimizer) and isinstance(batches, Iterable) and callables):
            raise InputError(
                f"{choice.name} {_CONTRACT}, but returned {[type(each).__name__ for each in returned]}"
            )
        if isinstance(self.model, nn.Module):
            self._move(device)
        check_model(self.model)
        self._batches = _endless(batches)

    def _move(self, device: torch.device) -> None:
        """Move the model, and the state that must lie beside it, such as class weights and Adagrad's sums."""
        self.model.to(device)
        if isinstance(self._loss, nn.Module):
            self._loss.to(device)
        if self.optimizer.state and device.type != "cpu":
            # Loading puts each tensor beside its parameter, except for the step counts that belong on the CPU.
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def loss(self, model: nn.Module) -> torch.Tensor:
        """The next batch's loss. A loss module takes outputs and targets, and a function the model and batch."""
        batch = next(self._batches)
        if isinstance(batch, Mapping) and not isinstance(batch, dict):  # such as a tokenizer's output
            batch = dict(batch) if self._device.type != "cpu" else batch
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), batch)
        loss = (
            self._loss(model(batch[0]), batch[1]) if isinstance(self._loss, nn.Module) else self._loss(model, batch)
        )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("the loss must be a tensor of one value that depends on the model's parameters")
        return loss

    def update(self) -> None:
        self.optimizer.step()
        if self.schedule:
            self.schedule.step()
        self.optimizer.zero_grad()


def find_function(choice: ModelChoice) -> Callable[..., object]:
    if choice.reference in BUILTIN_MODELS:
        place, name = "testbed.runtime.training.models", choice.reference
    else:
        place, _, name = choice.reference.rpartition(":")
        folder = Path(choice.folder)
        if place.endswith(".py"):
            file = folder / Path(place).expanduser()
            if not file.is_file():
                raise InputError(f"there is no file {file}")
            if file.stem in sys.modules or "." in file.stem:
                raise InputError(f"{file} cannot be imported as {file.stem!r}: rename it")
            folder, place = file.parent, file.stem
        sys.path.insert(0, str(folder))
    sys.argv = [place]  # a script may read its flags as it is imported
    module = importlib.import_module(place)
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{place} has no function {name!r}. {suggest(name, known)}")
    return function  # type: ignore[no-any-return]


@contextmanager
def users_code(choice: ModelChoice) -> Iterator[None]:
    """Report an error with the last line of the user's own that led to it."""
    try:
        yield
    except TestbedError:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001
        libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "<")
        own = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)
        ]
        place = f"{own[-1].filename}, line {own[-1].lineno}" if own else choice.name
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None


def device_for(kind: str, number: int = 0) -> torch.device:
    """A rank's device. Ranks are dealt out over the GPUs, and share them if there are too few."""
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        build = "sees none" if torch.version.cuda else "was built without CUDA"
        raise MachineError(f"--device cuda needs a GPU, and torch {torch.__version__} {build}: use --device cpu")
    device = torch.device("cuda", number % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _endless(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise InputError("the batches ran out: return a list, a DataLoader or an endless generator")


class Evaluation:
    """A model's accuracy over its training, from copies that are judged only when the timing has ended.

    When it is full it drops every other copy, and keeps half as many from then on.
    """

    def __init__(self, model: nn.Module, accuracy: Callable[[nn.Module], object]) -> None:
        self._model, self._accuracy = model, accuracy
        self._tensors = [*model.parameters(), *model.buffers()]
        self._room = max(2, min(_MOST_COPIES, _MOST_BYTES // sum(tensor.nbytes for tensor in self._tensors)))
        self._copies: dict[int, list[torch.Tensor]] = {}
        self._every = 1

    def keep(self, step: int, *, last: bool = False) -> None:
        if len(self._copies) >= self._room and not last:
            self._every *= 2
            self._copies = {at: copy for at, copy in self._copies.items() if at % self._every == 0}
        if last or step % self._every == 0:
            self._copies[step] = [tensor.detach().clone() for tensor in self._tensors]

    def judge(self) -> Iterator[tuple[int, float]]:
        """The step and the accuracy of each copy. This leaves the model as the last copy has it."""
        self._model.eval()
        for step, copies in self._copies.items():
            with torch.no_grad():
                for tensor, copy in zip(self._tensors, copies, strict=True):
                    tensor.copy_(copy)
                found = self._accuracy(self._model)
            if not isinstance(found, int | float | torch.Tensor) or not 0 <= (share := float(found)) <= 1:
                raise InputError(f"the accuracy must be a number from 0 to 1, not {found!r:.40}")
            yield step, share
