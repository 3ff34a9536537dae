"""From Mininet's terms to a graph: the Topo of a generator, and the options of a link."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from testbed.errors import InputError, suggest
from testbed.spec.topology_file import LinkSettings
from testbed.topos.base import Topo
from testbed.topos.graph import Edge, Graph

_UNDERSTOOD = ("bw", "delay", "jitter", "loss", "max_queue_size", "mtu", "rate_share")
_IGNORED = ("use_htb",)  # the testbed chooses the shaper itself


def read_topo(topo_class: type[Topo], arguments: Mapping[str, Any]) -> Graph:
    graph = Graph()

    # A finished Topo has lost the order of its links.
    class Recording(topo_class):  # type: ignore[valid-type, misc]
        def addNode(self, name: str, **options: Any) -> Any:
            (graph.switches if options.get("isSwitch") else graph.hosts).append(name)
            return super().addNode(name, **options)

        def addLink(self, node1: str, node2: str, **options: Any) -> Any:
            graph.edges.append(read_edge(node1, node2, options))
            return super().addLink(node1, node2, **options)

    Recording(**arguments)
    return graph


def read_edge(a: str, b: str, options: Mapping[str, Any]) -> Edge:
    try:
        return _edge(a, b, options)
    except InputError as error:
        raise InputError(f"the link from {a} to {b}: {error}") from None


def _edge(a: str, b: str, info: Mapping[str, Any]) -> Edge:
    options = {key: value for key, value in info.items() if key not in _IGNORED and value is not None}
    for key, value in options.items():
        if key not in _UNDERSTOOD and value is not False:
            raise InputError(f"the option {key!r} is not supported. {suggest(key, _UNDERSTOOD)}")
    for key in ("bw", "loss", "max_queue_size", "rate_share"):
        value = options.get(key, 0)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(f"{key} should be a number, not {value!r:.40}")
    written: dict[str, Any] = {key: options[key] for key in ("delay", "jitter", "mtu") if key in options}
    if "bw" in options:
        written["rate"] = f"{options['bw']:.15g}mbit"
    if "loss" in options:
        written["loss"] = f"{options['loss']}%"
    try:
        values = LinkSettings.model_validate(written).link_values()
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None
    packets = options.get("max_queue_size")
    return Edge(a, b, values, options.get("rate_share", 1.0), None if packets is None else int(packets))
