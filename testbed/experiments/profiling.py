"""Have a model profiled in another process, so that the caller's never imports torch or the user's code."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from testbed.backends.channel import python_calling
from testbed.backends.machine import machine_lock
from testbed.core import errors
from testbed.core.errors import RunError
from testbed.core.progress import Say
from testbed.schema.workload import ModelChoice, Profiled


def profile_model(
    choice: ModelChoice, say: Say, *, steps: int = 10, threads: int = 1, workers: int = 1
) -> Profiled:
    """Time a model's layers. With several `workers` on CPUs, as many copies as would compute at once run too."""
    side_by_side = sys.platform == "linux" and choice.device == "cpu" and threads == 1
    copies = min(workers, len(os.sched_getaffinity(0))) if side_by_side else 1
    with tempfile.TemporaryDirectory() as scratch, machine_lock(say) if sys.platform == "linux" else nullcontext():
        say(f"Profiling {choice.name} on the {'GPU' if choice.device == 'cuda' else 'CPU'}.")
        order, answer = Path(scratch, "order.json"), Path(scratch, "answer.json")
        request = {"model": choice.model_dump(), "steps": steps, "threads": threads, "copies": copies}
        order.write_text(json.dumps(request))
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        command = python_calling("testbed.runtime.training.profiler:main", str(order), str(answer))
        # What the user's code prints must not mix with a result on standard output. Ctrl-C is for this process.
        status = subprocess.call(
            command, stdin=subprocess.DEVNULL, stdout=2, env={**os.environ, **limits}, start_new_session=True
        )
        if not answer.exists():
            raise RunError(f"profiling {choice.name} ended with status {status}, perhaps for lack of memory")
        found = json.loads(answer.read_text())
    if "error" in found:
        raise getattr(errors, found["error"]["type"])(found["error"]["text"])
    return Profiled.model_validate(found["profiled"])
