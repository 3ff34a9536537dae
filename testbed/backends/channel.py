"""Messages between the testbed's own processes: one JSON object on each line."""

import json
import os
import threading
from collections import deque
from typing import Any

Message = dict[str, Any]


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self._reading = reading
        self._writing = writing
        self._partial = bytearray()
        self._waiting: deque[Message] = deque()
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self._reading

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._reading, self._writing

    def send(self, kind: str, **fields: object) -> None:
        """Raises OSError if the other end has gone."""
        data = memoryview(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        with self._lock:
            while data:
                data = data[os.write(self._writing, data) :]

    def read(self) -> list[Message]:
        """The messages that one read completes, so a sender that stops halfway cannot block the reader.

        Raises EOFError if the other end has gone.
        """
        try:
            data = os.read(self._reading, 2**20)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    def receive(self) -> Message:
        """Wait for the next message."""
        while not self._waiting:
            self._waiting.extend(self.read())
        return self._waiting.popleft()
