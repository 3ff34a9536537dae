"""The `testbed` command in this process, and the store of recorded values."""

import contextvars
import gc
import io
import json
import os
import runpy
import shlex
import signal
import sys
import warnings
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
RECORDED = HERE / "recorded"
RECORDING = os.environ.get("RECORD_PINS") == "1"


def run(command, folder=HERE / "inputs"):
    """The exit status and output of `python -m testbed` in the folder, with its process-wide settings undone."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(chdir(folder))
        stack.enter_context(mock.patch.object(sys, "argv", ["testbed", *shlex.split(command)]))
        output = stack.enter_context(redirect_stdout(io.StringIO()))
        try:
            contextvars.copy_context().run(runpy.run_module, "testbed", run_name="__main__")
        except SystemExit as ending:
            return ending.code or 0, output.getvalue()
        return 0, output.getvalue()


def run_json(command):
    status, output = run(f"{command} --json")
    assert status == 0, f"testbed {command}"
    return json.loads(output)


def recorded(name):
    path = RECORDED / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def pinned(name, key, observed):
    """The value recorded under this key. While recording, the observed one replaces it first."""
    if RECORDING:
        text = json.dumps(recorded(name) | {key: observed}, indent=1, sort_keys=True)
        (RECORDED / f"{name}.json").write_text(f"{text}\n")
    return recorded(name)[key]
