"""The shell's `on NODE [COMMAND]`, which runs a command or another shell on a node.

Each use starts a fresh interpreter inside the sandbox, so this module imports little.
"""

import json
import os
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from testbed.core import linux
from testbed.core.errors import suggest

_NODES = "TESTBED_NODES"
_BASH_FUNCTION = "BASH_FUNC_on%%"
_BOOT = "import sys; sys.path.insert(0, sys.argv.pop(1)); from testbed.experiments.exec.on import main; main()"
_NOT_FOUND = 127


def offer(nodes: Mapping[str, tuple[str, Mapping[str, str]]]) -> None:
    """Give `on` to every bash that this process starts. Each node has its namespace and its rank's variables."""
    helper = shlex.join([sys.executable, "-I", "-B", "-c", _BOOT, str(Path(linux.__file__).parents[2])])
    os.environ[_NODES] = json.dumps(nodes)
    os.environ[_BASH_FUNCTION] = f'() {{ {helper} "$@"; }}'


def enter(node: str, command: Sequence[str]) -> NoReturn:
    nodes = json.loads(os.environ[_NODES])
    if node not in nodes:
        sys.exit(f"usage: on NODE [COMMAND]. {suggest(node, nodes)}")
    namespace, variables = nodes[node]
    linux.join_network(namespace)
    linux.take_host_name(node)
    of_ranks = {name for _, theirs in nodes.values() for name in theirs}
    environment = {name: value for name, value in os.environ.items() if name not in of_ranks} | variables
    # Under sudo, a history file would belong to root.
    environment |= {"PS1": r"\h:\w\$ ", "HISTFILE": ""}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    command = command or ["bash", "--norc"]
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        print(f"on: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_FOUND)


def main() -> None:
    enter("".join(sys.argv[1:2]), sys.argv[2:])
