"""What each host finds out about itself before anything runs, and whether they can work together."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from testbed.backends.machine import describe_machine, free_memory_bytes
from testbed.core.errors import InputError
from testbed.queues.deploy import snapshot
from testbed.queues.deploy.interface import Interface, namespace_id
from testbed.schema.result import Host
from testbed.validity.hosts import Survey, share_a_host

_SYSCTLS = (
    "tcp_congestion_control", "tcp_limit_output_bytes", "tcp_slow_start_after_idle", "tcp_no_metrics_save",
    "tcp_wmem", "tcp_rmem",
)  # fmt: skip
_FIFOS = {"noqueue", "pfifo", "bfifo", "pfifo_fast", "tbf"}
"""The qdiscs that keep the order of arrival. mq does not: it spreads flows over transmit queues that take turns."""


def survey(interface: Interface, *, shaping: bool) -> Survey:
    if (address := interface.address()) is None:
        raise InputError(f"{interface.name} has no IPv4 address: name the interface that leads to the other hosts")
    tcp = {"gso_max_size": str(interface.gso_bytes), "mtu": str(interface.mtu)}
    for name in _SYSCTLS:
        with suppress(OSError):
            tcp[name] = " ".join(Path("/proc/sys/net/ipv4", name).read_text().split())
    tree = snapshot.take(interface.name)
    kinds, classes = snapshot.kinds(tree), [entry for entry in tree if entry.thing == "class"]
    # A root class and one leaf only limit the rate.
    limiter = {"htb"} if len(classes) <= 2 and not any(entry.thing == "filter" for entry in tree) else set()
    return Survey(
        host=Host(
            name=socket.gethostname(),
            interface=interface.name,
            address=address,
            qdiscs=kinds,
            machine=describe_machine(),
        ),
        shaping=shaping,
        boot=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        namespace=namespace_id(),
        mtu=interface.mtu,
        is_fifo=set(kinds) <= _FIFOS | limiter,
        free_memory_bytes=free_memory_bytes(),
        tcp=tcp,
    )


def check_together(surveys: Sequence[Survey]) -> None:
    first = surveys[0]
    for rank, other in enumerate(surveys):
        pair = f"rank 0 ({first.host.name}) and rank {rank} ({other.host.name})"
        if other.shaping != first.shaping:
            raise InputError(f"only one of {pair} has --shape: give it on every host, or on none")
        for package in ("allreduce-testbed", "torch"):
            ours, theirs = (each.host.machine.versions[package].partition("+")[0] for each in (first, other))
            if ours != theirs:
                raise InputError(f"{pair} have {package} {ours} and {theirs}: install the same on every host")
        ours, theirs = (each.tcp["tcp_congestion_control"] for each in (first, other))
        if ours != theirs:
            raise InputError(f"{pair} use {ours} and {theirs}: set net.ipv4.tcp_congestion_control alike on all")
        if other.host.address.startswith("127.") and (other.boot, other.namespace) != (first.boot, first.namespace):
            raise InputError(f"{pair} cannot reach each other over loopback: name another --interface")
    if first.shaping and share_a_host(surveys):
        raise InputError("--shape needs one rank on each host: give torchrun --nproc-per-node 1")
