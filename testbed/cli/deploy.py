"""The commands that apply a policy to what is the user's own: `exec` to a script, and `shape` to an interface."""

import re
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from typer import Argument, Exit, Option

from testbed.cli.options import ScenarioArguments, exit_if_untrusted, flag, seconds, with_options
from testbed.core.errors import InputError, MachineError
from testbed.core.fields import Rate, Size
from testbed.core.limits import MAX_JOBS
from testbed.core.record import Record
from testbed.core.units import format_rate
from testbed.queues import make_queue
from testbed.queues.base import Duration
from testbed.queues.jobs import ByJob
from testbed.report.exec import exec_page
from testbed.report.method import introduction
from testbed.report.terminal import say, show
from testbed.scenario.policies import load_policy
from testbed.scenario.source import Source, locate
from testbed.schedulers import scheduler_of
from testbed.schema.scaling import MAX_PACKET_BYTES
from testbed.schema.scenario import Policy


@dataclass(frozen=True, kw_only=True)
class ExecArguments(ScenarioArguments):
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="What every rank runs.", show_default=False)
    ] = None
    timeout: Annotated[str | None, flag("--timeout", "TIME", "End the ranks after this, such as 90s.")] = None
    shell: Annotated[bool, Option("--shell", help="Open a shell on the first rank's host instead.")] = False
    cli: Annotated[bool, Option("--cli", help="Open Mininet's CLI instead.")] = False


@with_options("exec")
def execute(arguments: ExecArguments) -> None:
    """Run a torch.distributed script with one rank on each emulated host, as torchrun would.

    For example: testbed exec --rate 200mbit --policy overlap-fair -- python train.py
    """
    from testbed.experiments.platforms import require_linux

    require_linux()
    from testbed.experiments.exec.client import interact, run_command
    from testbed.experiments.exec.setting import load_setting

    name, command = _split(arguments)
    _check_mode(arguments, command)
    if (timeout_s := seconds("--timeout", arguments.timeout)) is not None and timeout_s <= 0:
        raise InputError("--timeout: give a time above zero, or leave it out")
    setting = load_setting(name, arguments.options)
    scenario = setting.scenario
    subject = f"{len(scenario.jobs[0].ranks)} workers, with the queue {scenario.policies[0].queue.name}"
    say(introduction(scenario, subject))
    if not command:
        raise Exit(interact(setting, "shell" if arguments.shell else "cli", say))

    stdout = 2 if arguments.json else 1
    result = run_command(setting, command, timeout_s=timeout_s, out=arguments.out, stdout=stdout, say=say)
    arguments.show(result, exec_page(result), result.folder)
    if result.error:
        say(f"error: {result.error}")
    if result.exit_status:
        raise Exit(result.exit_status)
    exit_if_untrusted(arguments.strict, result.trusted)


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
        example = "testbed exec -- python train.py"
        raise InputError(f"give one of a command after --, --shell and --cli, as in: {example}")
    for name in () if command else ("json", "strict", "out", "timeout", "capture"):
        if getattr(arguments, name, arguments.options.get(name)) not in (None, False):
            raise InputError(f"--{name} is for a command: --shell and --cli measure and store nothing")


class _ShapeSettings(Record):
    rate: Rate
    buffer: Size | None = None
    jobs: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 1
    forget: Duration = 30.0


def shape(
    interface: Annotated[str, Argument(metavar="INTERFACE", help="Such as eth1.", show_default=False)],
    policy: Annotated[str | None, flag("--policy", "NAME|FILE", "Whose queue to put there.")] = None,
    rate: Annotated[str | None, flag("--rate", "RATE", "A little under what the link carries.")] = None,
    buffer: Annotated[str | None, flag("--buffer", "SIZE", "Of each class (128MiB).")] = None,
    jobs: Annotated[int | None, flag("--jobs", "N", "For a queue between jobs: how many.")] = None,
    forget: Annotated[str | None, flag("--forget", "TIME", "A flow this long silent loses its rank (30s).")] = None,
    print_only: Annotated[bool, Option("--print", help="Print tc commands, and change nothing.")] = False,
    undo: Annotated[bool, Option("--undo", help="End any watcher, and put back what was there.")] = False,
    force: Annotated[bool, Option("--force", help="Even over another's qdisc, or on the default route.")] = False,
) -> None:
    """Put a policy's queue on a real interface of this host.

    If the queue needs a watcher, this command is that watcher: it runs until Ctrl-C or --undo, and then puts back
    what was there. Any other queue stays until --undo.
    """
    if sys.platform != "linux":
        raise MachineError("tc queues need Linux")
    flags = {"rate": rate, "buffer": buffer, "jobs": jobs, "forget": forget}
    given = {name: value for name, value in flags.items() if value is not None}
    if undo:
        if given or policy is not None or print_only:
            raise InputError("--undo takes the interface and no other flag but --force")
        _undo(interface, force)
        return
    if policy is None or rate is None:
        raise InputError("give --policy and --rate, such as --policy net-fair --rate 9.5gbit, or else --undo")
    chosen, settings = load_policy(locate("policy", policy)), Source(given).parse(_ShapeSettings)
    if isinstance(make_queue(chosen.queue), ByJob) != (jobs is not None):
        raise InputError(
            f"{chosen.name} tells jobs apart by IPv4 address: the first job's end in .1, the second's in .2 "
            "and so on. If yours do, give their number as --jobs"
            if jobs is None
            else f"--jobs is for a queue between jobs, and that of {chosen.name} is none"
        )
    if settings.buffer is not None and settings.buffer < 2 * MAX_PACKET_BYTES:
        raise InputError("--buffer must hold two GSO packets: give at least 128KiB")
    if print_only:
        _print(interface, chosen, settings)
    else:
        _apply(interface, chosen, settings, force)


