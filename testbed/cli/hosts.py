"""testbed hosts"""

import sys
from dataclasses import dataclass
from typing import Annotated

from typer import Option

import testbed
from testbed.cli import render
from testbed.cli.compare import conclude, show_stored
from testbed.cli.console import say
from testbed.cli.options import Arguments, flag, with_arguments


@dataclass(frozen=True, kw_only=True)
class HostsArguments(Arguments):
    workers: Annotated[int | None, flag("--workers", "N", "As many as torchrun started, less the servers.")] = None
    rate: Annotated[
        str | None, flag("--rate", "RATE", "What a host's link carries, or with --shape its limit.")
    ] = None
    interface: Annotated[
        str | None, flag("--interface", "NAME", "Leads to the other hosts ($GLOO_SOCKET_IFNAME).")
    ] = None
    shape: Annotated[bool, Option("--shape", help="Put each policy's queue on it, as root, during the run.")] = (
        False
    )
    clock: Annotated[str | None, Option("--clock", hidden=True)] = None
    force: Annotated[bool, Option("--force", help="Even over a foreign qdisc, or on the default route.")] = False


@with_arguments
def hosts(arguments: HostsArguments) -> None:
    """Compare the policies on real hosts, with nothing emulated.

    Start it on each: torchrun --nnodes N --node-rank R --master-addr FIRST_HOST -m testbed hosts ...
    Rank 0 reads the scenario and stores the result.
    """
    if sys.platform != "linux":
        raise testbed.MachineError("the ranks need Linux")
    if arguments.force and not arguments.shape:
        raise testbed.InputError("--force is for --shape, without which no interface is changed")
    from testbed.experiments.hosts import take_part

    try:
        result = take_part(
            arguments.scenario,
            {name: getattr(arguments, name, None) for name in testbed.Options.__annotations__},
            interface=arguments.interface,
            shape=arguments.shape,
            force=arguments.force,
            out=arguments.out,
            say=say,
            introduce=lambda scenario: say("\n".join(render.headline(scenario))),
        )
    except testbed.RunError as error:
        if error.result:
            show_stored(error.result, arguments)
        raise
    if result:
        try:
            say(f"Report: {testbed.write_report(result.folder)}")
        except testbed.TestbedError as error:
            say(f"The result is stored, but its report is not: {error}")
        conclude(result, arguments)
