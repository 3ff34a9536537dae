"""One guest kernel as a process of this machine: starting it, talking to its server, and ending it."""

import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import psutil

from testbed.backends import member
from testbed.backends.base import OnPackets
from testbed.backends.channel import Channel, Message, error_in, python_calling
from testbed.backends.emulation.client import Client, network_of
from testbed.backends.kernel.cache import Kernel
from testbed.backends.virtual.mailbox import BOOTED, REST_CONSOLE, SETTING, STARTED, answer_file, request_file
from testbed.backends.virtual.watch import Watch
from testbed.core.concurrency import check_interrupted
from testbed.core.errors import MachineError, RunError
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.scenario import Scenario

_POLL_S = 0.01
_START_S = 60
_READ_EARLY = ("LD_LIBRARY_PATH", "PYTHON", "LANG", "LC_", "HOME")
# The keeper is the guest's parent, and owns the scratch folder. When its pipe closes, as it does however the caller
# ends, it kills the guest's process group and removes the folder. Its first `read` awaits the folder's files.
_KEEPER = """
scratch=$1; shift
trap '' HUP INT PIPE TERM
ulimit -c 0; ulimit -S -n "$(ulimit -H -n)"
mkdir -m 700 -- "$scratch" || exit
if cd -- "$scratch" && echo && read -r _; then
    "$@" 3>&1 </dev/null >console 2>&1 &
    echo $!
    read -r _
    kill -KILL $! -$!
    wait
fi
rm -rf -- "$scratch"
"""
# The kernel's command line cannot hold every path. Until the guest mounts its own /proc it sees the machine's,
# where this is the scratch folder.
_HERE = "/proc/self/cwd"


