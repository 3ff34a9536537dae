"""Turn link settings into links and changes, and refuse those that no link could have."""

import sys
from collections.abc import Mapping
from typing import Any

from testbed.errors import InputError
from testbed.spec import limits
from testbed.spec.topology import ETHERNET_HEADER_BYTES, Link, LinkChange
from testbed.spec.topology_file import ChangeTable
from testbed.spec.units import format_duration, format_rate, format_size
from testbed.topos.graph import Edge, Graph


def make_link(edge: Edge, defaults: Mapping[str, Any], hops: int) -> Link:
    values = _share_out(defaults, edge.rate_share, hops) | edge.values
    if "rate_bps" not in values:
        raise InputError(f"the link from {edge.name} has no rate. Give it one, or set `rate` or --rate for all.")
    link = Link(a=edge.a, b=edge.b, **values)
    if edge.packets is not None and "buffer_bytes" not in edge.values:
        link = link.model_copy(update={"buffer_bytes": edge.packets * (link.mtu + ETHERNET_HEADER_BYTES)})
    return link


def make_changes(table: ChangeTable, graph: Graph, hops: int) -> list[LinkChange]:
    """One for each rate, where a change to all links keeps their proportions."""
    values = table.link_values()
    if not values:
        raise InputError("this entry changes nothing. Give it a rate, delay, jitter, loss, buffer or mtu.")
    if table.links is not None:
        named = sorted({position for a, b in table.links for position in graph.find(a, b)})
        return [LinkChange(at_s=table.at, links=tuple(named), **values)]
    groups: dict[float, list[int]] = {}
    for position, edge in enumerate(graph.edges):
        derived = "rate_bps" in values and "rate_bps" not in edge.values
        groups.setdefault(edge.rate_share if derived else 1.0, []).append(position)
    return [
        LinkChange(at_s=table.at, links=tuple(positions), **_share_out(values, share, hops))
        for share, positions in groups.items()
    ]


def fault(link: Link) -> tuple[str, str] | None:
    """The setting that is impossible, if one is, and why."""
    subject = f"the link from {link.a} to {link.b} would have"
    if not limits.MIN_RATE_BPS <= link.rate_bps <= limits.MAX_RATE_BPS:
        bounds = f"{format_rate(limits.MIN_RATE_BPS)} to {format_rate(limits.MAX_RATE_BPS)}"
        return "rate", f"{subject} a rate of {link.rate_bps / 1e6:g} Mbit/s, beyond the limits of {bounds}"
    if link.jitter_s > link.delay_s * (1 + 1e-9):
        jitter, delay = format_duration(link.jitter_s), format_duration(link.delay_s)
        return "jitter", f"{subject} a jitter of {jitter}, which is more than its delay of {delay}"
    if link.buffer_bytes is not None and link.buffer_bytes < 2 * link.mtu:
        size = format_size(max(link.buffer_bytes, 0))
        return "buffer", f"{subject} a buffer of {size}, which is less than two packets of its MTU, {link.mtu}"
    return None


def _share_out(values: Mapping[str, Any], rate_share: float, hops: int) -> dict[str, Any]:
    """One link's part of settings that are made for the whole topology."""
    shared = dict(values)
    if "rate_bps" in shared:
        shared["rate_bps"] = min(shared["rate_bps"] * rate_share, sys.float_info.max)  # a Link refuses infinity
    for key in shared.keys() & {"delay_s", "jitter_s"}:
        shared[key] /= hops
    return shared
