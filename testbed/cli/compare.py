"""testbed compare"""

import typer

import testbed
from testbed.analysis.store import to_json
from testbed.cli import render
from testbed.cli.console import say
from testbed.cli.options import UNTRUSTED, Arguments, with_arguments


@with_arguments
def compare(arguments: Arguments) -> None:
    """Measure the policies over emulated links, and give a verdict."""
    scenario = arguments.resolve()
    for line in render.headline(scenario):
        say(line)
    try:
        result = testbed.compare(scenario, out=arguments.out, progress=say)
    except testbed.RunError as error:
        if error.result:
            show_stored(error.result, arguments)
        raise
    conclude(result, arguments)


def conclude(result: testbed.Result, arguments: Arguments) -> None:
    show_stored(result, arguments)
    if arguments.strict and not all(policy.trusted for policy in result.policies):
        raise typer.Exit(UNTRUSTED)


def show_stored(result: testbed.Result, arguments: Arguments) -> None:
    if arguments.json:
        print(to_json(result))
        say(f"Stored in {result.folder}")
    else:
        render.show_result(result)
