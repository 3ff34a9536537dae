"""testbed doctor"""

import json
from typing import Annotated

import typer

from testbed.cli.console import say, show
from testbed.core.errors import MachineError


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False) -> None:
    """Try each feature that the emulation needs, and name the remedy for any that is missing."""
    from testbed.experiments.doctor import examine  # the other commands should not wait for these imports

    checks = []
    for check in examine(say):
        checks.append(check)
        if not as_json:
            detail = f": {check.detail}" if check.detail else ""
            show(f"{check.name}{detail}", bullet="ok    " if check.ok else "FAIL  " if check.required else "lacks ")
            if check.remedy:
                show(check.remedy, bullet=" " * 6)
    fit = all(check.ok for check in checks if check.required)
    if as_json:
        print(json.dumps({"ok": fit, "checks": [check._asdict() for check in checks]}, indent=1))
    if not fit:
        raise MachineError("this machine cannot run the emulation as it is")
