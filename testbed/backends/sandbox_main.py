"""The sandbox's main process: it answers requests on its standard input and output."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from testbed.backends.channel import Channel, reported_on
from testbed.backends.fork_server import ForkServer
from testbed.backends.network import namespaces
from testbed.core import linux


def main() -> None:
    with entered() as channel:
        request, fork_server = channel.receive(), ForkServer(close=channel.descriptors)
        # Imported after the fork: the ranks never see Mininet, and torch loads on another core meanwhile.
        from testbed.backends.emulation import serve

        serve(channel, request, fork_server)


@contextmanager
def entered() -> Iterator[Channel]:
    """Enter the sandbox, or exit. It gives the channel to the client, who also hears of any error."""
    channel = Channel(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    linux.name_process("testbed-sandbox")
    try:
        namespaces.enter(lifeline=channel.fileno())
    except OSError as error:
        channel.send("refused", text=str(error))
        sys.exit()
    channel.send("entered")
    linux.allow_many_files()
    with reported_on(channel):
        yield channel
