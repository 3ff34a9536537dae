"""The grid of a sweep: its axes, and the resolved scenario at each of its points.

The axes come from a scenario's [sweep] table and from flags. Any option that has a flag can be one, and so can the
ratio of compute to communication. Each combination of the axes other than the rate is a `Line`, and each rate on a
line is a `Spot`.
"""

import hashlib
import itertools
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from testbed.core.concurrency import spread
from testbed.core.errors import InputError, OptionError, flag_of, suggest
from testbed.core.units import parse_rate
from testbed.experiments.sweep import ratios
from testbed.scenario.options import OPTIONS, ScenarioFile
from testbed.scenario.request import keep_description, parse_flags, read_source
from testbed.scenario.resolve import resolve
from testbed.scenario.source import Place, Source, plain, presets
from testbed.schema.scenario import Scenario
from testbed.topology.mininet_file import Answers, remembering
from testbed.workloads.builtin import BUILTINS
from testbed.workloads.load import by_name
from testbed.workloads.split.sizing import TRANSFORMERS

MAX_MEASURED_POINTS = 1000
MAX_PREDICTED_POINTS = 20_000
MIN_RATIO, MAX_RATIO = 1e-4, 1e4

SPEEDS = ("rate", "ratio", "ratios")
"""Three ways to set the rate: as it is, by ratios, and by a number of ratios for the simulator to place."""
_KEYS = (*OPTIONS, "ratio", "ratios")


@dataclass(frozen=True)
class Axis:
    key: str
    values: tuple[Any, ...]
    """The values as they were written."""
    source: Source
    place: Place

    def option(self, value: Any) -> Any:
        """One value as a flag would give it. A file's paths start at its folder, and a flag's here."""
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
    """The axes by key. A flag replaces the file's axis of the same name, or any other that sets the rate."""
    given = {key: _by_name(plain(value)) for key, value in flags.items() if value is not None}
    from_file, from_flags = _read(source, table, "sweep"), _read(Source(given), given)
    if from_flags.keys() & SPEEDS:
        from_file = {key: axis for key, axis in from_file.items() if key not in SPEEDS}
    axes = from_file | from_flags
    # In a fixed order, so that the same grid is the same sweep however it was written.
    return {key: axes[key] for key in _KEYS if key in axes}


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
    except OptionError as error:
        for key, axis in axes.items():
            if error.key == ("rate" if key in SPEEDS else key):
                raise axis.source.error(error.reason, *axis.place) from None
        raise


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
    """An axis's own key and its checked values. A list of `ratios` is the axis `ratio`."""
    if key not in _KEYS:
        raise InputError(f"unknown axis {key!r}. {suggest(key, _KEYS)}")
    if key == "ratios" and not isinstance(written, list):
        if type(written) is not int or written < 1:
            raise InputError(f"should be how many ratios to place, such as 7, not {written!r:.60}")
        return key, (written,)
    values = written if isinstance(written, list) else [written]
    if not values:
        raise InputError("it is empty: give a value, or leave it out")
    if len(values) > MAX_PREDICTED_POINTS:
        raise InputError(f"it has {len(values):,} values, and the limit is {MAX_PREDICTED_POINTS:,}")
    if not _varies(key):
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


def _varies(key: str) -> bool:
    return key not in OPTIONS or OPTIONS[key].flag.varies


def _checked(key: str, value: Any) -> Any:
    if value is None:
        raise InputError("None is no value")
    try:
        return parse_flags({key: value})[key]
    except OptionError as error:
        raise InputError(error.reason) from None


def _ratio(value: Any) -> float:
    if type(value) not in (int, float) or not MIN_RATIO <= value <= MAX_RATIO:
        raise InputError(
            f"should be compute over communication, a number from {MIN_RATIO:g} to {MAX_RATIO:g}, not {value!r:.60}"
        )
    return float(value)


def _by_name(value: Any) -> Any:
    return [by_name(item) for item in value] if isinstance(value, list) else by_name(value)


@dataclass(frozen=True)
class Line:
    """One series of the sweep, before it has any figures."""

    settings: dict[str, Any]
    """Its value of each axis but the rate, as it was written."""
    options: dict[str, Any]
    """The same values, and the seed, as `resolve` takes them."""
    scenario: Scenario
    """Its resolved scenario. If the rate is swept, that has the rate `ratios.PROBE_BPS`."""
    follows: tuple[bool, ...]
    """For each link, whether the swept rate sets its own."""
    peak_ratio: float
    """The ratio of compute to communication at which scheduling gains most."""
    speeds: tuple[dict[str, Any], ...] = ({},)
    """The rate of each point, with the ratio that it was chosen for."""
    name: str = ""
    workload_name: str = ""

    def at(self, rate_bps: float) -> Scenario:
        """Its scenario at this rate, for the simulator, which has no TCP backlog. It is quicker than resolving."""
        topology, factor = self.scenario.topology, rate_bps / ratios.PROBE_BPS
        links = tuple(
            link.model_copy(update={"rate_bps": link.rate_bps * factor}) if follows else link
            for link, follows in zip(topology.links, self.follows, strict=True)
        )
        return self.scenario.model_copy(update={"topology": topology.model_copy(update={"links": links})})

    def modelled(self, speed: Mapping[str, Any]) -> Scenario:
        return self.at(parse_rate(speed["rate"])) if speed else self.scenario


@dataclass(frozen=True)
class Spot:
    """One point of the sweep, before it has any figures."""

    id: str
    line: Line
    speed: dict[str, Any]


