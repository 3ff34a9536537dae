"""testbed kernel"""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from testbed.backends.kernel.cache import check_machine, folder
from testbed.cli.console import say, show

if TYPE_CHECKING:
    from testbed.backends.kernel.workshop import Progress, Step


def kernel(
    source: Annotated[
        Path | None,
        typer.Option(metavar="TARBALL|FOLDER", help="Linux's source. [default: the distribution's signed package]"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Build it again, although it is there.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Build the kernel of the virtual clock, once and without root, into your cache."""
    check_machine()
    from testbed.backends.kernel.build import build  # other systems lack what this imports

    _leave_sudo()
    built = build(source, force=force, progress=_progress())
    if as_json:
        print(json.dumps({"path": str(built.path), "release": built.release, "seccomp": built.seccomp}, indent=1))
    else:
        mode = "seccomp" if built.seccomp else "only the slower ptrace"
        show(f"The virtual clock runs on Linux {built.release}, which has {mode} mode: {built.path}")


def _leave_sudo() -> None:
    """The compilers' files must be the caller's too, or the caller could not remove what a killed build left."""
    from testbed.core import linux

    user, group = (os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID"))
    if os.geteuid() == 0 and user.isdecimal() and group.isdecimal() and int(user) != 0:
        os.environ["TESTBED_CACHE"] = str(folder().parent)
        groups = os.getgrouplist(os.environ.get("SUDO_USER", ""), int(group))
        linux.become(int(user), int(group), groups)


def _progress() -> "Progress":
    """A terminal gets one line for each step, which is rewritten. A log gets a line for each tenth."""
    terminal = bool(sys.stderr and sys.stderr.isatty())
    shown: tuple[str, int] | None = None

    def report(step: "Step") -> None:
        nonlocal shown
        percent = 0 if step.done is None else int(step.done * 100)
        now = step.name, percent if terminal else percent // 10 * 10
        if now != shown:
            if terminal and shown and shown[0] == step.name:
                print("\x1b[A\x1b[K", end="", file=sys.stderr, flush=True)
            say(f"{step.name}." if step.done is None else f"{step.name}: {now[1]}%")
            shown = now

    return report
