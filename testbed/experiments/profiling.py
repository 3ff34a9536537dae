"""Have a model or a script profiled in other processes, so that the caller's imports neither torch nor it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from testbed.backends.channel import python_calling
from testbed.backends.machine import machine_lock
from testbed.core import errors
from testbed.core.errors import InputError, RunError
from testbed.core.progress import Say
from testbed.runtime.script.launch import Order, check_script
from testbed.schema.workload import ModelChoice, Profiled, Workload

_POLL_S = 0.05


def profile_model(
    choice: ModelChoice, say: Say, *, steps: int = 10, threads: int = 1, workers: int = 1
) -> Profiled:
    """Time a model's layers. With several `workers` on CPUs, as many copies as would compute at once run too."""
    side_by_side = sys.platform == "linux" and choice.device == "cpu" and threads == 1
    copies = min(workers, len(os.sched_getaffinity(0))) if side_by_side else 1
    with _scratch_alone(say) as scratch:
        say(f"Profiling {choice.name} on the {'GPU' if choice.device == 'cuda' else 'CPU'}.")
        if choice.device == "cuda":
            say("--device cuda has never run on a GPU. Check it with scripts/test-gpu before you rely on it.")
        order, answer = Path(scratch, "order.json"), Path(scratch, "answer.json")
        request = {"model": choice.model_dump(), "steps": steps, "threads": threads, "copies": copies}
        order.write_text(json.dumps(request))
        limits = _thread_limits(threads)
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


def profile_script(command: Sequence[str], say: Say, *, steps: int, threads: int, workers: int) -> Workload:
    """Start a script with its arguments as torchrun would, time the model that it trains, and end it."""
    check_script(script := command[0])
    name = os.fsencode(Path(script).name).decode(errors="replace")
    with _scratch_alone(say) as scratch, ExitStack() as cleanup:
        say(f"Profiling {name}, which is ended after its timed steps.")
        answer = Path(scratch, "answer.json")
        shared = Order("tracing", {"name": name, "steps": steps}, str(answer)).environment()
        shared |= _thread_limits(threads) | _torchrun_variables(workers)
        ranks = []
        for rank in range(workers):
            process = subprocess.Popen(
                [sys.executable, "-u", "--", *command],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
                start_new_session=True,
            )
            cleanup.callback(_kill, process)
            ranks.append(process)
        while not answer.exists() and ranks[0].poll() is None and not any(each.poll() for each in ranks):
            time.sleep(_POLL_S)
        if status := next(filter(None, (each.poll() for each in ranks)), 0):
            raise RunError(f"{name} ended with status {status} before it had been profiled")
        if not answer.exists():
            raise InputError(f"{name} trained no model: it ended without a step of a torch.optim.Optimizer")
        found = json.loads(answer.read_text())
    if "error" in found:
        raise InputError(f"cannot profile {name}: {found['error']}")
    for note in found["notes"]:
        warnings.warn(note, stacklevel=1)
    return Workload.model_validate(found["workload"])


@contextmanager
def _scratch_alone(say: Say) -> Iterator[str]:
    """A scratch folder, for as long as no emulation on the real clock shares the machine."""
    with tempfile.TemporaryDirectory() as scratch, machine_lock(say) if sys.platform == "linux" else nullcontext():
        yield scratch


def _thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _torchrun_variables(workers: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(workers)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "profile",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def _kill(rank: "subprocess.Popen[bytes]") -> None:
    """End a rank and what it has started. SIGTERM would let a script save its barely trained model."""
    if rank.poll() is None:
        for process in [own := psutil.Process(rank.pid), *own.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    rank.wait()
