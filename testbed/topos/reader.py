"""Read the graph of a Mininet Topo class."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from testbed.errors import InputError, suggest
from testbed.spec.topology_file import LinkSettings
from testbed.topos.base import Topo
from testbed.topos.graph import Edge, Graph

_UNDERSTOOD = ("bw", "delay", "jitter", "loss", "max_queue_size", "mtu", "rate_share")
# The testbed chooses names, addresses and the shaper itself, and none of these changes a result.
_IGNORED = {
    *("node1", "node2", "port1", "port2", "intfName1", "intfName2", "addr1", "addr2"),
    *("cls", "cls1", "cls2", "intf", "fast", "use_htb"),
}
_CPU_LIMITS = ("cpu", "cores", "sched")


def read_topo(topo_class: type[Topo], arguments: Mapping[str, Any]) -> Graph:
    graph = Graph()
    added: list[tuple[str, str, int]] = []

    # A finished Topo has merged nodes of one name, and lost the order of its links.
    class Recording(topo_class):  # type: ignore[valid-type, misc]
        def addNode(self, name: str, **options: Any) -> Any:
            if limit := next((key for key in _CPU_LIMITS if options.get(key) is not None), None):
                raise InputError(f"{name!r} has the option {limit!r}, but hosts cannot be given CPU limits")
            (graph.switches if options.get("isSwitch") else graph.hosts).append(str(name))
            return super().addNode(name, **options)

        def addLink(self, node1: str, node2: str, *args: Any, **options: Any) -> Any:
            graph.check_edge(Edge(str(node1), str(node2)))
            key = super().addLink(node1, node2, *args, **options)
            added.append((node1, node2, key))
            return key

    topo = Recording(**arguments)
    if hasattr(topo, "links") and len(topo.links()) != len(added):
        raise InputError("every link must be added with self.addLink")
    for a, b, key in added:
        try:
            graph.edges.append(_edge(str(a), str(b), topo.linkInfo(a, b, key)))
        except InputError as error:
            raise InputError(f"the link from {a} to {b}: {error}") from None
    return graph


def _edge(a: str, b: str, info: Mapping[str, Any]) -> Edge:
    options = {key: value for key, value in info.items() if key not in _IGNORED and value is not None}
    for key, value in options.items():
        only_address = key in ("params1", "params2") and isinstance(value, dict) and value.keys() <= {"ip"}
        if key not in _UNDERSTOOD and value is not False and not only_address:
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
