"""The `testbed` command's entry point. It imports little, so that it is ready for Ctrl-C at once."""

import gc
import io
import os
import signal
import sys
import warnings

from testbed.core.errors import TestbedError

INTERRUPTED = 130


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
    for ending in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(ending, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    sys.stdout = sys.stdout or io.StringIO()  # it was closed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    gc.set_threshold(100_000)  # simulations make many objects and few cycles

    if sys.platform == "linux" and "SUDO_UID" in os.environ:
        from testbed.cli.sudo import write_for_caller

        write_for_caller(sys.argv[1:])

    from testbed.cli.app import app
    from testbed.cli.console import say
    from testbed.core.progress import reporting
    from testbed.experiments.invocation import remember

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
