"""The `testbed` command's entry point. It imports little, so that it is ready for Ctrl-C at once."""

import gc
import io
import os
import signal
import sys
import warnings
from contextlib import suppress

from testbed.core.errors import TestbedError

INTERRUPTED = 130
_FOR_THE_MACHINE = {"shape"}
"""The commands whose files belong to the machine, and so stay root's under sudo."""


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        # Python takes a KeyboardInterrupt that left any `exec` for unhandled, whoever caught it, and dies of
        # SIGINT. Another `exec` makes it forget.
        exec("pass")


def _run() -> None:
    if sys.argv[1:2] != ["wrap"]:  # which becomes the user's script, and must hand on what it has inherited
        _take_signals()
        if sys.platform == "linux" and "SUDO_UID" in os.environ:
            _write_for_caller()
    sys.stdout = sys.stdout or io.StringIO()  # it was closed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    gc.set_threshold(100_000)  # simulations make many objects and few cycles

    from testbed.cli.app import app
    from testbed.core.progress import reporting
    from testbed.experiments.lifecycle import remember
    from testbed.report.terminal import say

    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    remember(sys.argv[1:])
    try:
        with reporting(say):
            app(prog_name="testbed")
    except TestbedError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        say(f"error: {error}")
        os._exit(1)  # a normal exit would try again to write what the failed output still holds


def _take_signals() -> None:
    for ending in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(ending, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _write_for_caller() -> None:
    """Under sudo, let each file belong to the caller from its first byte, so also if the run is killed."""
    import pwd
    from pathlib import Path

    from testbed.core import linux

    user, group = (os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID"))
    if os.geteuid() != 0 or not (user.isdecimal() and group.isdecimal()) or int(user) == 0:
        return
    # Root's bytecode must not land in the caller's installation, nor the caller's in root's.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if _FOR_THE_MACHINE.intersection(sys.argv[1:2]):
        return
    with suppress(KeyError):  # the cache of fonts would be the caller's, in root's home
        if (home := Path(pwd.getpwuid(int(user)).pw_dir)).is_dir():
            os.environ.setdefault("MPLCONFIGDIR", str(home / ".cache" / "matplotlib"))
    with suppress(PermissionError):  # a container's root may lack the right
        linux.create_files_as(int(user), int(group))
