"""Capture a trial's packets if it asks for that, and send them to the caller. This is inside the sandbox."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from testbed.backends.channel import Channel
from testbed.backends.trial import Trial
from testbed.capture.recorder import Recorder
from testbed.network.build import Network
from testbed.results.capture_format import Capture
from testbed.spec.topology import Topology


@contextmanager
def tapped(
    network: Network, topology: Topology, trial: Trial, channel: Channel
) -> Iterator[Callable[[float], Capture | None]]:
    """Gives the function that ends the capture. It takes the monotonic time at which the timelines begin."""
    if not trial.capture:
        yield lambda _: None
        return

    def send(data: bytes) -> None:
        channel.send("packets", data=base64.b64encode(data).decode())

    with Recorder(
        [network.nodes[host].namespace for host in topology.hosts], trial.capture_limit_bytes
    ) as recorder:
        yield lambda origin: recorder.finish(origin, send)
