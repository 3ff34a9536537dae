"""Turns a scenario's [topology] table and the flags into a checked topology.

The keys come from a preset, the scenario and the flags. A `Description` gathers them and remembers where each came
from, so that a message can name its file and line.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import ceil
from typing import Any

from testbed.core.errors import InputError
from testbed.core.limits import MAX_LINK_STATES, MAX_PREDICTED_HOSTS
from testbed.scenario.source import Place, Source, locate
from testbed.schema.topology import Link, LinkChange, Topology
from testbed.topology.file import TopologyFile, TopologyTable
from testbed.topology.generators import GENERATORS
from testbed.topology.graph import Edge, Graph, fault, make_changes, make_link, read_topo
from testbed.topology.machines import with_machines
from testbed.topology.mininet_file import names_class, read_class, short_name

_FLAGS = Source({})
_OWN_KEYS = {kind: ("hosts", *keys) for kind, (_, keys) in GENERATORS.items()} | {
    "links": ("hosts", "switches"),
    "mininet": ("class_", "arguments"),
}


def load_topology(table: TopologyTable, source: Source, *, hosts: int, flags: Mapping[str, Any]) -> Topology:
    """Build the topology for jobs that need so many `hosts`. --topology replaces the fabric, and flags its keys."""
    description = _describe(table, source, flags.get("topology"))
    for key in TopologyFile.model_fields:
        if flags.get(key) is not None:
            description.override(key, flags[key], _FLAGS)
    gpus = _take_machines(description)
    _check_keys(description)
    if description.file.kind == "links":
        graph, shape = _listed(description), "links"
    elif description.file.kind == "mininet":
        graph, shape = _custom(description), "class"
    else:
        graph, shape = _generated(description, ceil(hosts / (gpus or 1))), "kind"
    if (room := len(graph.hosts) * (gpus or 1)) < hosts:
        has = f"{room}, in {len(graph.hosts)} machines" if gpus else room
        message = f"{hosts} hosts are needed, but it has {has}. Add hosts, or use fewer workers."
        raise description.error(message, "class" if shape == "class" else "hosts")
    with description.blame(shape):
        graph.check_nodes()
        hops = graph.longest_path()
    if gpus:
        if room > MAX_PREDICTED_HOSTS:  # before millions of them are made
            raise description.error(
                f"{room} hosts are beyond the limit of {MAX_PREDICTED_HOSTS}", "gpus_per_machine"
            )
        graph = with_machines(graph, gpus, description.file.inside, numbered=shape == "kind")
        with description.blame("gpus_per_machine"):
            graph.check_nodes()
    if shape != "links":
        _override_links(description, graph)
    graph.share_mtus()
    links = _links(description, graph, hops, shape)
    topology = Topology(
        name=description.name,
        hosts=tuple(graph.hosts),
        switches=tuple(graph.switches),
        links=links,
        schedule=_schedule(description, graph, hops, list(links)),
        machines=tuple(graph.machines),
    )
    _check_marking(description, topology, shape)
    return topology


@dataclass
class Description:
    """A topology's keys, and the place at which each was written."""

    name: str
    file: TopologyFile
    home: tuple[Source, Place]
    overrides: dict[str, tuple[Source, Place]] = field(default_factory=dict)
    bare_class: bool = False
    """Whether a Mininet class was named directly, so that no file holds the keys."""

    def override(self, key: str, value: object, source: Source, *place: str) -> None:
        self.file = self.file.model_copy(update={key: value})
        self.overrides[_written(key)] = (source, place)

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


def _written(key: str) -> str:
    return TopologyFile.model_fields[key].alias or key


def _describe(table: TopologyTable, source: Source, flag: str | None) -> Description:
    if flag is not None:
        return _with_machines_of(table, source, _named(flag, _FLAGS))
    if table.kind is not None:
        if table.preset is not None:
            raise source.error("`kind` starts a new topology, so drop it or `preset`", "topology", "kind")
        return Description(table.kind, table, (source, ("topology",)))
    description = _named("star" if table.preset is None else table.preset, source)
    for key in TopologyFile.model_fields:
        if key in table.model_fields_set and getattr(table, key) is not None:
            description.override(key, getattr(table, key), source, "topology")
    return description


def _with_machines_of(table: TopologyTable, source: Source, fabric: Description) -> Description:
    """A scenario's machines move to another fabric, unless that has its own."""
    if table.gpus_per_machine and not fabric.file.gpus_per_machine and fabric.file.kind != "machines":
        fabric.override("gpus_per_machine", table.gpus_per_machine, source, "topology")
        if table.inside:
            fabric.override("inside", table.inside, source, "topology")
    return fabric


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


