"""Where each rank of each job is: the host that it runs on, and its IPv4 address, 10.rail.host.job.

Each job, and each background flow, listens on an address of its own on every host, as a tenant of a cluster
would. So one end of each of its connections ends in its number, which is all that a queue needs to tell jobs apart.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from testbed.core.errors import InputError, suggest
from testbed.schema.topology import Topology

RULES = ("packed", "spread")
HOST_ITSELF = 254
"""The last byte of the address that a host's outgoing connections come from."""


def place(topology: Topology, requests: Sequence[tuple[int, str | Sequence[str], int]]) -> list[tuple[str, ...]]:
    """Return each job's hosts in rank order, from its size, its placement (a rule, or host names) and its rail."""
    taken = set[str]()
    for workers, placement, _ in requests:
        if not isinstance(placement, str):
            _check_list(topology, workers, placement)
            taken.update(placement)
    placed = []
    for workers, placement, rail in requests:
        free = [host for host in topology.hosts if host not in taken]
        chosen = tuple(_by_rule(topology, free, placement, rail) if isinstance(placement, str) else placement)
        if len(chosen) < workers:
            raise InputError(
                f"{workers} ranks need as many hosts, but {topology.name} has {len(free)} free of "
                f"{len(topology.hosts)}. Add hosts, or list them by name, which lets jobs share them."
            )
        chosen = chosen[:workers]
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
    first, *others = hosts
    for host in others:  # if the first reaches them all, they reach each other by the same switches
        if not topology.reaches(first, host, rail):
            raise InputError(f"{first!r} cannot reach {host!r} on rail {rail}. Choose another rail or other hosts.")


def job_byte(job: int) -> int:
    """Return the last byte of a job's addresses. Jobs count from 0, and background flows follow them."""
    return job + 1


def address(rail: int, host: int, last_byte: int = HOST_ITSELF) -> str:
    return f"10.{rail}.{host}.{last_byte}"


def subnet_of(own: str) -> str:
    """Return the part that all addresses of one host's link share."""
    return own.rpartition(".")[0]


def on_rail(own: str, rail: int) -> str:
    """Return the same host's and job's address on another of the host's links."""
    return address(rail, *map(int, own.split(".")[2:]))