def _print(interface: str, policy: Policy, settings: _ShapeSettings) -> None:
    from testbed.queues.deploy import claim, script
    from testbed.schema.queue_tree import Shaper

    queue = make_queue(policy.queue)
    if not re.fullmatch(r"[^\s/:]{1,15}", interface) or not interface.isprintable():
        raise InputError(f"{interface!r} cannot be the name of an interface")
    if claim.needs_watcher(queue) or queue.thresholds_bytes:
        needs = "nftables rules" if queue.thresholds_bytes else "a watcher"
        raise InputError(
            f"the queue of {policy.name} needs {needs}, so tc commands alone cannot make it. Leave out --print, "
            "or take a policy such as kernel-fq or net-marked"
        )
    buffer_bytes = settings.buffer or claim.BUFFER_BYTES
    shaper = Shaper(rate_bps=settings.rate, buffer_bytes=buffer_bytes, packet_bytes=MAX_PACKET_BYTES)
    print(f"# To remove it: tc qdisc del dev {shlex.quote(interface)} root")
    print("set -e", *script.commands(queue, shaper, interface, settings.jobs), sep="\n")
    _remind(policy)


def _apply(name: str, policy: Policy, settings: _ShapeSettings, force: bool) -> None:
    from testbed.queues.deploy import claim, interface

    queue, found = make_queue(policy.queue), interface.find(name)
    if queue.watches and not found.is_ethernet():
        raise InputError(
            f"{name} is no Ethernet interface, so the watcher of {policy.name} would see no flow there. Nothing "
            "was changed. Take a policy such as kernel-fq or net-marked"
        )
    with claim.Claim(found, force=force) as held:
        held.take()
        try:
            buffer_bytes = settings.buffer or claim.BUFFER_BYTES
            attachment = held.attach(queue, settings.rate, buffer_bytes=buffer_bytes, jobs=settings.jobs)
            try:
                if not attachment.matches(attachment.read()):
                    raise MachineError(f"the queue that was read back from {name} is not the one that was set")
                _remind(policy)
                rate = format_rate(settings.rate)
                news = f"{name} has the queue {policy.queue.name!r} of {policy.name}, at {rate}."
                if not claim.needs_watcher(queue):
                    show(f"{news} It stays until `{held.undo_command}`.")
                    return
                show(f"{news} Watching until Ctrl-C or `{held.undo_command}`.")
                with suppress(KeyboardInterrupt):
                    jobs, forget_s = settings.jobs, settings.forget
                    claim.watch(attachment, queue, jobs=jobs, forget_s=forget_s, stop=lambda: held.asked_to_stop)
            finally:
                attachment.leave()
        except BaseException:
            say(_restored(name, held.give_back()))
            raise
        show(_restored(name, held.give_back()))


def _undo(name: str, force: bool) -> None:
    from testbed.queues.deploy import claim, interface, snapshot

    with claim.Claim(interface.find(name), force=force, evict=True) as held:
        if held.is_shaped:
            show(_restored(name, held.give_back(force=force)))
        elif held.evicted:
            show(f"The watcher has ended. {_restored(name, snapshot.kinds(snapshot.take(name)))}")
        else:
            show(f"Nothing to undo: `testbed shape` has no queue on {name}.")


def _restored(name: str, kinds: tuple[str, ...]) -> str:
    return f"{name} is back as it was, with {', '.join(kinds)}."


def _remind(policy: Policy) -> None:
    if make_queue(policy.queue).at == "switches":
        say(f"{policy.name} means its queue for the ports of switches, and not for a host's.")
    if scheduler_of(policy.scheduler).needs_wrap:
        say(f"The queue is only half of {policy.name}. The script needs its scheduler too: see testbed.wrap.")
