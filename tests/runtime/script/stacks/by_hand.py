"""The loop under accelerate, with `testbed.wrap` called before `prepare`."""

import socket
import struct

import with_accelerate
from common import SAVED_STEP, STEPS

import testbed
from testbed.runtime.lanes import connections

_BYTES_RECEIVED = struct.Struct("128xQ")
"""Where struct tcp_info has tcpi_bytes_received."""


def received_bytes():
    infos = (
        each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size) for _, each in connections()
    )
    return sum(_BYTES_RECEIVED.unpack(info)[0] for info in infos)


def run(folder, clip):
    received = []

    def wrap(model, optimizer):
        optimizer.register_step_post_hook(lambda *_: received.append(received_bytes()))
        return testbed.wrap(model, optimizer, "net-split", buckets=2)

    found = with_accelerate.run(folder, clip, before_prepare=wrap)
    steps = STEPS - SAVED_STEP
    return found | {"bytes_per_step": (received[STEPS - 1] - received[SAVED_STEP - 1]) / steps}
