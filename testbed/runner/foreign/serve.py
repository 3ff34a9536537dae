"""Build the network for an order, and carry it out. This is inside the sandbox."""

import os
import signal
import time

from testbed.backends.channel import Channel, Message
from testbed.backends.emulation.links import Links
from testbed.backends.emulation.probes import require_features
from testbed.backends.emulation.tap import tapped
from testbed.backends.sandbox_main import entered
from testbed.backends.trial import Trial
from testbed.errors import MachineError
from testbed.network import sandbox
from testbed.network.build import build
from testbed.network.names import host_names, install_resolver
from testbed.runner.foreign.meter import Meter
from testbed.runner.foreign.order import Caller, Order, Report
from testbed.runner.foreign.ranks import Ranks
from testbed.runner.foreign.shell import converse
from testbed.spec.topology import Topology


def main() -> None:
    launched_as = os.geteuid()
    with entered() as channel:
        _serve(channel, channel.receive(), launched_as)


def _serve(channel: Channel, request: Message, launched_as: int) -> None:
    order, caller = Order(**request["order"]), Caller(**request["caller"])
    topology = Topology.model_validate(request["topology"])
    through_sudo = launched_as != caller.user
    require_features(request["needs"])
    names = host_names(topology)
    try:
        install_resolver(topology, names, order.rail)
        sandbox.drop_scratch()  # users keep data sets in /dev/shm
    except OSError as error:
        raise MachineError(f"the sandbox cannot have an /etc/hosts of its own: {error}") from None
    os.umask(caller.umask)
    # Programs would inherit the sandbox's deafness. No terminal can reach this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if order.mode != "command":
        os.environ.clear()
        os.environ.update(order.environment, **({"PYTHONDONTWRITEBYTECODE": "1"} if through_sudo else {}))
    network = build(topology, 1, names)

    trial = Trial.model_validate(request["trial"])
    with Links(network, topology, trial, jobs=1) as links:
        links.ports.settle()
        links.begin(time.monotonic())
        if order.mode != "command":
            channel.send("started", root=through_sudo)
            channel.receive()
            channel.send("ended", code=converse(channel, order, network, topology))
            return
        with tapped(network, topology, trial, channel) as finish_capture:
            meter, origin = Meter(links, topology), time.monotonic()
            ranks = Ranks(channel, order, caller, through_sudo=through_sudo)
            for host in order.variables:
                ranks.start(host, network.nodes[host])
            channel.send("started")
            ending = ranks.wait(meanwhile=meter.sample)
            traffic, seen = meter.finish()
            seen = seen.model_copy(update={"capture": finish_capture(origin)})
        channel.send("report", report=Report(ending=ending, traffic=traffic, links=seen).model_dump(mode="json"))
