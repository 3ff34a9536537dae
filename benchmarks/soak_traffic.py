"""The programs whose traffic crosses the link of shape_host.py: `python soak_traffic.py ROLE [ARGUMENT]...`.

Every message is its length and then that many bytes, and the peer answers each with a short one, as gloo does.
"""

import asyncio
import itertools
import json
import os
import select
import socket
import struct
import sys
import threading
import time
from contextlib import suppress

PEER, STORAGE, PORT = "10.9.0.2", "10.9.1.2", 5000
LANE_BYTES = [40_000 * number for number in (3, 8, 1, 6, 4, 7, 2, 5)]
_ANSWER = bytes(48)
_SEGMENTS_AND_BYTES_SENT = struct.Struct("136xI60xQ")  # of struct tcp_info
_MAX_HEADER_BYTES = 94
_UPLOAD_MESSAGE_BYTES = 2**16


def _message(size: int) -> bytes:
    return size.to_bytes(4) + bytes(size - 4)


async def serve() -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            while True:
                await reader.readexactly(int.from_bytes(await reader.readexactly(4)) - 4)
                writer.write(_ANSWER)
        writer.close()

    server = await asyncio.start_server(answer, "0.0.0.0", PORT, backlog=4096, limit=2**20)
    print(flush=True)
    await server.serve_forever()


async def request(per_second: str, size: str) -> None:
    """Open connections at a steady rate, whatever becomes of the earlier ones. Every fourth ends with a reset."""

    async def one(number: int) -> None:
        nonlocal answered
        with suppress(OSError, EOFError):
            reader, writer = await asyncio.open_connection(PEER, PORT)
            if number % 4 == 0:
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            writer.write(_message(int(size)))
            await reader.readexactly(len(_ANSWER))
            writer.close()
            answered += 1

    answered, began, running = 0, time.monotonic(), set()
    for number in itertools.count():
        await asyncio.sleep(began + number / float(per_second) - time.monotonic())
        running.add(task := asyncio.create_task(one(number)))
        task.add_done_callback(running.discard)
        if _is_asked():
            print(json.dumps({"opened": number, "answered": answered, "seconds": time.monotonic() - began}))
            return


def upload(target: str) -> None:
    """Send without a pause. When asked, tell how many bytes the peer has confirmed."""

    def send() -> None:
        while True:
            connection.sendall(_message(_UPLOAD_MESSAGE_BYTES))

    def count() -> None:
        nonlocal answers_bytes
        while answers := connection.recv(2**16):
            answers_bytes += len(answers)

    connection, answers_bytes = socket.create_connection((target, PORT)), 0
    for work in (send, count):
        threading.Thread(target=work, daemon=True).start()
    for _ in sys.stdin:
        print(answers_bytes // len(_ANSWER) * _UPLOAD_MESSAGE_BYTES, flush=True)


def train() -> None:
    """Use the lanes in turn, again and again. When asked, halt after an iteration to tell what each has sent."""
    lanes = [socket.create_connection((PEER, PORT)) for _ in LANE_BYTES][::-1]
    for lane in lanes:  # after an outage BBR may pause for longer than --forget, with nothing in any queue
        lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    print(json.dumps([lane.getsockname()[1] for lane in lanes]), flush=True)
    for iterations in itertools.count(1):
        for lane, size in zip(lanes, LANE_BYTES, strict=True):
            lane.sendall(_message(size))
            time.sleep(0.002)
        for lane in lanes:
            lane.recv(len(_ANSWER), socket.MSG_WAITALL)
        time.sleep(0.02)
        if _is_asked():
            os.read(0, 1)  # a buffer could swallow the next question, and hide it from select
            sent = [[iterations * size, _most_bytes(lane)] for lane, size in zip(lanes, LANE_BYTES, strict=True)]
            print(json.dumps(sent), flush=True)
            os.read(0, 1)


def _most_bytes(lane: socket.socket) -> int:
    """The most that TCP can have sent, with its repetitions and its headers."""
    info = lane.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SEGMENTS_AND_BYTES_SENT.size)
    segments, payload_bytes = _SEGMENTS_AND_BYTES_SENT.unpack(info)
    return payload_bytes + segments * _MAX_HEADER_BYTES


def _is_asked() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


if __name__ == "__main__":
    role = {each.__name__: each for each in (serve, request, upload, train)}[sys.argv[1]]
    if coroutine := role(*sys.argv[2:]):
        asyncio.run(coroutine)
