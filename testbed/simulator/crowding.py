"""Where packets would pile up if every sender went as fast as its own link, or its own limit, allows."""

import math
from collections import defaultdict
from typing import NamedTuple

from testbed.collectives.routes import Route, Routes
from testbed.schema.scenario import Scenario
from testbed.schema.topology import Topology
from testbed.workloads.split.formulas import busiest


class Sender(NamedTuple):
    """A job's ring or its pushes and pulls, or a background flow."""

    route: Route
    connections: float
    most_bytes_per_s: float


def senders(scenario: Scenario, topology: Topology) -> list[Sender]:
    """The jobs, then the background flows, on these links."""
    found = [
        Sender(
            Routes(topology, job.hosts, job.rail).exchange(job.roles),
            2 * job.workers * job.servers or job.workers,
            math.inf,
        )
        for job in scenario.jobs
    ]
    for number, job in enumerate(scenario.jobs):
        if job.parallel:
            found[number] = Sender(*busiest(job, topology), math.inf)
    for flow in scenario.background:
        route = Routes(topology, (flow.source, flow.target), flow.rail).of("push", (0, 1))
        found.append(Sender(route, 1, 0.0 if flow.kind == "ping" else (flow.rate_bps or math.inf) / 8))
    return found


def waits_at_switch(scenario: Scenario) -> list[bool]:
    """For each sender, whether a switch's port is ever more crowded than any host's port on its own route."""
    # The side with more hosts sends faster than the other can receive.
    waits = [job.servers not in (0, job.workers) for job in scenario.jobs] + [False] * len(scenario.background)
    for _, topology in scenario.topology.phases:
        at_hosts = {port.name for port in topology.ports if port.node in topology.hosts}
        found = senders(scenario, topology)
        crowding: defaultdict[str, float] = defaultdict(float)
        for route, _, most_bytes_per_s in found:
            own_s = max(seconds for port, seconds in route.port_s_per_byte.items() if port in at_hosts)
            for port, seconds in route.port_s_per_byte.items():
                crowding[port] += seconds * min(1 / own_s, most_bytes_per_s)
        for number, (route, _, _) in enumerate(found):
            ports = route.port_s_per_byte.keys()
            at_own_hosts = max(1.0, *(crowding[port] for port in ports & at_hosts))
            waits[number] |= max(crowding[port] for port in ports) > 1.001 * at_own_hosts
    return waits
