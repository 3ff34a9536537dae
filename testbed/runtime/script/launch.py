"""Both ends of a script's start: the variables that carry an `Order`, and what its processes do on finding one.

Each Python process of the script imports this before anything else, so it imports little.
"""

import atexit
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from testbed.core.errors import InputError

_ORDER, _PREFIX, _FIRST = "TESTBED_SCRIPT", "TESTBED_SCRIPT_PREFIX", "TESTBED_SCRIPT_FIRST"
_answered: dict[int, bool] = {}
"""Whether the script's first process has itself answered, by its id."""


class Order(NamedTuple):
    module: str
    """The module of this package whose `install` takes the order, once torch has been imported."""
    settings: dict[str, Any]
    answer: str
    """The path of a file that does not exist yet, through which the script's processes answer."""
    unanswered: str = ""
    """What the script's first process says at its end if none has answered. It then removes the file."""

    def environment(self) -> dict[str, str]:
        """This process's variables, with those that make a Python process follow the order."""
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            _ORDER: json.dumps(self),
            _PREFIX: sys.prefix,
            _FIRST: "1",
        }


def check_script(script: str) -> None:
    if not os.path.exists(script):  # noqa: PTH110 - it never raises, whatever the user typed
        advice = " Give the script alone, without the launcher." if _is_launcher(script) else ""
        raise InputError(f"{script}: no such script.{advice}")


def _is_launcher(word: str) -> bool:
    return Path(word).name.startswith(("python", "torchrun", "accelerate")) and not word.endswith(".py")


def tell(text: str) -> None:
    """Print a line of the testbed's among the script's own."""
    if sys.stderr:
        with suppress(OSError, ValueError):  # the script has closed it
            sys.stderr.write(f"testbed: {text}\n")
            sys.stderr.flush()


def arrive() -> None:
    """Follow the order in this process's variables."""
    order = Order(*json.loads(os.environ[_ORDER]))
    if os.environ.pop(_FIRST, None) and order.unanswered:
        _answered[os.getpid()] = False
        atexit.register(_conclude, order)

    def install() -> None:
        importlib.import_module(f"{__package__}.{order.module}").install(order)

    sys.meta_path.insert(0, _AfterTorch(install))


def answer(order: Order) -> None:
    """Keep the script's first process from saying that nobody has answered."""
    if os.getpid() in _answered:
        _answered[os.getpid()] = True  # so no file is left if the process is killed
    else:
        with suppress(OSError):  # as when another has made it
            Path(order.answer).touch(exist_ok=False)


def _conclude(order: Order) -> None:
    if os.getpid() not in _answered:  # a forked child inherits this call
        return
    with suppress(OSError):
        Path(order.answer).unlink()
        return
    if not _answered[os.getpid()] and not hasattr(sys, "last_value"):  # a traceback is answer enough
        tell(order.unanswered)


class _AfterTorch:
    """Calls back when the script has imported torch, which is after any variables that it sets for torch."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._callback()

            loader.exec_module = exec_module
        return spec
