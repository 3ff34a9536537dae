"""The axes of a sweep, from a scenario's [sweep] table and from flags. Any field of Flags can be one."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from testbed.errors import InputError, suggest
from testbed.spec.files import Flags
from testbed.spec.presets import presets
from testbed.spec.source import Place, Source, plain
from testbed.workloads.builtin import BUILTINS
from testbed.workloads.load import by_name
from testbed.workloads.transformers import TRANSFORMERS

MAX_MEASURED_POINTS = 1000
MAX_PREDICTED_POINTS = 20_000
MIN_RATIO, MAX_RATIO = 1e-4, 1e4

SPEEDS = ("rate", "ratio", "ratios")
"""Three ways to set the rate: as it is, by ratios, and by a number of ratios for the model to place."""


@dataclass(frozen=True)
class Axis:
    key: str
    values: tuple[Any, ...]
    """As they were written."""
    source: Source
    place: Place

    def error(self, message: str) -> InputError:
        return self.source.error(message, *self.place)

    def option(self, value: Any) -> Any:
        """As a flag would give it. A file's paths start at its own folder, and a flag's at the current one."""
        if self.key == "policies":
            return [self._from_here(name) for name in value]
        return self._from_here(value) if self.key in ("workload", "topology", "costs") else value

    def _from_here(self, name: str) -> str:
        workloads = {*BUILTINS, *TRANSFORMERS}
        known = {"workload": workloads, "topology": presets("topology"), "policies": presets("policy")}
        path = self.source.folder / os.path.expanduser(name)  # noqa: PTH111
        is_file = re.search(r"[./\\]", name) or (name and os.path.exists(path))  # noqa: PTH110
        return str(path) if self.source.path and is_file and name not in known.get(self.key, ()) else name


def read_axes(source: Source, table: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Axis]:
    """A flag replaces the file's axis of the same name, and any way to set the rate replaces any other."""
    given = {key: _named(plain(value)) for key, value in flags.items() if value is not None}
    from_file, from_flags = _read(source, table, "sweep"), _read(Source(given), given)
    if from_flags.keys() & SPEEDS:
        from_file = {key: axis for key, axis in from_file.items() if key not in SPEEDS}
    axes = from_file | from_flags
    # In a fixed order, so that the same grid is the same sweep however it was written.
    return {key: axes[key] for key in (*Flags.model_fields, "ratio", "ratios") if key in axes}


def check_size(axes: Mapping[str, Axis], *, predicted: bool) -> None:
    sizes = {key: axis.values[0] if key == "ratios" else len(axis.values) for key, axis in axes.items()}
    limit = MAX_PREDICTED_POINTS if predicted else MAX_MEASURED_POINTS
    if (points := math.prod(sizes.values())) > limit:
        factors = " × ".join(f"{size} of {key}" for key, size in sizes.items() if size > 1)
        remedy = "shorten an axis" if predicted else "shorten an axis, or use --predict"
        raise InputError(f"this grid has {points:,} points ({factors}), and the limit is {limit:,}: {remedy}")


@contextmanager
def blame_axes(axes: Mapping[str, Axis]) -> Iterator[None]:
    """A point's settings reach `resolve` as flags, so point its errors back at where they were written."""
    try:
        yield
    except InputError as error:
        flag, _, message = str(error).partition(": ")
        for key, axis in axes.items():
            if flag == flag_of("rate" if key in SPEEDS else key):
                raise axis.error(message) from None
        raise


def flag_of(key: str) -> str:
    return "--policy" if key == "policies" else "--" + key.replace("_", "-")


def _read(source: Source, table: Mapping[str, Any], *place: str) -> dict[str, Axis]:
    axes = {}
    for key, written in table.items():
        with source.blame(*place, key):
            name, values = _values(key, written)
        if name in SPEEDS and (other := next((each for each in SPEEDS if each in axes), None)):
            raise source.error(f"this and `{other}` both set the rate: keep one", *place, key)
        axes[name] = Axis(name, values, source, (*place, key))
    return axes


def _values(key: str, written: Any) -> tuple[str, tuple[Any, ...]]:
    known = (*Flags.model_fields, "ratio", "ratios")
    if key not in known:
        raise InputError(f"unknown axis {key!r}. {suggest(key, known)}")
    if key == "ratios" and not isinstance(written, list):
        if type(written) is not int or written < 1:
            raise InputError(f"should be how many ratios to place, such as 7, not {written!r:.60}")
        return key, (written,)
    values = written if isinstance(written, list) else [written]
    if not values:
        raise InputError("it is empty: give a value, or leave it out")
    if len(values) > MAX_PREDICTED_POINTS:
        raise InputError(f"it has {len(values):,} values, and the limit is {MAX_PREDICTED_POINTS:,}")
    if key == "policies":  # all of them meet at every point
        values = [values]
    key = "ratio" if key == "ratios" else key
    seen: dict[str, Any] = {}
    for value in values:
        meaning = repr(_ratio(value) if key == "ratio" else _checked(key, value))
        if meaning in seen:
            again = "is given twice" if seen[meaning] == value else f"is the same as {seen[meaning]!r:.60}"
            raise InputError(f"{value!r:.60} {again}: drop one")
        seen[meaning] = value
    return key, tuple(values)


def _checked(key: str, value: Any) -> Any:
    if value is None:
        raise InputError("None is no value")
    try:
        return getattr(Source({key: value}).parse(Flags), key)
    except InputError as error:
        raise InputError(str(error).partition(": ")[2]) from None


def _ratio(value: Any) -> float:
    if type(value) not in (int, float) or not MIN_RATIO <= value <= MAX_RATIO:
        raise InputError(
            f"should be compute over communication, a number from {MIN_RATIO:g} to {MAX_RATIO:g}, not {value!r:.60}"
        )
    return float(value)


def _named(value: Any) -> Any:
    return [by_name(item) for item in value] if isinstance(value, list) else by_name(value)
