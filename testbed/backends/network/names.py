"""Host names, and a resolver that knows them and never waits for DNS."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from testbed.backends.network import namespaces
from testbed.schema.topology import Topology
from testbed.topology.placement import HOST_ITSELF, address, job_byte

_HOSTS, _SOURCES = Path("/etc/hosts"), Path("/etc/nsswitch.conf")
_USABLE = re.compile(r"(?!(localhost|wire|node\d+)$)[a-z][a-z0-9_-]{0,49}")


def host_names(topology: Topology) -> dict[str, str]:
    """Give each node its own name, or nodeN where that would not do as a host name."""
    nodes = topology.hosts + topology.switches
    uses = Counter(node.lower() for node in nodes)
    return {
        node: node if node.isascii() and _USABLE.fullmatch(node.lower()) and uses[node.lower()] == 1 else f"node{n}"
        for n, node in enumerate(nodes)
    }


def job_address(topology: Topology, host: str, rail: int) -> str:
    """Return the address at which the first job listens: on this rail, or on the first if the host lacks it."""
    return address(rail if rail < len(topology.ports_of(host)) else 0, topology.hosts.index(host), job_byte(0))


def install_resolver(topology: Topology, names: Mapping[str, str], rail: int) -> None:
    """Make the host names resolve. Call this only inside the sandbox."""
    lines = ["127.0.0.1 localhost", "::1 localhost", "::ffff:127.0.0.1 mapped.localhost"]
    for number, host in enumerate(topology.hosts):
        listening, sending = job_address(topology, host, rail), address(rail, number, HOST_ITSELF)
        lines += [f"{listening} {names[host]}", f"{sending} from.{names[host]}"]
        # torch's store looks its peers up in this form, and warns about each that it does not find.
        lines += [f"::ffff:{own} mapped.{names[host]}" for own in (listening, sending)]
    if _HOSTS.exists():
        namespaces.replace_file(_HOSTS, "\n".join([*lines, ""]))
    if _SOURCES.exists():
        others = re.sub(r"(?m)^\s*hosts:.*", "", _SOURCES.read_text(errors="replace"))
        namespaces.replace_file(_SOURCES, f"{others}\nhosts: files\n")
