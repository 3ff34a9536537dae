"""The backend whose clock is virtual.

The emulation server runs inside a guest: a user-mode Linux kernel whose clock stands still while anything computes,
and jumps to the next timer when all is idle. Nothing that happens on the machine meanwhile can reach a result, so
guests run side by side. `backend` shares the cores among guests, `guest` starts one and watches it from outside,
and `init` is its first process.

A guest cannot wait on a pipe to the outside: while it is idle, its clock races ahead, and keeps a core busy. So it
rests between requests, stopped by SIGSTOP, and talks to its client through the files that are named here.
"""

from pathlib import Path

BOOTED = "The guest has booted."
"""On the console, this follows all that the kernel says as it starts."""
REST_CONSOLE = 1
"""Writing to the console of this number stops the guest."""
STARTED = "started"
"""The file that the guest makes as soon as it can write."""
SETTING = "setting.json"
"""The file with the caller's environment and working folder."""


def request_file(scratch: Path, number: int) -> Path:
    """Return the file of a request. It appears whole, and after the file for its answers."""
    return scratch / f"request{number}"


def answer_file(scratch: Path, number: int) -> Path:
    return scratch / f"answers{number}"
