"""Start, steer and stop the relay, without ever depending on it to answer."""

import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from testbed.core import linux
from testbed.core.errors import RunError
from testbed.schema.topology import Impairment, WireReport

_PROGRAM = Path(__file__).with_name("relay_process.py")
_START_S = 30.0
_COMMAND_S = 0.2
_REPORT_S = 2.0
_STOP_S = 0.5


class Relay:
    """A handle on the relay's process, which answers its start and each line that it is sent with one line."""

    def __init__(self, process: subprocess.Popen[bytes], hops: int) -> None:
        assert process.stdin
        assert process.stdout
        self.pid = process.pid
        self._process = process
        self._hops = range(hops)
        self._commands, self._answers = process.stdin, process.stdout
        os.set_blocking(self._commands.fileno(), False)
        self._poll = select.poll()
        self._poll.register(self._answers, select.POLLIN)
        self._lock = threading.Lock()
        self._unanswered = 1
        self._partial = b""
        self._failure: str | None = None
        self._last = WireReport(method="relay")

    def wait_until_ready(self) -> None:
        if not self._wait(_START_S):
            raise RunError(self._failure or f"the relay did not start within {_START_S:g} s")

    def set(self, hop: int, impairment: Impairment) -> None:
        self._command(f"set {self._hops[hop]} {impairment.delay_s} {impairment.jitter_s} {impairment.loss}")

    def begin(self) -> None:
        self._command("begin")

    def check(self) -> None:
        if self._process.poll() is not None:
            raise RunError(f"no packet crosses the delayed links: {self.report().failure}")

    def report(self) -> WireReport:
        with self._lock:
            self._send("report")
            stalled = None if self._wait(_REPORT_S) else f"the relay stalled: no answer within {_REPORT_S:g} s"
            return self._last.model_copy(update={"failure": self._failure or stalled})

    def stop(self) -> None:
        with self._lock:
            # It ends sooner by itself than when it is killed, since it closes its sockets side by side.
            self._commands.close()
            if not self._unanswered:
                self._poll.poll(_STOP_S * 1000)
            self._process.kill()
            self._process.wait()
            self._answers.close()

    def _command(self, line: str) -> None:
        with self._lock:
            keeping_up = self._wait(0)
            self._send(line)
            if keeping_up:
                self._wait(_COMMAND_S)

    def _send(self, line: str) -> None:
        try:
            os.write(self._commands.fileno(), f"{line}\n".encode())
        except BlockingIOError:
            self._failure = self._failure or "the relay stalled, and missed a change of its settings"
        except BrokenPipeError:
            pass  # `_wait` finds out why
        self._unanswered += 1

    def _wait(self, limit_s: float) -> bool:
        """Wait for answers, and return whether every line has had one."""
        deadline = time.monotonic() + limit_s
        while self._unanswered and not self._failure:
            if not self._poll.poll(max(deadline - time.monotonic(), 0) * 1000):
                break
            if not (data := os.read(self._answers.fileno(), 65536)):
                status = self._process.wait()
                cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
                self._failure = f"the relay died: it {cause}"
            *lines, self._partial = (self._partial + data).split(b"\n")
            for line in lines:
                self._take(line.decode())
        return not self._unanswered

    def _take(self, line: str) -> None:
        kind, _, rest = line.partition(" ")
        if kind == "error":
            self._failure = f"the relay died: {rest}"
            return
        if kind == "report":
            figures = dict(item.split("=") for item in rest.split())
            self._last = WireReport.model_validate({"method": "relay", **figures})
        self._unanswered -= 1


@contextmanager
def open_relay(namespace: str, hops: Sequence[tuple[str, str]], seed: int, largest_bytes: int) -> Iterator[Relay]:
    interfaces = (name for hop in hops for name in hop)
    command = [sys.executable, "-S", "-I", str(_PROGRAM), str(seed), str(largest_bytes), *interfaces]
    with linux.in_network(namespace):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    relay = Relay(process, len(hops))
    try:
        relay.wait_until_ready()
        yield relay
    finally:
        relay.stop()
