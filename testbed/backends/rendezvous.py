"""The rendezvous of real hosts, at torchrun's key-value store, which is all that they share.

Through it the hosts' processes keep in step, and all hear when one fails or falls silent. While iterations are
timed, every message is too short for a queue's watcher to take it for a flow. Ranks use the store too, to connect.
"""

import itertools
import json
import os
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from testbed.backends.channel import MemberError, public_type
from testbed.backends.member import StoreAddress
from testbed.core import errors
from testbed.core.errors import RunError, TestbedError

SILENCE_S = 60.0
_BEAT_S = 0.5
_POLL_S, _CLOSE_POLL_S = 0.02, 0.001
_LAST_WORDS_S = 3.0
_PATIENCE_S = 600.0
_PIECE_BYTES = 2**22  # the store refuses a value of over 8 MiB


class _ElsewhereError(Exception):
    """Another host has failed."""


class Rendezvous:
    """One host's view of the rendezvous. Every host must make the same calls in the same order."""

    def __init__(self, rank: int, size: int, name: str) -> None:
        self.rank, self.size = rank, size
        self.label = f"rank {rank} ({name})"
        prefix = f"testbed{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        self.address = StoreAddress(
            host=os.environ["MASTER_ADDR"], port=int(os.environ["MASTER_PORT"]), prefix=prefix
        )
        try:
            # Join as torch.distributed does. The store that this returns may be the server, so it is kept.
            self._server, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=_PATIENCE_S)))
            self._store: Any = connect(self.address, SILENCE_S)
        except dist.DistError as error:
            raise RunError(f"cannot reach torchrun's store: {str(error).splitlines()[0]}") from None
        self._steps = itertools.count()
        self._trouble: Exception | None = None
        self._explained: TestbedError | None = None
        self._over = threading.Event()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the rendezvous for a block. An error on any host is raised on all, in every host's own words."""
        beating = threading.Thread(target=self._beat, daemon=True)
        beating.start()
        try:
            with self.sharing_errors():
                yield
                self.barrier()
        except KeyboardInterrupt:
            self._confess(RunError("it was interrupted"))
            raise
        except Exception as error:
            if not isinstance(error, TestbedError):
                self._confess(RunError(repr(error)))
            raise
        finally:
            self._over.set()
            beating.join(_LAST_WORDS_S)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Share errors among the hosts now, for a caller that needs the whole story before the rendezvous ends."""
        try:
            yield
        except (TestbedError, _ElsewhereError, dist.DistError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> TestbedError:
        """Tell the others, and hear them: a rank's death also fails its peers, and either may be first."""
        if self._explained:
            return error if isinstance(error, TestbedError) else self._explained
        if isinstance(error, TestbedError):
            self._confess(error)
        told: list[tuple[bool, str, str, str]] = []
        with suppress(dist.DistError):
            self._store.add("heard", 1)
            deadline = time.monotonic() + _LAST_WORDS_S
            while self._store.add("heard", 0) < self.size and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            if self._store.check(["failed"]):
                told = [json.loads(line) for line in self._store.get("failed").splitlines()]
        if told:
            told.sort(key=lambda each: each[0])  # possible echoes go last, and else the first to be told leads
            by_text: dict[str, list[str]] = {}
            for _, _, label, text in told:
                by_text.setdefault(text, []).append(label)
            lines = [
                text if len(labels) == self.size else f"on {', '.join(labels)}: {text}"
                for text, labels in by_text.items()
            ]
            error = getattr(errors, told[0][1])("\n".join(lines[:4]))
        lost = RunError(f"lost touch with torchrun's store at {self.address.host}:{self.address.port}")
        self._explained = error if isinstance(error, TestbedError) else lost
        return self._explained

    def check(self) -> None:
        if self._trouble:
            raise self._trouble

    def barrier(self, *, close: bool = False) -> None:
        """Wait for all hosts. With `close`, they leave within a millisecond and a round trip of each other."""
        key = f"barrier{next(self._steps)}"
        arrived = self._store.add(key, 1)
        while arrived < self.size:
            self.check()
            time.sleep(_CLOSE_POLL_S if close else _POLL_S)
            arrived = self._store.add(key, 0)

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's value on every host."""
        key = f"order{next(self._steps)}"
        if self.rank == 0:
            self._put(key, value)
        return self._get(key)

    def gather(self, value: Any) -> list[Any]:
        """Return every host's value on rank 0, and nothing on the others."""
        key = f"answer{next(self._steps)}"
        self._put(f"{key}-{self.rank}", value)
        return [self._get(f"{key}-{rank}") for rank in range(self.size if self.rank == 0 else 0)]

    def _put(self, key: str, value: Any) -> None:
        put(self._store, key, zlib.compress(json.dumps(value).encode()))

    def _get(self, key: str) -> Any:
        while not self._store.check([key]):
            self.check()
            time.sleep(_POLL_S)
        return json.loads(zlib.decompress(get(self._store, key)))

    def _confess(self, error: TestbedError) -> None:
        may_be_echo = isinstance(error, MemberError) and error.may_be_echo
        line = json.dumps([may_be_echo, public_type(error), self.label, str(error)])
        with suppress(dist.DistError):
            self._store.append("failed", f"{line}\n")

    def _beat(self) -> None:
        """Send heartbeats, and listen for those of the next host."""
        neighbour, beats, heard_at = (self.rank + 1) % self.size, 0, time.monotonic()
        try:
            own = connect(self.address, SILENCE_S)
            while not own.check(["failed"]):
                own.add(f"beat{self.rank}", 1)
                # One that has yet to come may still be loading torch.
                if (now := own.add(f"beat{neighbour}", 0)) != beats or not now:
                    beats, heard_at = now, time.monotonic()
                elif time.monotonic() - heard_at > SILENCE_S:
                    self._trouble = RunError(f"the host of rank {neighbour} has been silent for {SILENCE_S:g} s")
                    return
                if self._over.wait(_BEAT_S):
                    return
            self._trouble = self._trouble or _ElsewhereError()
        except dist.DistError as error:
            self._trouble = self._trouble or error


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
