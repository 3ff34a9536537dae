"""A shell or Mininet's CLI, on a terminal or on pipes that lead to the caller. This is inside the sandbox."""

import fcntl
import os
import select
import termios
import traceback
from contextlib import suppress
from typing import NoReturn

from testbed.backends.channel import Channel
from testbed.network.build import Network
from testbed.runner.foreign import mininet_cli, on
from testbed.runner.foreign.order import Order
from testbed.spec.topology import Topology

_PIPE_BYTES = 2**20


def converse(channel: Channel, order: Order, network: Network, topology: Topology) -> int:
    """Returns its exit code."""
    if order.window:
        keys, terminal = os.openpty()
        termios.tcsetwinsize(keys, (order.window[0], order.window[1]))
        theirs, outputs = [terminal] * 3, {keys: 1}
    else:
        (reading, keys), (out, out_end), (errors, errors_end) = os.pipe(), os.pipe(), os.pipe()
        theirs, outputs = [reading, out_end, errors_end], {out: 1, errors: 2}
    if (child := os.fork()) == 0:
        os.close(keys)
        _be_program(theirs, order, network, topology)
    # This process keeps their ends too, so no read or write fails when the program goes.
    os.set_blocking(keys, False)
    _pass_both_ways(channel, child, keys, outputs)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _be_program(streams: list[int], order: Order, network: Network, topology: Topology) -> NoReturn:
    status = 1
    try:
        os.setsid()
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        if order.window:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if order.mode == "cli":
            status = mininet_cli.run(network, topology, order)
        else:
            nodes = network.nodes.items()
            on.offer({node.name: (node.namespace, order.variables.get(name, {})) for name, node in nodes})
            on.enter(network.nodes[next(iter(order.variables))].name, [])
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(status)  # it must never return into its parent's code


def _pass_both_ways(channel: Channel, child: int, keys: int, outputs: dict[int, int]) -> None:
    ended, waiting = os.pidfd_open(child), b""
    channel.send("ready")
    while True:
        poll = select.poll()
        for descriptor in (channel.fileno(), ended, *outputs):
            poll.register(descriptor, select.POLLIN)
        if waiting:
            poll.register(keys, select.POLLOUT | (select.POLLIN if keys in outputs else 0))
        events = dict(poll.poll())
        if ended in events:
            _drain(channel, outputs)
            return
        for descriptor, stream in outputs.items():
            if events.get(descriptor, 0) & select.POLLIN:
                _pass_on(channel, descriptor, stream)
        for message in channel.read() if channel.fileno() in events else ():
            if message["kind"] == "resize":
                termios.tcsetwinsize(keys, message["window"])
            elif not (waiting := message["data"].encode("latin-1")):
                if keys in outputs:
                    raise EOFError  # the user's terminal has gone
                os.close(keys)
        if waiting:
            with suppress(BlockingIOError):
                if not (waiting := waiting[os.write(keys, waiting) :]):
                    channel.send("ready")


def _drain(channel: Channel, outputs: dict[int, int]) -> None:
    """Up to a limit, since a job in the background may go on writing."""
    for descriptor, stream in outputs.items():
        os.set_blocking(descriptor, False)
        left = _PIPE_BYTES
        with suppress(BlockingIOError):
            while left > 0:
                left -= _pass_on(channel, descriptor, stream)


def _pass_on(channel: Channel, descriptor: int, stream: int) -> int:
    data = os.read(descriptor, _PIPE_BYTES)
    channel.send("output", stream=stream, data=data.decode("latin-1"))
    return len(data)
