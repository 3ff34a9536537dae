"""The caller's side of a shell or Mininet's CLI. It passes keys and output, as ssh does, also through sudo.

The ranks' output: whole in a log for each, and live with the rank before each line.
"""

import os
import re
import select
import termios
import tty
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from testbed.backends.machine import machine_lock
from testbed.backends.network.names import host_names
from testbed.backends.sandbox import Sandbox
from testbed.core.errors import RunError
from testbed.experiments.clocks import Say
from testbed.experiments.exec.order import SERVER, Mode, Order, exit_status
from testbed.experiments.exec.setting import Setting, rank_variables, shared_environment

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


_INPUT_BYTES = 4096
_RESIZE_S = 0.2


def interact(setting: Setting, mode: Mode, say: Say) -> int:
    """Returns the exit status."""
    scenario, job = setting.scenario, setting.scenario.jobs[0]
    environment, notes = shared_environment(setting, ())
    variables = rank_variables(job.hosts, environment)
    order = Order(mode=mode, environment=environment, variables=variables, rail=job.rail, window=_window())
    for note in (*setting.notes, *notes):
        say(note)
    with machine_lock(say), Sandbox(say, SERVER) as sandbox:
        order.send(sandbox, scenario)
        say(_greeting(setting, mode, root=sandbox.receive()["root"]))
        sandbox.send("begin")
        with _raw_terminal():
            return exit_status(_pass_both_ways(sandbox, order.window))


def _greeting(setting: Setting, mode: Mode, *, root: bool) -> str:
    names = host_names(setting.scenario.topology)
    first, second = (names[host] for host in setting.scenario.jobs[0].hosts[:2])
    usage = f"This is {first}. `on {second} [COMMAND]`" if mode == "shell" else f"`{second} COMMAND`"
    return (
        f"Nodes: {', '.join(name if name == node else f'{name} ({node})' for node, name in names.items())}.\n"
        f"{usage} runs on another node, and `exit` ends everything. No timing is checked here."
        + ("\nCommands run as root, because the sandbox was started through sudo." if root else "")
    )


def _pass_both_ways(sandbox: Sandbox, window: list[int] | None) -> int:
    # One piece of input is under way at a time, so this process never blocks while output waits for it.
    wants_input = False
    while True:
        ready = select.select([sandbox.fileno(), *([0] if wants_input else [])], [], [], _RESIZE_S)[0]
        if window and (resized := _window()) and resized != window:
            sandbox.send("resize", window=(window := resized))
        if 0 in ready:
            sandbox.send("input", data=os.read(0, _INPUT_BYTES).decode("latin-1"))
            wants_input = False
        for message in sandbox.read() if sandbox.fileno() in ready else ():
            if message["kind"] == "output":
                write_all(message["stream"], message["data"].encode("latin-1"))
            elif message["kind"] == "ready":
                wants_input = True
            else:
                return int(message["code"])


def _window() -> list[int] | None:
    return list(termios.tcgetwinsize(0)) if os.isatty(0) else None


@contextmanager
def _raw_terminal() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        if os.isatty(0):  # unless it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, before)
