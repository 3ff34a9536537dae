"""Chooses the host on which each rank of each job runs."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, zip_longest

from testbed.core.errors import InputError, suggest
from testbed.schema.topology import Topology

RULES = ("packed", "spread")


def place(topology: Topology, requests: Sequence[tuple[int, str | Sequence[str], int]]) -> list[tuple[str, ...]]:
    """Return each job's hosts in rank order, from its size, its placement (a rule, or host names) and its rail."""
    taken = {host for _, placement, _ in requests if not isinstance(placement, str) for host in placement}
    for workers, placement, _ in requests:
        if not isinstance(placement, str):
            _check_list(topology, workers, placement)
    placed = []
    for workers, placement, rail in requests:
        if isinstance(placement, str):
            hosts = _by_rule(topology, [host for host in topology.hosts if host not in taken], placement, rail)
            if len(hosts) < workers:
                raise InputError(
                    f"{workers} ranks need as many hosts, but {topology.name} has {len(hosts)} free of "
                    f"{len(topology.hosts)}. Add hosts, or list them by name, which lets jobs share them."
                )
            chosen = tuple(hosts[:workers])
        else:
            chosen = tuple(placement)
        _check_rail(topology, chosen, rail)
        taken.update(chosen)
        placed.append(chosen)
    return placed


def _by_rule(topology: Topology, free: list[str], rule: str, rail: int) -> list[str]:
    if rule not in RULES:
        raise InputError(f"unknown placement {rule!r}. {suggest(rule, RULES)} A list of hosts will also do.")
    if rule == "packed":
        return free
    edges: dict[str | None, list[str]] = {}
    for host in free:
        ports = topology.ports_of(host)
        edges.setdefault(ports[rail].peer if 0 <= rail < len(ports) else None, []).append(host)
    return [host for turn in zip_longest(*edges.values()) for host in turn if host is not None]


def _check_list(topology: Topology, workers: int, hosts: Sequence[str]) -> None:
    for host, count in Counter(hosts).items():
        if host not in topology.hosts:
            raise InputError(f"unknown host {host!r}. {suggest(host, topology.hosts)}")
        if count > 1:
            raise InputError(f"{host!r} is listed {count} times, but each rank of a job needs a host of its own")
    if len(hosts) != workers:
        raise InputError(f"{workers} ranks need a list of {workers} hosts, not {len(hosts)}")


def _check_rail(topology: Topology, hosts: Sequence[str], rail: int) -> None:
    for host in hosts:
        links = len(topology.ports_of(host))
        if not 0 <= rail < links:
            has = "rail 0" if links == 1 else f"rails 0 to {links - 1}"
            raise InputError(f"{host!r} has no rail {rail}: it has one for each of its links, so only {has}")
    for a, b in combinations(hosts, 2):
        if not topology.reaches(a, b, rail):
            raise InputError(f"{a!r} cannot reach {b!r} on rail {rail}. Choose another rail or other hosts.")
