"""Reads a user's own Mininet file, named as file.py, or as file.py:name,3,key=value like `mn --topo`."""

import json
import os
import pickle
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from testbed.core.errors import InputError
from testbed.core.text import read_text
from testbed.topology.graph import Graph, read_edge

Answers = dict[bytes, dict[str, Any]]

_REFERENCE = re.compile(r"(?P<file>.+?\.py)(?::(?P<name>[^:/\\,]*))?(?P<arguments>(?:,[^,]+)*)")
_PATIENCE_S = 60
_remembered: ContextVar[Answers] = ContextVar("remembered")


def names_class(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def short_name(reference: str) -> str:
    match = _REFERENCE.fullmatch(reference)
    return (match["name"] or Path(match["file"]).stem) + match["arguments"] if match else reference


@contextmanager
def remembering(answers: Answers) -> Iterator[None]:
    """Within this context, a file runs only once for the same arguments, however many scenarios name it."""
    token = _remembered.set(answers)
    try:
        yield
    finally:
        _remembered.reset(token)


def read_class(reference: str, folder: Path, arguments: Mapping[str, Any]) -> Graph:
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise InputError(f'{reference!r} does not name a class. Write it as "file.py:ClassName".')
    path = Path(match["file"]).expanduser() if match["file"].startswith("~/") else folder / match["file"]
    choice = (match["name"] or "") + match["arguments"]
    request = pickle.dumps({"path": str(path), "text": read_text(path), "choice": choice, "arguments": arguments})
    answers = _remembered.get({})
    if request not in answers:
        answers[request] = _run(path, request)
    answer = answers[request]
    try:
        if "error" in answer:
            raise InputError(answer["error"])
        graph = Graph(list(answer["hosts"]), list(answer["switches"]))
        graph.edges = [read_edge(*link) for link in answer["links"]]
        for edge in graph.edges:
            graph.check_edge(edge)
    except InputError as error:
        line = f", line {answer['line']}" if answer.get("line") else ""
        raise InputError(f"{path}{line}: {error}") from None
    for note in answer["notes"]:
        warnings.warn(f"{path}: {note}", stacklevel=1)
    return graph


def _run(path: Path, request: bytes) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "testbed.topology.mininet_process"],
            input=request,
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            timeout=_PATIENCE_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{path} was still running after {_PATIENCE_S} s. Does it wait for something?") from None
    printed = done.stderr.decode(errors="replace")
    if done.returncode or not done.stdout:
        reason = printed.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise InputError(f"{path} could not be run: {reason}")
    if sys.stderr:
        sys.stderr.write(printed)
    answer: dict[str, Any] = json.loads(done.stdout)
    return answer
