"""Opens a workload's file, and tells from its first bytes what it holds.

A trace may be far larger than memory, so it is streamed. Any other file is text within the usual limit.
"""

import codecs
import gzip
import io
import json
import os
import re
import stat
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from testbed.core.errors import InputError
from testbed.core.limits import MAX_FILE_BYTES
from testbed.core.text import as_text, opened
from testbed.schema.workload import Workload

_GZIP = b"\x1f\x8b"
_TRACE = re.compile(r'\s*(?:\{.*?"traceEvents"\s*:|\[\s*\{.{0,1000}?"ph"\s*:)', re.DOTALL)
_CHAKRA_JSON = re.compile(r'\s*\{.{0,1000}?(?:"schema"\s*:\s*"[^"]*chakra|"nodes"\s*:\s*\[)', re.DOTALL)
_CHAKRA_PROTOBUF = re.compile(rb".{1,2}\n[\x05-\x20]\d+\.\d+\.\d+|.{0,64}schema.{0,32}chakra", re.DOTALL)
_last_trace: dict[object, Workload] = {}
"""The trace that was read last, by its file's state, since a sweep resolves its scenario again for each point."""


def read_file(path: Path, name: str, source: str) -> Workload | str:
    """Return the workload of a trace, or else the file's text."""
    with opened(path) as file:
        state = os.fstat(file.fileno())
        key = (name, source, state.st_dev, state.st_ino, state.st_size, state.st_ctime_ns)
        if stat.S_ISREG(state.st_mode) and key in _last_trace:
            return _last_trace[key]
        head = file.read(MAX_FILE_BYTES + 1)
        try:
            stream: Any = _Rewound(head, file)
            content = head
            if head.startswith(_GZIP):
                unpacked = gzip.GzipFile(fileobj=stream)
                content = unpacked.read(MAX_FILE_BYTES)
                stream = _Rewound(content, unpacked)
            encoding = json.detect_encoding(content)
            start = content.decode(encoding, errors="replace")
            if _TRACE.match(start):
                from testbed.workloads.trace.layers import read_trace  # here, as it loads numpy

                # The profiler copies users' labels as they are, which need not be valid in any encoding.
                workload = read_trace(codecs.EncodedFile(stream, "utf-8", encoding, "replace").read, name, source)
                _last_trace.clear()
                return _last_trace.setdefault(key, workload)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise InputError(f"{path} is a gzip file that is damaged or cut off. Copy it again.") from None
    if _CHAKRA_JSON.match(start):
        raise _chakra(path)
    try:
        return as_text(head, path)
    except InputError:
        if ".et" in path.suffixes or _CHAKRA_PROTOBUF.match(content):
            raise _chakra(path) from None
        raise


def _chakra(path: Path) -> InputError:
    return InputError(
        f"{path} is an execution trace in one of Chakra's formats, which the testbed does not read. Give the trace "
        "that torch.profiler's export_chrome_trace wrote for the same run, which Chakra calls the device trace."
    )


class _Rewound(io.RawIOBase):
    """A stream with the bytes that were already read from it put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO | gzip.GzipFile) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1, /) -> bytes:
        data = self._head.read(size)
        return data + self._rest.read(size - len(data) if size >= 0 else -1)
