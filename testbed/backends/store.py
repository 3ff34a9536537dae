"""torchrun's key-value store, which is all that real hosts share."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from testbed.backends.member import StoreAddress

StoreError = dist.DistError

_PATIENCE_S = 600.0
_PIECE_BYTES = 2**22  # it refuses a value of over 8 MiB


def join() -> tuple[Any, StoreAddress]:
    """Join the store as torch.distributed does. The store that is returned may be the server, so keep it."""
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=_PATIENCE_S)))
    prefix = f"testbed{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    return store, StoreAddress(host=os.environ["MASTER_ADDR"], port=int(os.environ["MASTER_PORT"]), prefix=prefix)


def connect(address: StoreAddress, patience_s: float = _PATIENCE_S) -> dist.Store:
    client = dist.TCPStore(address.host, address.port, timeout=timedelta(seconds=patience_s))
    return dist.PrefixStore(address.prefix, client)


def put(store: Any, key: str, value: bytes) -> None:
    starts = range(0, len(value), _PIECE_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", value[start : start + _PIECE_BYTES])
    store.set(key, str(len(starts)))


def get(store: Any, key: str) -> bytes:
    """Wait for a key, and return its value."""
    return b"".join(store.get(f"{key}/{number}") for number in range(int(store.get(key))))
