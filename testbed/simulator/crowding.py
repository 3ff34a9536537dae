"""Where packets would pile up if every sender went as fast as its own link, or its own limit, allows."""

import math
from collections import defaultdict

from testbed.collectives.routes import Routes
from testbed.schema.scenario import Scenario
from testbed.schema.topology import Topology
from testbed.workloads import workload_of
from testbed.workloads.base import Sender


def senders(scenario: Scenario, topology: Topology) -> list[Sender]:
    """The load of each job, and then of each background flow, on these links."""
    found = [workload_of(job).sender(topology) for job in scenario.jobs]
    for flow in scenario.background:
        route = Routes(topology, (flow.source, flow.target), flow.rail).of("push", (0, 1))
        found.append(Sender(route, 1, 0.0 if flow.kind == "ping" else (flow.rate_bps or math.inf) / 8))
    return found


def waits_at_switch(scenario: Scenario) -> list[bool]:
    """For each sender, whether a switch's port is ever more crowded than any host's port on its own route."""
    waits = [workload_of(job).has_incast for job in scenario.jobs] + [False] * len(scenario.background)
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
