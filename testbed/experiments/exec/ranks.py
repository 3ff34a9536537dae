"""Start the command on each host, pass its output on, and end the ranks together. This is inside the sandbox."""

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from testbed.backends.channel import Channel
from testbed.backends.network import namespaces
from testbed.backends.network.build import NamespaceNode
from testbed.core import linux
from testbed.core.errors import InputError, MachineError
from testbed.experiments.exec.order import GRACE_S, Caller, Ending, Order

_TICK_MS = 25
_PIPE_BYTES = 2**20
_TAIL_BYTES = 2**13
_CULPRIT_S = 3.0
_LOST_PEER = re.compile(rb"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe")


class Ranks:
    """What they leave running goes with the sandbox."""

    def __init__(self, channel: Channel, order: Order, caller: Caller, *, through_sudo: bool) -> None:
        self._channel = channel
        self._order = order
        self._caller = caller
        self._through_sudo = through_sudo
        self._processes: list[subprocess.Popen[bytes]] = []
        self._outputs: dict[int, tuple[int, int]] = {}
        """The rank and the stream of each pipe."""
        self._tails: list[bytes] = []
        self._ended_at: dict[int, float] = {}
        self._signal: int | None = None
        self._began = time.monotonic()

    def start(self, host: str, node: NamespaceNode) -> None:
        assert self._order.command
        pipes = [os.pipe(), os.pipe()]
        for stream, (ours, theirs) in enumerate(pipes, 1):
            self._outputs[ours] = len(self._processes), stream
            if self._through_sudo:  # or it could not open /dev/stdout
                os.fchown(theirs, self._caller.user, self._caller.group)
        try:
            process = subprocess.Popen(
                self._order.command,
                env=self._order.environment | self._order.variables[host],
                stdin=subprocess.DEVNULL,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                start_new_session=True,
                preexec_fn=lambda: self._settle_on(node),
            )
        except OSError as error:
            raise InputError(
                f"cannot run {self._order.command[0]!r}: {error.strerror}. "
                "A script needs a first line such as #!/bin/sh that names an installed program"
            ) from None
        except subprocess.SubprocessError:
            raise MachineError(f"this machine refuses to start a process on {host} as the calling user") from None
        for _, theirs in pipes:
            os.close(theirs)
        self._processes.append(process)
        self._tails.append(b"")

    def wait(self, meanwhile: Callable[[], None]) -> Ending:
        while not (cause := self._cause()):
            self._listen()
            meanwhile()
        failed_rank = self._culprit() if cause == "failure" else None
        stopped = self._running()
        for number in (self._signal or signal.SIGTERM, signal.SIGKILL):
            for rank in self._running():
                with suppress(ProcessLookupError):
                    os.killpg(self._processes[rank].pid, number)
            deadline = time.monotonic() + GRACE_S
            while self._running() and (time.monotonic() < deadline or number == signal.SIGKILL):
                self._listen()
                meanwhile()
        return Ending(
            codes=[process.returncode for process in self._processes],
            stopped=stopped,
            cause=cause,
            failed_rank=failed_rank,
            run_s=max(self._ended_at.values()) - self._began,
        )

    def _settle_on(self, node: NamespaceNode) -> None:
        caller = self._caller
        linux.join_network(node.namespace)
        linux.take_host_name(node.name)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as for replayed ranks, and the calibration
        if self._through_sudo:
            linux.become(caller.user, caller.group, caller.groups)
        elif os.geteuid() != caller.user:
            namespaces.appear_as(caller.user, caller.group)

    def _cause(self) -> Literal["done", "failure", "timeout", "signal"] | None:
        now, timeout_s = time.monotonic(), self._order.timeout_s
        if self._signal:
            return "signal"
        if (rank := self._culprit()) is not None:
            # A rank closes its connections some time before it exits, so its peers may be the first to go.
            waiting = self._lost_peer(rank) and self._running() and now < self._ended_at[rank] + _CULPRIT_S
            return None if waiting else "failure"
        if not self._running():
            return "done"
        return "timeout" if timeout_s and now - self._began > timeout_s else None

    def _culprit(self) -> int | None:
        failed = [rank for rank in self._ended_at if self._processes[rank].returncode]
        return min(failed, key=lambda rank: (self._lost_peer(rank), self._ended_at[rank]), default=None)

    def _lost_peer(self, rank: int) -> bool:
        return bool(_LOST_PEER.search(self._tails[rank]))

    def _running(self) -> list[int]:
        return [rank for rank in range(len(self._processes)) if rank not in self._ended_at]

    def _listen(self) -> None:
        # In this order, a rank counts as ended only once all that it wrote has been read.
        now = time.monotonic()
        ended = {rank: now for rank in self._running() if self._processes[rank].poll() is not None}
        poll = select.poll()
        for descriptor in (self._channel.fileno(), *self._outputs):
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(0 if ended else _TICK_MS):
            if descriptor in self._outputs:
                self._pass_on(descriptor)
            else:
                for message in self._channel.read():
                    self._signal = message["number"]
        self._ended_at |= ended

    def _pass_on(self, pipe: int) -> None:
        rank, stream = self._outputs[pipe]
        if data := os.read(pipe, _PIPE_BYTES):
            self._tails[rank] = (self._tails[rank] + data)[-_TAIL_BYTES:]
            self._channel.send("output", rank=rank, stream=stream, data=data.decode("latin-1"))
        else:
            os.close(pipe)
            del self._outputs[pipe]
