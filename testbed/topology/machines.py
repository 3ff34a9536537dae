"""Machines of several GPUs on any fabric, and what a host model does to their links.

Each GPU is a host, since it runs a rank. A machine is a switch that joins its GPUs, and has the links to the
fabric.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import TypeVar

from testbed.core.limits import MAX_RATE_BPS
from testbed.schema.host import HostModel
from testbed.schema.topology import Link, LinkChange, Topology
from testbed.topology.generators import INSIDE_SHARE
from testbed.topology.graph import Edge, Graph

Values = TypeVar("Values", Link, LinkChange)


def with_machines(fabric: Graph, gpus: int, inside_bps: float | None, *, numbered: bool) -> Graph:
    """Put a machine of so many GPUs in the place of each host.

    If the hosts are `numbered`, the machines are m0, m1 and so on, and the GPUs h0, h1 and so on. Otherwise a
    machine keeps its host's name. A machine with several links has a switch for each, so that the rails stay apart.
    """
    graph = Graph(switches=list(fabric.switches))
    names = {host: f"m{number}" if numbered else host for number, host in enumerate(fabric.hosts)}
    rails: Counter[str] = Counter()

    def switch(host: str, rail: int) -> str:
        return f"{names[host]}-rail{rail}" if rail else names[host]

    def end(node: str) -> str:
        if node not in names:
            return node
        rails[node] += 1
        graph.machines.append(switch(node, rails[node] - 1))
        return graph.machines[-1]

    between = [replace(edge, a=end(edge.a), b=end(edge.b)) for edge in fabric.edges]
    graph.switches += graph.machines
    own_bps = [edge.values.get("rate_bps") for edge in fabric.edges if edge.a in names or edge.b in names]
    if inside_bps is None and None not in own_bps:  # the topology's rate says nothing of these machines
        inside_bps = min(INSIDE_SHARE * max(filter(None, own_bps)), MAX_RATE_BPS)
    rate = {} if inside_bps is None else {"rate_bps": inside_bps}
    for host in fabric.hosts:
        for index in range(gpus):
            graph.hosts.append(gpu := f"h{len(graph.hosts)}" if numbered else f"{host}-gpu{index}")
            graph.edges += (
                Edge(gpu, switch(host, rail), {**rate}, INSIDE_SHARE, inside=True) for rail in range(rails[host])
            )
    graph.edges += between
    return graph


def with_hosts(topology: Topology, host: HostModel) -> Topology:
    """Give the topology these hosts. Their limit and their latency become part of each machine's links."""
    machines = {*topology.machines} or {*topology.hosts}
    gpus = {*topology.hosts} - machines
    ends = [0 if gpus & {link.a, link.b} else len(machines & {link.a, link.b}) for link in topology.links]

    def at_machines(values: Values, count: int) -> Values:
        """A link's values or a change of them, given how many of the link's ends are machines."""
        changes = {}
        if count and values.rate_bps and host.host_limit_bps:
            changes["rate_bps"] = min(values.rate_bps, host.host_limit_bps)
        if count and values.delay_s is not None:
            changes["delay_s"] = values.delay_s + count * host.latency_s / 2
        return values.model_copy(update=changes)

    schedule = []
    for change in topology.schedule:
        alike: defaultdict[LinkChange, list[int]] = defaultdict(list)
        for position in change.links:
            alike[at_machines(change, ends[position])].append(position)
        schedule += [own.model_copy(update={"links": tuple(links)}) for own, links in alike.items()]
    links = tuple(map(at_machines, topology.links, ends))
    return topology.model_copy(update={"host_model": host, "links": links, "schedule": tuple(schedule)})
