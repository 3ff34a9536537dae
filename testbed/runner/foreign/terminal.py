"""The caller's side of a shell or Mininet's CLI. It passes keys and output, as ssh does, also through sudo."""

import os
import select
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager

from testbed.backends.lock import machine_lock
from testbed.backends.sandbox import Sandbox
from testbed.network.names import host_names
from testbed.runner.clocks import Say
from testbed.runner.foreign.environment import rank_variables, shared_environment
from testbed.runner.foreign.order import SERVER, Mode, Order, exit_status
from testbed.runner.foreign.output import write_all
from testbed.runner.foreign.setting import Setting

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
