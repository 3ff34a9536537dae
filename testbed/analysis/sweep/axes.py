"""A sweep's axes as quantities: the number that each value stands for, and the axis that figures are drawn against.

A stored sweep has its values as they were written, such as "25gbit". Their units tell what they are, so this needs
no entry for a new option, and also serves the settings of a user's own policy.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import JsonValue

from testbed.core.errors import InputError, suggest
from testbed.core.units import parse_flops, parse_rate, parse_size, parse_time
from testbed.schema.sweep import Point, SweepResult

NAMES = ("workload", "topology", "costs", "host_model")
"""The options whose values are presets or files, and so never quantities, even if one is called 7B."""


class Unit(NamedTuple):
    suffix: str
    """What ends the name of a column in this unit."""
    parse: Callable[[str], float]
    multiples: Mapping[str, float]
    """Those that an axis may be labelled in, in rising order."""


def _percent(text: str) -> float:
    if not text.strip().endswith("%"):
        raise ValueError(text)
    return float(text.strip()[:-1])


_BYTES = Unit("_bytes", parse_size, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9})
_UNITS = (
    Unit("", float, {"": 1}),
    Unit("_bps", parse_rate, {"kbit/s": 1e3, "Mbit/s": 1e6, "Gbit/s": 1e9}),
    _BYTES,
    Unit("_s", parse_time, {"µs": 1e-6, "ms": 1e-3, "s": 1}),
    Unit("_flop_per_s", parse_flops, {"GFLOP/s": 1e9, "TFLOP/s": 1e12}),
    Unit("_percent", _percent, {"%": 1}),
)
_ABBREVIATED = re.compile(r"\b(ecn|tcp|mtu|gpu)")
_BINARY = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def quantities(key: str, values: Sequence[JsonValue]) -> tuple[Unit, list[float | None]]:
    """The unit of an axis, and each value in that unit. A value such as "off" has None."""
    texts = ["" if key.rpartition(".")[2] in NAMES else str(value) for value in values]
    found = [(unit, [_number(unit, text) for text in texts]) for unit in _UNITS]
    return max(found, key=lambda each: (sum(number is not None for number in each[1]), bool(any(each[1]))))


def _number(unit: Unit, text: str) -> float | None:
    with suppress(ValueError):
        return 0.0 if text == "0" else unit.parse(text)
    return None


def written(value: JsonValue, separator: str = ",") -> str:
    """A value as a flag would give it."""
    if isinstance(value, bool):
        return str(value).lower()
    return separator.join(map(str, value)) if isinstance(value, list) else str(value)


def varied(points: Sequence[Point]) -> dict[str, list[JsonValue]]:
    """The values of each axis on which these points differ. A rate that was found for a ratio is no axis."""
    seen: dict[str, dict[str, JsonValue]] = {}
    for point in points:
        for key, value in settings_of(point).items():
            seen.setdefault(key, {})[written(value)] = value
    return {key: list(values.values()) for key, values in seen.items() if len(values) > 1}


def settings_of(point: Point) -> dict[str, JsonValue]:
    return {key: value for key, value in point.settings.items() if key != "rate" or "ratio" not in point.settings}


@dataclass(frozen=True)
class Against:
    """The horizontal axis of a sweep's figures."""

    key: str
    title: str
    places: Mapping[str, float] = field(default_factory=dict)
    """Where each value lies, by its written form. The ratio has none, since every point knows its own."""
    categories: Sequence[str] = ()
    """The names at the places 0, 1 and so on, unless the values are numbers."""

    @property
    def name(self) -> str:
        return self.key.replace("_", " ")

    @property
    def sets_rate(self) -> bool:
        """Whether it runs along each series, which may have predictions between its points."""
        return self.key in ("ratio", "rate")

    def place(self, point: Point) -> float:
        return self.places[written(point.settings.get(self.key))] if self.places else point.ratio


RATIO = Against("ratio", "Compute time / communication time")


def choose_axis(sweep: SweepResult, points: Sequence[Point], key: str | None = None) -> Against:
    """The axis `key`, or else the one with the most values, where numbers go before names and the seed comes last.

    Raises InputError if the sweep does not vary `key`.
    """
    known = {*varied(sweep.points)}
    known |= {"ratio"} if "rate" in known else set()
    if key is not None and (key := key if key in known else key.replace("-", "_")) not in known:
        raise InputError(f"--against: this sweep does not vary {key!r}. {suggest(key, known)}")
    # One machine may have measured a single point, which still has its place on the sweep's axes.
    own = varied(points) or {name: values for name, values in varied(sweep.points).items() if name != "clock"}
    if key == "ratio" or (key is None and "ratios" in sweep.axes and len(sweep.points) > len(sweep.series)):
        return RATIO
    axes = [_along(sweep, each) for each in ([key] if key else own or ["workload"])]
    return max(
        axes, key=lambda axis: (axis.key != "seed", not axis.categories, len(own.get(axis.key, ())), axis.sets_rate)
    )


def _along(sweep: SweepResult, key: str) -> Against:
    if key == "ratio":
        return RATIO
    values = list(sweep.axes.get(key, [None]))
    texts, (unit, numbers) = list(map(written, values)), quantities(key, values)
    plain = _ABBREVIATED.sub(lambda word: word[0].upper(), key.replace("_", " "))
    title = key if "." in key else plain[0].upper() + plain[1:]
    known = [number for number in numbers if number is not None]
    if len(known) < len(values) or key == "seed":
        names = {written(each.settings.get(key)): each.workload for each in sweep.series if key == "workload"}
        places = {text: float(at) for at, text in enumerate(texts)}
        return Against(key, title, places, [names.get(text, text) for text in texts])
    binary = unit is _BYTES and not any(number % 1024 for number in known) and any(n % 1000 for n in known)
    multiples = list((_BINARY if binary else unit.multiples).items())
    name, size = max(
        (each for each in multiples if each[1] <= max(known)), key=lambda each: each[1], default=multiples[0]
    )
    places = {text: number / size for text, number in zip(texts, known, strict=True)}
    return Against(key, f"{title} ({name})" if name else title, places)
