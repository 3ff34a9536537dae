"""testbed exec"""

import shlex
import sys
from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Argument, Option

import testbed
from testbed.analysis.store import to_json
from testbed.cli import render
from testbed.cli.console import say, show, show_table
from testbed.cli.options import UNTRUSTED, NetworkArguments, flag, with_arguments
from testbed.core.errors import InputError
from testbed.core.units import format_duration, format_rate, format_size, parse_time
from testbed.schema.exec import ExecResult

_PORTS_SHOWN = 16


@dataclass(frozen=True, kw_only=True)
class ExecArguments(NetworkArguments):
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="What every rank runs.", show_default=False)
    ] = None
    policies: Annotated[
        list[str] | None, flag("--policy", "NAME|FILE", "Install this policy's queue (overlap, a FIFO).")
    ] = None
    timeout: Annotated[str | None, flag("--timeout", "TIME", "End the ranks after this, such as 90s.")] = None
    shell: Annotated[bool, Option("--shell", help="Open a shell on the first rank's host instead.")] = False
    cli: Annotated[bool, Option("--cli", help="Open Mininet's CLI instead.")] = False
    seed: Annotated[int | None, flag("--seed", "N", "For the links' jitter and loss (random).")] = None
    capture: Annotated[
        bool | None, Option("--capture", help="Keep the packets as a pcap file.", show_default=False)
    ] = None
    # Known only so that they are refused with a reason.
    iterations: Annotated[int | None, Option("--iterations", hidden=True)] = None
    repeats: Annotated[int | None, Option("--repeats", hidden=True)] = None
    slow: Annotated[float | None, Option("--slow", hidden=True)] = None
    clock: Annotated[str | None, Option("--clock", hidden=True)] = None
    thin: Annotated[float | None, Option("--thin", hidden=True)] = None


@with_arguments
def execute(arguments: ExecArguments) -> None:
    """Run a torch.distributed script with one rank on each emulated host, as torchrun would.

    For example: testbed exec --rate 200mbit --policy overlap-fair -- python train.py
    """
    from testbed.experiments.clocks import require_linux

    require_linux()
    from testbed.experiments.exec import run, terminal
    from testbed.experiments.exec.setting import load_setting

    name, command = _split(arguments)
    _check_mode(arguments, command)
    timeout_s = None if arguments.timeout is None else _timeout_s(arguments.timeout)
    setting = load_setting(name, {key: getattr(arguments, key, None) for key in testbed.Options.__annotations__})
    scenario = setting.scenario
    say(
        f"{len(scenario.jobs[0].ranks)} workers, {render.network(scenario.topology)}, "
        f"with the queue {scenario.policies[0].queue.name}."
    )
    if not command:
        raise typer.Exit(terminal.interact(setting, "shell" if arguments.shell else "cli", say))

    stdout = 2 if arguments.json else 1
    result = run.run_command(setting, command, timeout_s=timeout_s, out=arguments.out, stdout=stdout, say=say)
    if arguments.json:
        print(to_json(result))
        say(f"Stored in {result.folder}")
    else:
        _show(result)
    if result.error:
        say(f"error: {result.error}")
    raise typer.Exit(result.exit_status or (UNTRUSTED if arguments.strict and not result.trusted else 0))


def _split(arguments: ExecArguments) -> tuple[str | None, list[str]]:
    """The scenario and the command. The parser drops the `--` between them."""
    words = [*([] if arguments.scenario is None else [arguments.scenario]), *(arguments.command or [])]
    given = sys.argv[sys.argv.index("exec") :]
    command = given[given.index("--") + 1 :] if "--" in given else []
    before = words[: len(words) - len(command)]
    if len(before) > 1 or before + command != words:
        raise InputError(f"put -- before the command, as in: testbed exec -- {shlex.join(words)}")
    return before[0] if before else None, command


def _check_mode(arguments: ExecArguments, command: list[str]) -> None:
    if bool(command) + arguments.shell + arguments.cli != 1:
        raise InputError(
            "give one of a command after --, --shell and --cli, as in: testbed exec -- python train.py"
        )
    for name in () if command else ("json", "strict", "out", "timeout", "capture"):
        if getattr(arguments, name) not in (None, False):
            raise InputError(f"--{name} is for a command: --shell and --cli measure and store nothing")


def _timeout_s(text: str) -> float:
    try:
        seconds = parse_time(text)
    except ValueError as error:
        raise InputError(f"--timeout: {error}") from None
    if seconds <= 0:
        raise InputError("--timeout: give a time above zero, or leave it out")
    return seconds


def _show(result: ExecResult) -> None:
    used = {name: port for name, port in result.ports.items() if port.sent_bytes or port.drops}
    busiest = sorted(used, key=lambda name: (used[name].drops, used[name].sent_bytes))[-_PORTS_SHOWN:]
    topology = result.topology
    in_order = [port.name for node in topology.hosts + topology.switches for port in topology.ports_of(node)]
    rows = [
        [name, port.peer, format_size(port.sent_bytes), str(port.drops), _rate(port.peak_gbit)]
        for name in in_order
        if name in busiest and (port := used[name])
    ]
    show()
    if rows:
        show_table(["port", "to", "sent", "drops", "peak rate"], rows, numeric=(2, 3, 4))
        if len(used) > len(rows):
            show(f"These are the busiest of {len(used)} ports that sent. The result has all.")
        show()
    if result.status == "complete":
        show(f"All {len(result.ranks)} ranks finished in {format_duration(result.run_s or 0)}, start-up included.")
    show("Trusted: the machine kept up with the links." if result.trusted else "Do not quote this run's timings:")
    for doubt in result.doubts:
        show(f"{doubt}.", bullet="- ")
    show(
        f"Nothing was scaled. With these ranks, this machine carries links of {_rate(result.easy_rate_gbit)} "
        f"with CPU to spare, and none above {_rate(result.highest_rate_gbit)} is trusted. "
        f"Even a small all-reduce takes it {format_duration(result.calibration.collective_s)}."
    )
    if capture := result.capture:
        show(
            f"Captured {capture.packets:,} packets in {capture.file}: "
            f"{'; '.join(capture.gaps) or 'none is missing'}. "
            f"Capturing changed the time of an all-reduce on these links by {capture.time_change or 0:+.1%}."
        )
    show(f"Stored in {result.folder}")


def _rate(gbit: float) -> str:
    return format_rate(float(f"{gbit * 1e9:.3g}"))
