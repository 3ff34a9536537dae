"""The ranks' output: whole in a log for each, and live with the rank before each line."""

import os
import re
import select
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO

from testbed.errors import RunError

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE_BYTES = 2**16
_TAIL_BYTES, _TAIL_LINES = 2**12, 12


class Output:
    def __init__(self, logs: Sequence[BinaryIO], *, stdout: int) -> None:
        """`stdout` is the descriptor that shows the ranks' standard output."""
        self._logs = logs
        self._targets = {1: stdout, 2: 2}
        self._partial: defaultdict[tuple[int, int], bytes] = defaultdict(bytes)
        self._tails = [b""] * len(logs)

    def add(self, rank: int, stream: int, data: bytes) -> None:
        try:
            write_all(self._logs[rank].fileno(), data)
        except OSError as error:
            raise RunError(f"cannot write {self._logs[rank].name}: {error.strerror}") from None
        self._tails[rank] = (self._tails[rank] + data)[-_TAIL_BYTES:]
        data = self._partial[rank, stream] + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, rest = _LINE.findall(data, 0, end), data[end:]
        if len(rest) > _LONGEST_LINE_BYTES:
            lines, rest = [*lines, rest + b"\n"], b""
        self._partial[rank, stream] = rest
        self._show(rank, stream, lines)

    def flush(self) -> None:
        for (rank, stream), rest in self._partial.items():
            self._show(rank, stream, [rest + b"\n"] if rest else [])
        self._partial.clear()

    def tail(self, rank: int) -> list[str]:
        return self._tails[rank].decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]

    def _show(self, rank: int, stream: int, lines: Sequence[bytes]) -> None:
        with suppress(OSError):  # nobody is reading any more, and the log has it
            write_all(self._targets[stream], b"".join(b"[%d] %s" % (rank, line) for line in lines))


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
