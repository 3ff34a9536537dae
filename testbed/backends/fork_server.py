"""The fork server imports torch once and forks the ranks, which then share its memory."""

import functools
import gc
import importlib
import json
import os
import signal
import socket
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from testbed.backends.channel import Channel, ForkServerError
from testbed.backends.member import Member, importing, run_flow
from testbed.core import linux
from testbed.core.errors import InputError
from testbed.core.record import Record

_TORCH_BYTES, _TRAINING_BYTES = 200 * 2**20, 200 * 2**20
"""The heap that importing torch and the training code takes, as measured with a CUDA build of torch 2.14."""


class ForkServer:
    """A handle on the fork server. Make it before importing Mininet or starting a thread: ranks need neither."""

    def __init__(self, *, close: Sequence[int]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            for descriptor in (self._socket.detach(), *close):
                os.close(descriptor)
            _serve(theirs)
        theirs.close()

    def wait_until_ready(self) -> None:
        self._ask({"kind": "ping"})

    def spawn(
        self,
        main: str,
        folder: Path,
        number: int,
        arguments: dict[str, object],
        descriptor: int,
        heartbeat_s: float,
    ) -> int:
        """Start a "rank", a "trainer" or a "flow" that talks on this descriptor, and return its process id."""
        request = {"kind": "spawn", "main": main, "folder": str(folder), "number": number, "arguments": arguments}
        return self._ask({**request, "heartbeat_s": heartbeat_s}, [descriptor])

    def end(self, pid: int) -> int:
        """Kill a rank if it still runs, and return its exit code."""
        return self._ask({"kind": "end", "pid": pid})

    def _ask(self, request: dict[str, object], descriptors: Sequence[int] = ()) -> int:
        try:
            socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
            return int(self._socket.recv(64))
        except (OSError, ValueError) as error:
            raise ForkServerError("the process that starts the ranks has died") from error


def _serve(requests: socket.socket) -> NoReturn:
    try:
        linux.name_process("testbed-forker")
        linux.keep_one_heap()
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
        with importing(_TORCH_BYTES):
            from testbed.backends import rank
            from testbed.core.timeline import Timeline
            from testbed.runtime import trial
            from testbed.schedulers.base import Plan

            importlib.import_module("testbed.workloads")  # it has the plans for servers and split models

        records: list[type[Record]] = [trial.Trial, trial.RankReport, Timeline, Plan]
        for record in records:
            record.model_rebuild(force=True)  # here once, and not in every rank
            records += record.__subclasses__()
        gc.freeze()  # or each rank's collector would write to, and so copy, the shared pages
        while True:
            data, descriptors, _, _ = socket.recv_fds(requests, 2**16, 1)
            if not data:
                break
            request, answer = json.loads(data), 0
            if request["kind"] == "spawn":
                run = {"rank": rank.run, "flow": run_flow}.get(request["main"]) or _trainer()
                if (answer := os.fork()) == 0:
                    requests.close()
                    _be_member(run, request, Channel(descriptors[0], descriptors[0]))
                os.close(descriptors[0])
            elif request["kind"] == "end":
                os.kill(request["pid"], signal.SIGKILL)
                answer = os.waitstatus_to_exitcode(os.waitpid(request["pid"], 0)[1])
            requests.send(str(answer).encode())
    except Exception:  # noqa: BLE001 - it must never return into its parent's code
        traceback.print_exc()
    os._exit(1)


@functools.cache
def _trainer() -> Any:
    """Import the training code on first use, so that replay never pays for it."""
    # Asking the CUDA runtime whether there is a GPU would make it unusable after the fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with importing(_TRAINING_BYTES):
        import torch

        from testbed.backends import trainer

        for module in ("sklearn.datasets", *(() if torch.cuda.is_available() else ("torch._dynamo",))):
            importlib.import_module(module)  # every optimizer imports the second
    gc.freeze()
    return trainer.run


def _be_member(run: Any, request: dict[str, Any], channel: Channel) -> NoReturn:
    try:
        member = Member(Path(request["folder"]), request["number"], channel)
        member.start_heartbeat(request["heartbeat_s"])
        run(member, **request["arguments"])
    except Exception as error:  # noqa: BLE001 - the watchdog reports it
        text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            channel.send("error", text=text, at=time.monotonic())
            time.sleep(1)  # until the watchdog ends it, its connections stay open and so fail no peer
    os._exit(1)