def _take_machines(description: Description) -> int | None:
    """The number of GPUs to put in the place of each host. The kind `machines` makes its own."""
    file = description.file
    if file.kind == "machines" and file.gpus_per_machine:
        description.file = file.model_copy(update={"hosts_per_machine": file.gpus_per_machine})
        return None
    if file.inside and file.kind != "machines" and not file.gpus_per_machine:
        needed = "--gpus-per-machine" if description.overrides.get("inside") == (_FLAGS, ()) else "gpus_per_machine"
        raise description.error(f"it belongs to kind machines, or needs {needed}", "inside")
    return None if file.gpus_per_machine == 1 and not file.inside else file.gpus_per_machine


def _check_keys(description: Description) -> None:
    file = description.file
    for key, value in file:
        kinds = [kind for kind, keys in _OWN_KEYS.items() if key in keys and key != "inside"]
        if value is not None and kinds and file.kind not in kinds:
            raise description.error(f"it belongs to kind {' or '.join(kinds)}, not {file.kind}", _written(key))


def _listed(description: Description) -> Graph:
    file = description.file
    if not isinstance(file.hosts, list):
        raise description.error('kind links needs the names of its hosts, as in hosts = ["a", "b"]', "hosts")
    graph = Graph(list(file.hosts), list(file.switches or []))
    repeats_a_host = len(set(graph.hosts)) < len(graph.hosts)
    with description.blame("hosts" if repeats_a_host or not graph.switches else "switches"):
        graph.check_nodes()
    for index, table in enumerate(file.links or []):
        graph.edges.append(Edge(table.a, table.b, table.link_values()))
        with description.blame("links", index):
            graph.check_edge(graph.edges[-1])
    return graph


def _custom(description: Description) -> Graph:
    file = description.file
    if file.class_ is None:
        raise description.error('kind mininet needs this key, as in class = "file.py:ClassName"', "class")
    source, _ = description.overrides.get("class", description.home)
    with description.blame("class"):
        return read_class(file.class_, source.folder, file.arguments or {})


def _generated(description: Description, hosts: int) -> Graph:
    file = description.file
    if isinstance(file.hosts, list):
        raise description.error(f"kind {file.kind} takes a number of hosts, called h0, h1 and so on", "hosts")
    generator, keys = GENERATORS[str(file.kind)]
    arguments = {key: value for key, value in file if key in keys and value is not None}
    with description.blame(next(iter(arguments), "kind")):
        return read_topo(generator, {"hosts": file.hosts or max(hosts, 2), **arguments})


def _override_links(description: Description, graph: Graph) -> None:
    for index, table in enumerate(description.file.links or []):
        with description.blame("links", index):
            for position in graph.find(table.a, table.b):
                graph.edges[position].values.update(table.link_values())


def _links(description: Description, graph: Graph, hops: int, shape: str) -> tuple[Link, ...]:
    file = description.file
    for key, name in (("rate", "rate_bps"), ("delay", "delay_s"), ("ecn", "ecn_bytes")):
        if key in description.overrides and all(name in edge.values for edge in graph.edges if not edge.inside):
            raise description.error(
                f"it would change nothing: each link of {description.name} has its own {key}", key
            )
    with description.blame(shape):
        links = tuple(make_link(edge, file.link_values(), hops) for edge in graph.edges)
    for link in links:
        if found := fault(link):
            key, message = found
            for index, table in enumerate(file.links or []):
                if {table.a, table.b} == {link.a, link.b} and getattr(table, key) is not None:
                    raise description.error(message, "links", index, key)
            raise description.error(message, shape if getattr(file, key) is None else key)
    return links


def _check_marking(description: Description, topology: Topology, shape: str) -> None:
    """Refuse settings of ECN that would leave every port as it is."""
    file = description.file
    if any(link.ecn_bytes for link in topology.links):
        if not topology.marks:
            message = 'no port would mark, as those links have none of the kind in `ecn_at`: set that to "both"'
            raise description.error(message, "ecn" if file.ecn else shape)
    elif file.ecn_at and file.ecn is None:
        raise description.error("it needs a threshold too, such as --ecn 100kB", "ecn_at")


def _schedule(description: Description, graph: Graph, hops: int, links: list[Link]) -> tuple[LinkChange, ...]:
    changes, entries = [], len(description.file.schedule or [])
    if entries > (most := MAX_LINK_STATES // len(links)):
        message = f"{entries} entries are beyond the limit of {most} for a topology of {len(links):,} links"
        raise description.error(message, "schedule")
    for index, table in sorted(enumerate(description.file.schedule or []), key=lambda entry: entry[1].at):
        with description.blame("schedule", index):
            made = make_changes(table, graph, hops)
        for change in made:
            values = change.model_dump(exclude={"at_s", "links"}, exclude_none=True)
            for position in change.links:
                links[position] = links[position].model_copy(update=values)
                if found := fault(links[position]):
                    raise description.error(f"from {table.at:g} s on, {found[1]}", "schedule", index)
        changes += made
    return tuple(changes)
