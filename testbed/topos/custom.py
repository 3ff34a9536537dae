"""Run a user's own Mininet Topo class, named as file.py or file.py:ClassName."""

import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from testbed.errors import InputError, suggest
from testbed.spec.text import read_text
from testbed.topos.base import Topo
from testbed.topos.graph import Graph
from testbed.topos.reader import read_topo

_REFERENCE = re.compile(r"(?P<file>.+\.py)(?::(?P<name>[^:/\\]*))?")
_MODULE = "custom_topology"


def names_class(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def short_name(reference: str) -> str:
    match = _REFERENCE.fullmatch(reference)
    return match["name"] or Path(match["file"]).stem if match else reference


def read_class(reference: str, folder: Path, arguments: Mapping[str, Any]) -> Graph:
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise InputError(f'{reference!r} does not name a class. Write it as "file.py:ClassName".')
    path = folder / match["file"]
    if match["file"].startswith("~/"):
        path = Path(match["file"]).expanduser()
    read_text(path)  # for its account of a missing or unreadable file
    with _running(path):
        return read_topo(_choose(runpy.run_path(str(path), run_name=_MODULE), match["name"]), arguments)


def _choose(namespace: Mapping[str, Any], name: str | None) -> type[Topo]:
    classes = {
        key: value
        for key, value in namespace.items()
        if isinstance(value, type) and issubclass(value, Topo) and value is not Topo
    }
    if name:
        if name not in classes:
            raise InputError(f"it has no Topo class called {name!r}. {suggest(name, classes)}")
        return classes[name]
    own = [key for key, value in classes.items() if value.__module__ == _MODULE]
    if not own:
        raise InputError("it defines no subclass of mininet.topo.Topo")
    if len(own) > 1:
        raise InputError(f"it defines {', '.join(own)}. Choose one, as in file.py:{own[0]}.")
    return classes[own[0]]


@contextmanager
def _running(path: Path) -> Iterator[None]:
    """Let the file import its neighbours, keep what it prints out of --json, and say where it fails."""
    folder = str(path.parent.resolve())
    sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code may raise anything)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        what = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{where}: {what}") from None
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
