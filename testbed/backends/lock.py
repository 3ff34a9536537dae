"""One emulation on the real clock at a time, since two would spoil each other's timing."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# An abstract socket's name is open to every user, and goes with its holder however that ends.
_NAME = "\0allreduce-testbed"


@contextmanager
def machine_lock(say: Callable[[str], None]) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as holder:
        if not take_name(holder, _NAME):
            say("Another emulation is running on this machine. Waiting for it to end.")
            while not take_name(holder, _NAME):
                time.sleep(0.2)
        yield


def take_name(holder: socket.socket, name: str) -> bool:
    """False if another socket has it."""
    try:
        holder.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