@dataclass(frozen=True)
class Grid:
    path: Path
    description: str
    command: str
    seed: int
    axes: dict[str, Axis]
    lines: tuple[Line, ...]
    mininet_files: Answers = field(default_factory=dict)

    @property
    def spots(self) -> list[Spot]:
        pairs = [(line, speed) for line in self.lines for speed in line.speeds]
        return [Spot(f"{number:04}", *pair) for number, pair in enumerate(pairs, 1)]

    def scenario(self, spot: Spot) -> Scenario:
        """The scenario that `compare` would run with this point's settings as flags."""
        with blame_axes(self.axes), remembering(self.mininet_files):
            return resolve(self.path, {**spot.line.options, "rate": spot.speed.get("rate")}, command="sweep")


def read_grid(
    scenario: str | os.PathLike[str] | None, flags: Mapping[str, Any], *, predicted: bool, spare_seed: int
) -> Grid:
    """Read the axes, and resolve each line. `spare_seed` is used if neither the file nor the flags have one."""
    source = read_source(scenario)
    path = source.path or Path()
    file = source.parse(ScenarioFile)
    axes = read_axes(source, file.sweep or {}, flags)
    check_size(axes, predicted=predicted)
    seed = axes["seed"].values[0] if "seed" in axes else spare_seed if file.run.seed is None else file.run.seed
    if "seed" in axes and len(axes["seed"].values) == 1:
        del axes["seed"]
    across = {key: axis.values for key, axis in axes.items() if key not in SPEEDS}
    settings = [dict(zip(across, values, strict=True)) for values in itertools.product(*across.values())]
    options = {key: [axes[key].option(value) for value in values] for key, values in across.items()}
    chosen = [
        {"seed": seed, **dict(zip(across, values, strict=True))} for values in itertools.product(*options.values())
    ]
    mininet_files: Answers = {}
    with remembering(mininet_files):
        lines = spread(lambda pair: _line(path, axes, *pair), list(zip(settings, chosen, strict=True)))
    varied = [key for key, values in across.items() if len(values) > 1 and key != "workload"]
    overridden = [key for key, axis in axes.items() if axis.source.path is None]
    return Grid(
        path=path,
        description=file.description if file.sweep and keep_description(overridden) else "",
        command=_command(scenario, axes, seed, predicted),
        seed=seed,
        axes=axes,
        lines=tuple(_named(lines, varied)),
        mininet_files=mininet_files,
    )


def fingerprint(scenario: Scenario) -> str:
    """A digest of all that decides a result on one clock: not where its files lie, nor their descriptions."""
    prose: Any = {
        "name": True,
        "description": True,
        "jobs": {"__all__": {"workload": {"source"}}},
        "policies": {"__all__": {"description"}},
        "costs": {"source"},
        "run": {"exact_repeats", "clock"},
    }
    return hashlib.sha256(scenario.model_dump_json(exclude=prose, exclude_defaults=True).encode()).hexdigest()[:16]


def _line(path: Path, axes: Mapping[str, Axis], settings: dict[str, Any], options: dict[str, Any]) -> Line:
    axis = next((axes[key] for key in SPEEDS if key in axes), None)
    with blame_axes(axes):
        if axis is None:
            scenario = faster = resolve(path, options, command="sweep")
        else:
            rates = (ratios.rate_text(factor * ratios.PROBE_BPS) for factor in (1, 2))
            scenario, faster = (resolve(path, {**options, "rate": rate}, command="sweep") for rate in rates)
    follows = tuple(one != other for one, other in zip(scenario.topology.links, faster.topology.links, strict=True))
    line = Line(settings, options, scenario, follows, ratios.peak_ratio(scenario))
    if axis is None:
        return line
    if axis.key == "rate":
        return replace(line, speeds=tuple({"rate": rate} for rate in sorted(axis.values, key=parse_rate)))
    wanted = ratios.around(line.peak_ratio, axis.values[0]) if axis.key == "ratios" else sorted(axis.values)
    with axis.source.blame(*axis.place):
        rates_bps = ratios.rates_for(wanted, line.at)
    pairs = zip(wanted, rates_bps, strict=True)
    return replace(line, speeds=tuple({"ratio": ratio, "rate": ratios.rate_text(bps)} for ratio, bps in pairs))


def _named(lines: Sequence[Line], varied: Sequence[str]) -> Iterator[Line]:
    """Name the lines after their workloads. Two of one name get their folders, or else their paths as written."""
    own = {line.settings.get("workload", ""): line.scenario.jobs[0].workload.name for line in lines}
    names = own
    for longer in ({written: str(Path(Path(written).parent.name, own[written])) for written in own}, {}):
        counts = Counter(names.values())
        names = {key: longer.get(key, key) if counts[name] > 1 else name for key, name in names.items()}
    for line in lines:
        workload = names[line.settings.get("workload", "")]
        others = (f"{key.replace('_', ' ')} {_text(line.settings[key])}" for key in varied)
        yield replace(line, name=", ".join([workload, *others]), workload_name=workload)


def _command(scenario: str | os.PathLike[str] | None, axes: Mapping[str, Axis], seed: int, predicted: bool) -> str:
    """The command line that repeats this sweep."""
    words = ["testbed", "sweep", *([] if scenario is None else [os.fspath(scenario)])]
    for key, axis in axes.items():
        if axis.source.path is None:
            texts = [_text(value) for value in (axis.values if _varies(key) else axis.values[0])]
            for text in texts if key in ("workload", "placement") or "," in "".join(texts) else [",".join(texts)]:
                words += [flag_of(key), text]
    return shlex.join(words + ["--seed", str(seed)] * ("seed" not in axes) + ["--predict"] * predicted)


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
