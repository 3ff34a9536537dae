"""From a scenario file and flags to the series of a sweep, each with its resolved scenario and its rates."""

import hashlib
import itertools
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from testbed.resolve import keep_description, resolve
from testbed.spec.files import ScenarioFile
from testbed.spec.presets import locate
from testbed.spec.scenario import Scenario
from testbed.spec.source import Source
from testbed.spec.units import parse_rate
from testbed.sweeps import ratios
from testbed.sweeps.axes import SPEEDS, Axis, blame_axes, check_size, flag_of, read_axes
from testbed.sweeps.parallel import spread
from testbed.topos.custom import Answers, remembering


@dataclass(frozen=True)
class Line:
    """A series before it has any figures."""

    settings: dict[str, Any]
    options: dict[str, Any]
    """For `resolve`, without the rate."""
    scenario: Scenario
    """At the probe's rate, if the rate is swept."""
    follows: tuple[bool, ...]
    """For each link, whether the swept rate sets its own."""
    peak_ratio: float
    speeds: tuple[dict[str, Any], ...] = ({},)
    """The rate of each point, with the ratio that it was chosen for."""
    name: str = ""
    workload_name: str = ""

    def at(self, rate_bps: float) -> Scenario:
        """Many times quicker than resolving it again, and the same to the model, which has no TCP backlog."""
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
    """A point before it has any figures."""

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
        """Exactly what `compare` would run with this point's settings as flags."""
        with blame_axes(self.axes), remembering(self.mininet_files):
            return resolve(self.path, {**spot.line.options, "rate": spot.speed.get("rate")}, swept=True)


def read_grid(
    scenario: str | os.PathLike[str] | None, flags: Mapping[str, Any], *, predicted: bool, spare_seed: int
) -> Grid:
    """`spare_seed` is used if neither the file nor the flags have one."""
    path = locate("scenario", "default" if scenario is None else os.fspath(scenario))
    if path.suffix.lower() != ".toml":
        resolve(path, {}, swept=True)  # which recognises a workload that was given in its place
    source = Source.read(path)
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
    """Of all that decides a result on one clock. Where its files lie and what they say of themselves does not."""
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
            scenario = faster = resolve(path, options, swept=True)
        else:
            rates = (ratios.rate_text(factor * ratios.PROBE_BPS) for factor in (1, 2))
            scenario, faster = (resolve(path, {**options, "rate": rate}, swept=True) for rate in rates)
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
    """By the workload's own name, unless another has it too: then with its folder, or else as it was written."""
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
    words = ["testbed", "sweep", *([] if scenario is None else [os.fspath(scenario)])]
    for key, axis in axes.items():
        if axis.source.path is None:
            texts = [_text(value) for value in (axis.values[0] if key == "policies" else axis.values)]
            for text in texts if key in ("workload", "placement") or "," in "".join(texts) else [",".join(texts)]:
                words += [flag_of(key), text]
    return shlex.join(words + ["--seed", str(seed)] * ("seed" not in axes) + ["--predict"] * predicted)


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
