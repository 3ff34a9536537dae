"""Gather a topology's keys from a preset, a scenario and the flags, and remember where each came from."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from testbed.errors import InputError
from testbed.spec.presets import locate
from testbed.spec.source import Place, Source
from testbed.spec.topology_file import TopologyFile, TopologyTable
from testbed.topos.custom import names_class, short_name

_FLAGS = Source({})


@dataclass
class Description:
    name: str
    file: TopologyFile
    home: tuple[Source, Place]
    overrides: dict[str, tuple[Source, Place]] = field(default_factory=dict)
    bare_class: bool = False
    """A class was named directly, so no file has its keys."""

    def override(self, key: str, value: object, source: Source, *place: str) -> None:
        self.file = self.file.model_copy(update={key: value})
        self.overrides[written(key)] = (source, place)

    def folder(self, key: str) -> Path:
        return self.overrides.get(key, self.home)[0].folder

    def error(self, message: str, key: str, *within: str | int) -> InputError:
        source, place = self._origin(key, *within)
        return source.error(message, *place)

    def blame(self, key: str, *within: str | int) -> AbstractContextManager[None]:
        source, place = self._origin(key, *within)
        return source.blame(*place)

    def _origin(self, key: str, *within: str | int) -> tuple[Source, Place]:
        if self.bare_class and key not in self.overrides:
            return self.home
        source, place = self.overrides.get(key, self.home)
        return source, (*place, key, *within)


def written(key: str) -> str:
    return TopologyFile.model_fields[key].alias or key


def describe(
    table: TopologyTable, source: Source, flag: str | None, rate_bps: float | None, delay_s: float | None
) -> Description:
    if flag is not None:
        description = _named(flag, _FLAGS)
    elif table.kind is not None:
        if table.preset is not None:
            raise source.error("`kind` starts a new topology, so drop it or `preset`", "topology", "kind")
        description = Description(table.kind, table, (source, ("topology",)))
    else:
        description = _named("star" if table.preset is None else table.preset, source)
        for key in TopologyFile.model_fields:
            if key in table.model_fields_set and getattr(table, key) is not None:
                description.override(key, getattr(table, key), source, "topology")
    for key, value in (("rate", rate_bps), ("delay", delay_s)):
        if value is not None:
            description.override(key, value, _FLAGS)
    return description


def _named(name: str, source: Source) -> Description:
    if names_class(name):
        file = TopologyFile.model_validate({"kind": "mininet", "class": name})
        return Description(short_name(name), file, (source, ("topology",)), bare_class=True)
    with source.blame("topology"):
        path = locate("topology", name, source.folder)
        own = Source.read(path)
        file = own.parse(TopologyFile)
        if file.kind is None:
            raise own.error('this key is required, as in kind = "star"', "kind")
    return Description(path.stem, file, (own, ()))
