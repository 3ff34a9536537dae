"""Which rank is named when several fail, as a rank's peers do once its connections close."""

import os
import signal
import socket
from types import SimpleNamespace

import pytest

from testbed.backends import protocol
from testbed.backends.channel import Channel, MemberError


class StandInForkServer:
    """It starts no process, and lets the test speak for each rank."""

    def __init__(self):
        self.ends = []

    def spawn(self, main, folder, number, arguments, descriptor, heartbeat_s):
        self.ends.append(socket.socket(fileno=os.dup(descriptor)))
        return number

    def end(self, pid):
        return -signal.SIGKILL


@pytest.mark.parametrize(
    ("failed_at", "named", "may_be_echo"),
    [
        ([2.0, 1.0, 3.0], "rank 1 failed: oh", True),
        ([2.0, 1.0, None], "rank 2 died of SIGKILL", False),
    ],
)
def test_a_death_is_named_first_and_then_the_earliest_error(tmp_path, monkeypatch, failed_at, named, may_be_echo):
    monkeypatch.setattr(protocol, "_GRACE_S", 0.01)
    server = StandInForkServer()
    watchdog = protocol.Watchdog(SimpleNamespace(window_s=0.1, stall_s=10), server, tmp_path)
    for rank, at in enumerate(failed_at):
        watchdog.spawn(f"rank {rank}", "rank")
        with server.ends[rank] as end:
            if at:
                Channel(end.fileno(), end.fileno()).send("error", text="oh", at=at)
    with pytest.raises(MemberError) as raised:
        list(watchdog.until("ready"))
    assert (str(raised.value), raised.value.may_be_echo) == (named, may_be_echo)
