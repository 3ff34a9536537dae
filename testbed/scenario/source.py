"""Where settings come from: a shipped preset, a user's file or the flags.

A `Source` keeps that, so that an error can point at the flag, or at the file, the line and the key.
"""

import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from testbed.core.errors import InputError, OptionError, suggest
from testbed.core.text import read_text

Model = TypeVar("Model", bound=BaseModel)
Place = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""
Kind = Literal["policy", "topology", "scenario"]

_FOLDERS: dict[Kind, str] = {"policy": "policies", "topology": "topologies", "scenario": "scenarios"}
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has them inside the package, and a checkout beside it.
_ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent


def presets(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / _FOLDERS[kind]).glob("*.toml"))}


def locate(kind: Kind, name_or_path: str, base: Path = Path()) -> Path:
    """The file that a name stands for. A preset wins over a file, and relative paths start at `base`."""
    known = presets(kind)
    if name_or_path in known:
        return known[name_or_path]
    try:
        path = base / Path(name_or_path).expanduser()
        if path.is_file() or path.suffix or len(Path(name_or_path).parts) > 1:
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise InputError(f"{name_or_path!r} is neither a {kind} preset nor a file. {suggest(name_or_path, known)}")


@dataclass(frozen=True)
class Source:
    """The keys of a TOML file, or of the flags if there is no path."""

    data: Mapping[str, Any]
    path: Path | None = None
    text: str = ""

    @classmethod
    def read(cls, path: Path) -> "Source":
        text = read_text(path)
        try:
            return cls(tomllib.loads(text), path, text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f'{path}: not valid TOML: {error}. Text needs straight quotes, as in rate = "10gbit", '
                "and a Windows path needs single ones."
            ) from None

    @property
    def folder(self) -> Path:
        """The folder at which its relative paths start."""
        return self.path.parent if self.path else Path()

    @property
    def name(self) -> str:
        return self.path.stem if self.path else ""

    def has(self, place: Place) -> bool:
        """True if this key was written. A single table counts as the first of an array."""
        value: Any = self.data
        for key in place:
            if isinstance(key, int):
                value = value[key] if isinstance(value, list) else value
            elif key in value:
                value = value[key]
            else:
                return False
        return True

    def parse(self, model: type[Model], data: Mapping[str, Any] | None = None, *place: str) -> Model:
        """Validate the whole source, or the table `data` that it has at `place`."""
        try:
            given = self.data if data is None else data
            return model.model_validate(given if self.path else {key: plain(value) for key, value in given.items()})
        except ValidationError as error:
            # A misspelt key also shows up as a missing one, which says less.
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise self.error(_explain(model, problems[0]), *place, *problems[0]["loc"]) from None

    def error(self, message: str, *place: str | int) -> InputError:
        """An error that begins with the flag, or with the file, the line and the key."""
        keys = [part for part in place if isinstance(part, str)]
        if self.path is None:
            return OptionError(keys[0], message)
        line = self._line(place)
        where = filter(None, [str(self.path), f"line {line}" if line else "", ".".join(keys)])
        return InputError(f"{', '.join(where)}: {message}")

    @contextmanager
    def blame(self, *place: str | int) -> Iterator[None]:
        """Say which key led to an error in another file."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error), *place) from None

    def _line(self, place: Place) -> int | None:
        """tomllib keeps no positions, so look for each key after the one that holds it."""
        text, at, pattern = re.sub(r"(?m)^[ \t]*#.*", "", self.text), None, None
        for key in place:
            if isinstance(key, int):  # the tables of an array repeat their header
                for _ in range(key):
                    match = pattern.search(text, (at or 0) + 1) if pattern else None
                    if match and text[: match.start(1)].endswith("[["):
                        at = match.start(1)
                continue
            pattern = re.compile(rf"(?m)(?:^|[\[{{,.])[ \t]*[\"']?({re.escape(key)})[\"']?[ \t]*[=\].]")
            if match := pattern.search(text, at or 0):
                at = match.start(1)
        return None if at is None else text.count("\n", 0, at) + 1


def plain(value: Any) -> Any:
    """A value from Python as a file would give it: without paths, tuples, or the numbers and arrays of numpy."""
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        if getattr(value, "ndim", 0):
            return [plain(item) for item in value]
        # By its digits, or float32's 0.1 would become 0.10000000149.
        return float(str(value)) if getattr(getattr(value, "dtype", None), "kind", "") == "f" else value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _explain(model: type[BaseModel], problem: ErrorDetails) -> str:
    kind, value = problem["type"], problem.get("input")
    if kind == "extra_forbidden":
        key = str(problem["loc"][-1])
        return f"unknown key {key!r}. {_home(model, key) or suggest(key, _keys(model, problem['loc'][:-1]))}"
    if kind == "missing":
        return "this key is required"
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    if kind == "literal_error":
        known = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        return f"unknown name {value!r}. {suggest(str(value), known)}"
    if kind in ("model_type", "dict_type"):
        return f"should be a table, not {value!r:.60}"
    return f"{re.sub(r'^(Input|List|String) ', '', problem['msg'])}, not {value!r:.60}"


def _keys(model: type[BaseModel], place: Place) -> list[str]:
    for key in place:
        if isinstance(key, str):
            model = _table(model.model_fields[key].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _home(model: type[BaseModel], key: str) -> str | None:
    """Say where a key belongs, if it is known but in the wrong table."""
    if key in model.model_fields:
        return "It belongs at the top of the file, before the first table."
    for name, field in model.model_fields.items():
        if (table := _table(field.annotation)) and key in table.model_fields:
            many = typing.get_origin(field.annotation) is list
            return f"It belongs under {f'[[{name}]]' if many else f'[{name}]'}."
    return None


def _table(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table, typing.get_args(annotation))), None)
