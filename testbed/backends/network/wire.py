"""A wire gives links their delay, jitter and loss: with netem where the kernel has it, and else with the relay."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from testbed.backends.network.netem import has_netem, open_netem
from testbed.backends.network.relay import open_relay
from testbed.schema.scaling import MAX_PACKET_BYTES
from testbed.schema.topology import Impairment, Method, WireReport


class Wire(Protocol):
    """A wire carries frames between the two interfaces of each hop. Any thread may call it."""

    def set(self, hop: int, impairment: Impairment) -> None:
        """Impair the packets that arrive at this hop from now on. Each hop starts unimpaired."""

    def begin(self) -> None:
        """Forget the lateness so far."""

    def check(self) -> None:
        """Raise RunError if no packet will ever cross again. The check is cheap, and disturbs nothing."""

    def report(self) -> WireReport:
        """Report what the wire has carried. This returns within a few seconds, whatever has
        happened to the relay.
        """


__all__ = ["Wire", "has_netem", "open_wire"]


@contextmanager
def open_wire(
    namespace: str,
    hops: Sequence[tuple[str, str]],
    *,
    seed: int,
    largest_bytes: int = MAX_PACKET_BYTES,
    method: Method | None = None,
) -> Iterator[Wire]:
    """Join the two interfaces of each hop, in the network namespace at this path, until the block ends.

    The interfaces must be up. Only the relay takes the seed and the largest packet's size. `method` is for tests.
    """
    netem = method == "netem" if method else has_netem()
    with open_netem(namespace, hops) if netem else open_relay(namespace, hops, seed, largest_bytes) as wire:
        yield wire
