"""scripts/test-gpu: start two ranks, and end them when one fails or the time is up."""

import argparse
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from testbed.core.errors import MachineError

NEEDED = ("torch", "numpy", "pydantic", "chardet")
NOT_NEEDED = (
    "ijson", "matplotlib", "mininet", "pandas", "psutil", "pyroute2", "rich", "scapy", "scipy", "sklearn",
    "submitit", "transformers", "typer",
)  # fmt: skip
"""The package's other dependencies, which a rehearsal must do without."""
LIMIT_S = 285
SOME_FAILED = 3
"""The exit status of a rank that got through all checks, so that the other is not left waiting."""


def be_rank(number, folder, options):
    status = 1
    try:
        from tests.gpu import rank  # only now, as CUDA would not survive the fork

        status = 0 if rank.run(number, folder, options) else SOME_FAILED
    except MachineError as error:
        print(f"rank {number}: {error}", file=sys.stderr)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(status)


def main():
    parser = argparse.ArgumentParser("scripts/test-gpu", description="Check the CUDA path. Without a GPU it fails.")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU, with stand-ins for streams and NCCL")
    parser.add_argument("--loop", action="append", metavar="NAME", help="of the training loops, run only this one")
    options, deadline = parser.parse_args(), time.monotonic() + LIMIT_S
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        return f"FAILED: {sys.executable} lacks {' and '.join(missing)}. Name another interpreter in PYTHON."
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    if options.rehearse:
        sys.modules.update(dict.fromkeys(NOT_NEEDED))
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=be_rank, args=(number, Path(folder), options)) for number in range(2)]
        for each in ranks:
            each.start()
        try:
            while running := [each.sentinel for each in ranks if each.exitcode is None]:
                if any(each.exitcode not in (None, 0, SOME_FAILED) for each in ranks):
                    break
                if not multiprocessing.connection.wait(running, max(0, deadline - time.monotonic())):
                    return f"FAILED: the checks did not end within {LIMIT_S} s."
        finally:
            for each in ranks:
                each.kill()
            for each in ranks:
                each.join()
    if any(each.exitcode for each in ranks):
        return "FAILED"
    print("The rehearsal passed. It shows nothing about a GPU." if options.rehearse else "All passed on the GPU.")
    return 0


sys.exit(main())
