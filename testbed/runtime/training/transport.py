"""What `wrap` does where the script's process group is not gloo's, as with NCCL.

Stock DDP then runs over that backend, and every other policy over gloo all the same. gloo has not yet been tried on
these hosts, and by default it listens on whatever the host's name resolves to. On Debian and Ubuntu that is
127.0.1.1, which no other host can reach.
"""

import functools
import ipaddress
import os
import socket
import warnings
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from testbed.core.errors import InputError
from testbed.runtime.lanes import interfaces

_REMEDY = "name the interface that leads to the other hosts in GLOO_SOCKET_IFNAME"


def announce_ddp(group: dist.ProcessGroup | None, device: torch.device) -> None:
    if backend := _other_backend(group, device):
        _announce(group, backend, "")


def lane_address(group: dist.ProcessGroup | None, device: torch.device, store: dist.Store) -> str | None:
    """The address on which this rank's lanes must listen, or None if gloo finds it. Every rank must call it."""
    if not (backend := _other_backend(group, device)):
        return None
    rank = dist.get_rank(group)
    if rank == 0:
        store.set("master", socket.gethostname())
    address, how = None, ""
    if named := interfaces():
        how = f"on {named[0]}, which GLOO_SOCKET_IFNAME names"
    elif rule := os.environ.get("NCCL_SOCKET_IFNAME"):
        name, address = nccl_interface(rule)
        how = f"on {name}, which NCCL_SOCKET_IFNAME selects"
    master = _store_host(store) or os.environ.get("MASTER_ADDR") or store.get("master").decode()
    # A rank on the master's own host has no route to it, and takes the one back to the first rank that has.
    try:
        own, target = _route(master)
    except InputError:
        if not how:
            raise
        own = target = "127.0.0.1"
    is_remote = own != target and not ipaddress.ip_address(own).is_loopback
    store.set(f"address{rank}", (address or own) if is_remote else "")
    if not how:
        peers = (store.get(f"address{each}").decode() for each in range(dist.get_world_size(group)))
        peer = None if is_remote else next(filter(None, peers), None)
        address = _route(peer)[0] if peer else own
        how = f"from {address}, by the route to {peer or master}. To choose another, set GLOO_SOCKET_IFNAME"
    _announce(group, backend, f" The first rank sends {how}.")
    return address


def nccl_interface(rule: str) -> tuple[str, str]:
    """The name and address of the first interface that this NCCL_SOCKET_IFNAME selects. Loopback comes last.

    A rule lists the beginnings of names. A leading ^ excludes them, and a leading = asks for whole names.
    """
    import psutil  # it is compiled, and nothing else in `wrap` needs it

    listed = rule.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    states = psutil.net_if_stats()
    found = [
        (name, ipaddress.ip_address(each.address))
        for name, addresses in psutil.net_if_addrs().items()
        if (name in names if listed.startswith("=") else name.startswith(names)) != rule.startswith("^")
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address  # which is link-local
        if name in states and states[name].isup
    ]
    if not found:
        raise InputError(f"NCCL_SOCKET_IFNAME={rule} selects no interface that is up and has an address: {_REMEDY}")
    name, address = min(found, key=lambda each: (each[1].is_loopback, each[1].version))
    return name, str(address)


def _other_backend(group: dist.ProcessGroup | None, device: torch.device) -> str | None:
    """The backend that would carry this device's tensors, unless that is gloo."""
    backends = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
    backend = backends.get(device.type) or next(iter(backends.values()))
    return None if backend == "gloo" else backend


def _store_host(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _route(host: str) -> tuple[str, str]:
    """This host's address on its route to another, and the other's. IPv4 comes first. No packet is sent."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as asking:
                asking.connect(target)
                return asking.getsockname()[0], str(target[0])
    raise InputError(f"gloo needs an address, and this host has no route to {host}: {_REMEDY}")


def _announce(group: dist.ProcessGroup | None, backend: str, more: str) -> None:
    if dist.get_rank(group) == 0:
        _warn_once(
            f"the process group's backend is {backend}, and only the policy ddp uses it. Every other policy sends "
            "its gradients over gloo, through host memory and TCP, so its time against ddp's also compares gloo "
            f'with {backend}. To compare the policies alone, call init_process_group("gloo").{more}'
        )


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=5)
