"""Say in a few words what a topology's first tier of switches is like, since a preset's name does not tell."""

import math

from testbed.core.units import format_rate
from testbed.schema.topology import Topology


def describe_shape(topology: Topology) -> str:
    """The machines, their switches and the uplinks of those, or nothing if those switches have no uplinks.

    A switch is oversubscribed by the ratio of its machines' rates to its uplinks' rates. The worst one counts.
    """
    ends = {*topology.hosts, *topology.machines}
    senders = topology.machines or topology.hosts
    leaves = {port.peer for sender in senders for port in topology.ports_of(sender)} - ends
    ratios, uplinks = [], set[tuple[float, ...]]()
    for ports in map(topology.ports_of, leaves):
        up_bps = tuple(port.link.rate_bps for port in ports if port.peer not in ends)
        uplinks.add(up_bps)
        if up_bps:
            ratios.append(sum(port.link.rate_bps for port in ports if port.peer in ends) / sum(up_bps))
    if not ratios or len(leaves) < 2:
        return ""
    # A machine with several rails has a switch for each, so only those of the first rail are counted.
    count = len({topology.ports_of(host)[0].peer for host in topology.hosts} if topology.machines else senders)
    parts = [f"{count:,} {'machines' if topology.machines else 'hosts'} on {len(leaves):,} switches"]
    if len(uplinks) == 1 and len(set(up_bps := uplinks.pop())) == 1:
        parts.append(f"each with {len(up_bps)} uplink{'s' * (len(up_bps) > 1)} of {format_rate(up_bps[0])}")
    worst = max(ratios)
    parts.append("not oversubscribed" if worst < 1 or math.isclose(worst, 1) else f"oversubscribed {worst:.3g}:1")
    return ", ".join(parts)