class Guest(Client):
    """A guest kernel, which begins to boot at once. Closing it, or the death of this process, leaves nothing."""

    def __init__(
        self, kernel: Kernel, memory_bytes: int, core: int, main: str = "testbed.backends.virtual.init:main"
    ) -> None:
        """`main` is the function that the guest runs as its first process."""
        self.memory_bytes = memory_bytes
        self.network: Message | None = None
        """The network that the guest's server has built."""
        self._requests = 0
        self._heard: deque[Message] = deque()
        self._asking = ExitStack()
        with ExitStack() as cleanup:
            try:
                self._scratch = Path(tempfile.gettempdir(), f"testbed-guest-{secrets.token_hex(8)}").resolve()
                cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)  # if the keeper was killed
                memory_folder = _memory_folder(memory_bytes)
                self._kernel, self._rests = self._start(kernel, core, main, memory_folder, cleanup)
                self._watch = Watch(self._kernel, self._scratch / "console", memory_bytes, memory_folder)
            except (OSError, ValueError, psutil.Error) as error:
                raise MachineError(f"the virtual clock's kernel could not be started ({error})") from None
            cleanup.callback(self._asking.close)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def alive(self) -> bool:
        return self._watch.alive

    def wait_until_started(self) -> None:
        """Wait until the guest has mounted its files and runs Python, which is long before it has
        imported torch.
        """
        for _ in range(round(_START_S / _POLL_S)):  # counted, as a pause would run a deadline down
            if (self._scratch / STARTED).exists():
                return
            if not self.alive:
                reason = " ".join(str(self._watch.death()).split())
                break
            time.sleep(_POLL_S)
        else:
            reason = f"it was silent for {_START_S:g} s"
        raise MachineError(
            f"the virtual clock's kernel does not start here ({reason}); `testbed kernel --force` builds it anew"
        )

    def build(self, scenario: Scenario) -> None:
        if (network := network_of(scenario)) != self.network:
            super().build(scenario)
            self.network = network

    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        with self._watch.during(trial):
            return super().run(trial, on_packets)

    def send(self, kind: str, **fields: object) -> None:
        self._asking.close()
        request, answers = (file(self._scratch, self._requests) for file in (request_file, answer_file))
        self._requests += 1
        try:
            answers.touch()
            (partial := request.with_suffix(".partial")).write_text(json.dumps({"kind": kind, **fields}))
            partial.replace(request)
        except OSError as error:
            raise RunError(f"cannot write to {self._scratch}: {error.strerror}") from None
        for file in (request, answers):
            self._asking.callback(file.unlink, missing_ok=True)
        descriptor = self._asking.enter_context(answers.open("rb")).fileno()
        self._channel = Channel(descriptor, descriptor)
        self._rests.read()  # or its pipe would fill
        self._watch.hear({})
        self._wake()

    def receive(self) -> Message:
        while not self._heard:
            check_interrupted()
            alive = self.alive  # asked first, so that its last words are still read
            try:
                self._heard.extend(self._channel.read())
            except EOFError:  # nothing new has been written
                if not alive:
                    raise self._watch.death() from None
                self._watch.check()
                time.sleep(_POLL_S)
                self._wake()  # it may have gone to rest just as the request came
        message = self._heard.popleft()
        self._watch.hear(message)
        if message["kind"] == "error":
            raise self._watch.explain(error_in(message), message["member"], see_log=message["see_log"])
        return message

    def _wake(self) -> None:
        with suppress(psutil.NoSuchProcess):  # `receive` tells why
            self._kernel.resume()

    def _start(
        self, kernel: Kernel, core: int, main: str, memory_folder: Path, cleanup: ExitStack
    ) -> tuple[psutil.Process, IO[bytes]]:
        """Start the kernel. Returns its process, and the pipe through which it asks to rest."""
        settings = (
            f"mem={self.memory_bytes >> 20}M time-travel=inf-cpu {'seccomp=auto' * kernel.seccomp} "
            f"rootfstype=hostfs rootflags=/ ro uml_dir={_HERE} con=null con0=null,fd:1 "
            f"con{REST_CONSOLE}=null,fd:3 loglevel=4 init=/bin/sh -- {_HERE}/init"
        )
        keeper = cleanup.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, "testbed-keeper", self._scratch, kernel.path, *settings.split()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env={"PATH": os.defpath, "TMPDIR": str(memory_folder)},
                start_new_session=True,
            )
        )
        assert keeper.stdin is not None
        assert keeper.stdout is not None
        if not keeper.stdout.readline():
            raise OSError(f"no folder can be made in {self._scratch.parent}")
        # The kernel and its processes take turns thousands of times a second, which is quickest on one core.
        os.sched_setaffinity(keeper.pid, {core})
        python = python_calling(main, str(self._scratch), options=("-B",))
        # The interpreter and the dynamic loader read these as they start.
        early = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_READ_EARLY)]
        early += [f"{name}={value}" for name, value in member.ENVIRONMENT.items()]
        script = "\n".join(
            map(shlex.join, [["echo", BOOTED], *(["export", each] for each in early), ["exec", *python]])
        )
        (self._scratch / "init").write_bytes(os.fsencode(script))
        (self._scratch / SETTING).write_text(json.dumps({"environment": {**os.environ}, "folder": str(Path.cwd())}))
        keeper.stdin.write(b"\n")
        process = psutil.Process(int(keeper.stdout.readline()))
        cleanup.callback(_kill, process)  # if the keeper was killed
        _stop_on_data(keeper.stdout.fileno(), process.pid)
        return process, keeper.stdout


def _kill(kernel: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        kernel.kill()


def _stop_on_data(pipe: int, pid: int) -> None:
    """Have the machine's kernel stop the guest when it writes, which works even while the caller is stopped."""
    import fcntl  # Windows lacks it

    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGSTOP)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _memory_folder(memory_bytes: int) -> Path:
    """Find a folder for the guest's memory, a nameless file that must be executable. A disk will
    do, but is slow.
    """
    for folder in ("/dev/shm", tempfile.gettempdir(), "/var/tmp"):
        with suppress(OSError):
            found = os.statvfs(folder)
            usable = os.access(folder, os.W_OK) and not found.f_flag & os.ST_NOEXEC
            if usable and found.f_bavail * found.f_frsize >= memory_bytes:
                return Path(folder)
    raise OSError(f"neither /dev/shm nor $TMPDIR has room for {memory_bytes >> 20} MiB and allows execution")
