"""One background flow's process, which holds both ends of its connection."""

import socket
import struct
import threading
import time
from contextlib import suppress

from testbed.backends.member import Member
from testbed.core import linux
from testbed.runtime.trial import PING_GAP_S, FlowReport

_SO_MAX_PACING_RATE = 47
_CHUNK_BYTES = 2**18


def run(member: Member, *, flow: int, source: str, target: str, address: str) -> None:
    """`source` and `target` are namespaces."""
    linux.name_process(f"testbed-flow{flow}")
    trial, channel = member.trial, member.channel
    spec = trial.background[flow]
    with linux.in_network(target):
        listener = socket.create_server((address, 0))
    with linux.in_network(source):
        sender = socket.socket()
    if spec.segment_bytes:
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, spec.segment_bytes)
    if spec.rate_bps:
        limit = round(trial.scaling.rate_bps(spec.rate_bps) / 8)
        sender.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, struct.pack("Q", limit))
    sender.connect(listener.getsockname())
    traffic = _Traffic(sender, listener.accept()[0])
    channel.send("ready")
    channel.receive()

    work = [traffic.ping] if spec.kind == "ping" else [traffic.send, traffic.receive]
    threads = [threading.Thread(target=target, daemon=True) for target in work]
    for thread in threads:
        thread.start()
    channel.send("paused")
    time.sleep(max(0.0, channel.receive()["at"] - time.monotonic()))
    began, received, pinged = time.monotonic(), traffic.received, len(traffic.round_trips_s)
    channel.send("done")

    channel.receive()
    speed = (traffic.received - received) / (time.monotonic() - began)
    round_trips_s = traffic.round_trips_s[pinged:]
    if not all(thread.is_alive() for thread in threads):
        raise ConnectionError("its connection broke")
    traffic.stopping = True
    # Draining is progress, however long a slow link takes over it.
    member.progress = lambda: traffic.received
    for thread in threads:
        thread.join()
    member.report(FlowReport(total_bytes=traffic.received, timed_bytes_per_s=speed, round_trips_s=round_trips_s))


class _Traffic:
    def __init__(self, sender: socket.socket, receiver: socket.socket) -> None:
        self._sender = sender
        self._receiver = receiver
        self.stopping = False
        self.received = 0
        self.round_trips_s: list[float] = []

    def send(self) -> None:
        # Little waits unsent, so that the flow ends soon after it is told to.
        self._sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 4 * _CHUNK_BYTES)
        chunk = bytes(_CHUNK_BYTES)
        while not self.stopping:
            self._sender.sendall(chunk)
        self._sender.shutdown(socket.SHUT_WR)

    def receive(self) -> None:
        buffer = bytearray(4 * _CHUNK_BYTES)
        while size := self._receiver.recv_into(buffer, 0, socket.MSG_TRUNC):  # counted, and not copied
            self.received += size

    def ping(self) -> None:
        for end in (self._sender, self._receiver):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while not self.stopping:
                sent = time.monotonic()
                self._sender.send(b"?")
                self._receiver.send(self._receiver.recv(1))
                self.received += len(self._sender.recv(1))
                self.round_trips_s.append(time.monotonic() - sent)
                time.sleep(PING_GAP_S)
