"""One guest kernel as a process of this machine. `Guest` starts it, talks to its server, and ends it.

Its `Watch` notices from outside when it goes wrong, and names the cause. A process that spins stops the guest's
clock, and with it the watchdog inside. So the watch's limits count the processor time that the guest has used,
which neither a busy machine nor a pause can run down. Each of the guest's processes is a child of its kernel on
this machine.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from testbed.backends.base import Client, OnPackets, network_of
from testbed.backends.channel import Channel, Message, error_in, python_calling
from testbed.backends.kernel.cache import Kernel
from testbed.backends.member import ENVIRONMENT, Stage
from testbed.backends.virtual import BOOTED, REST_CONSOLE, SETTING, STARTED, answer_file, request_file
from testbed.core.concurrency import check_interrupted
from testbed.core.errors import MachineError, RunError, TestbedError
from testbed.core.text import write_whole
from testbed.core.units import format_size
from testbed.runtime.trial import Trial, TrialJob, TrialReport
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
        """Wait until the guest has mounted its files and runs Python, which is long before it has torch."""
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
            write_whole(request, json.dumps({"kind": kind, **fields}).encode())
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
        early += [f"{name}={value}" for name, value in ENVIRONMENT.items()]
        commands = [["echo", BOOTED], *(["export", each] for each in early), ["exec", *python]]
        (self._scratch / "init").write_bytes(os.fsencode("\n".join(map(shlex.join, commands))))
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
    """Find a folder for the guest's memory, a nameless file that must be executable. A disk will do, slowly."""
    for folder in ("/dev/shm", tempfile.gettempdir(), "/var/tmp"):
        with suppress(OSError):
            found = os.statvfs(folder)
            usable = os.access(folder, os.W_OK) and not found.f_flag & os.ST_NOEXEC
            if usable and found.f_bavail * found.f_frsize >= memory_bytes:
                return Path(folder)
    raise OSError(f"neither /dev/shm nor $TMPDIR has room for {memory_bytes >> 20} MiB and allows execution")


SPIN_S = 5.0
"""A member that has the guest to itself for this long, beyond what its work explains, spins."""
_ALONE = 0.9
_FILLED_BYTES_PER_S = 30e6
_STEPS_AT_ONCE = 10
_WORK_MARGIN = 10
_SERVER_S = 600.0
_NAMING_S = 3.0
_PERIOD_S = 0.5
_STUCK_LOOKS = 4
_KILLED = "a process of the guest was killed from outside, as happens when this machine runs out of memory"
_LOST_PROCESS = "failed to wait for stub, pid = -1"
_NO_MAPPINGS = (
    "a process in the guest {} out of memory mappings on this machine. Use more --thin, a smaller model or "
    "--clock real, or raise vm.max_map_count"
)
# What the kernel prints is the only sign of these. The first that is found is the cause.
_CAUSES = {
    r"UML ran out of memory on the host side": _NO_MAPPINGS.format("ran"),
    r"mount likely just ran out of space": "there is no room for the guest's memory. Free /dev/shm or $TMPDIR",
    r"Out of memory: Killed process|System is deadlocked on memory": (
        "the guest ran out of its {memory} of memory. Use more --thin, a smaller model, or --clock real"
    ),
    _LOST_PROCESS: _KILLED,
}


class Watch:
    """The watch over one guest, from the machine's side."""

    def __init__(self, kernel: psutil.Process, console: Path, memory_bytes: int, memory_folder: Path) -> None:
        self._kernel = kernel
        self._console = console
        self._memory_bytes = memory_bytes
        self._folders = console.parent.parent, memory_folder
        self._trial: Trial | None = None
        self._standing: set[psutil.Process] = set()
        self._awaited: Stage = "ready"
        self._looked_at, self._stuck_looks = 0.0, 0
        self._used_s: dict[psutil.Process, float] = {}
        self._idle_s = 0.0
        # The processor time used since the clock last jumped ahead: by members, by the leader alone, by the server.
        self._members_s = self._alone_s = self._server_s = 0.0
        self._leader: psutil.Process | None = None
        self._spun_s: float | None = None
        self._mappings, self._most_mappings = 0, int(Path("/proc/sys/vm/max_map_count").read_text())

    @property
    def alive(self) -> bool:
        try:
            return self._kernel.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    @contextmanager
    def during(self, trial: Trial) -> Iterator[None]:
        """Watch a trial. The processes that appear during it are its members."""
        self._used_s, self._mappings = self._times(), 0
        self._trial, self._standing, self._awaited = trial, set(self._used_s), "ready"
        try:
            yield
        finally:
            self._trial = None

    def hear(self, message: Message) -> None:
        """Note a message to or from the server. A pulse proves little, as reading the clock moves it a little."""
        awaited, idle_s = message.get("awaited", self._awaited), message.get("idle_s", self._idle_s)
        if message.get("kind") != "pulse" or awaited != self._awaited or idle_s > self._idle_s:
            self._members_s = self._alone_s = self._server_s = 0.0
        self._awaited, self._idle_s = awaited, idle_s

    def check(self) -> None:
        """End a member that spins, so that the watchdog inside names it. Raises RunError if that does not help."""
        if time.monotonic() - self._looked_at < _PERIOD_S:
            return
        before, self._used_s, self._looked_at = self._used_s, self._times(), time.monotonic()
        spent = {process: used_s - before.get(process, 0.0) for process, used_s in self._used_s.items()}
        total_s = sum(spent.values())
        # The guest may also run on without the process, as when Mininet awaits the prompt of a killed shell.
        stuck = _LOST_PROCESS in self._read_console() or (not total_s and self._waits_for_the_dead())
        self._stuck_looks = self._stuck_looks + 1 if stuck else 0
        if self._stuck_looks >= _STUCK_LOOKS:
            raise RunError(_KILLED)
        spent.pop(self._kernel, None)
        leader = max(spent, key=spent.__getitem__, default=None)
        self._mappings = max(self._mappings, _mappings_of(leader) if leader else 0)
        if self._mappings >= self._most_mappings:  # in seccomp mode the kernel overlooks it, and tries for ever
            raise RunError(_NO_MAPPINGS.format("ran"))
        if not (self._trial and leader and spent[leader]) or leader in self._standing:
            self._server_s += total_s
            if self._server_s > _SERVER_S:
                raise RunError(_spinning("the guest's server", self._server_s))
            return
        alone = leader == self._leader and spent[leader] >= _ALONE * sum(spent.values())
        self._leader, self._alone_s = leader, self._alone_s + total_s if alone else 0.0
        self._members_s += total_s
        if self._spun_s is not None:
            if self._members_s > _NAMING_S:
                raise RunError(_spinning("more than one rank", self._spun_s))
        elif self._spins(self._trial):
            self._spun_s, self._members_s = self._members_s, 0.0
            with suppress(psutil.NoSuchProcess):
                leader.send_signal(signal.SIGILL)  # the kernel passes this one on to its process

    def explain(self, error: TestbedError, member: str | None, *, see_log: bool) -> TestbedError:
        """Add what only the outside knows to an error of the server's."""
        if cause := self._cause() or (see_log and _last_lines(self._read_console())):
            return type(error)(f"{error}: {cause}")
        if self._spun_s is not None:
            return RunError(_spinning(member or "a process in the guest", self._spun_s))
        return error

    def death(self) -> RunError:
        if cause := self._cause():
            return RunError(cause)
        console = self._read_console()
        if panic := re.search(r"Kernel panic - not syncing: (.*)", console):
            before = _last_lines(console[: panic.start()])
            return RunError(f"the guest kernel panicked: {panic[1].strip()}\n{before}".strip())
        return RunError(f"the guest kernel ended unexpectedly: {_last_lines(console) or 'it was killed'}")

    def _waits_for_the_dead(self) -> bool:
        """In seccomp mode, the kernel can miss the death of the process that it is running, and sleep for ever.

        A process that died at its birth leaves no zombie. The kernel's futex then tells this from a slow file.
        """
        try:
            states = {process.status() for process in self._used_s}
            if states == {psutil.STATUS_SLEEPING}:
                return "futex" in Path(f"/proc/{self._kernel.pid}/wchan").read_text()
        except (psutil.NoSuchProcess, OSError):
            return False
        return states == {psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE}

    def _spins(self, trial: Trial) -> bool:
        """Tell whether the members spin. If they spin in turns none is ever alone, but the clock still stands."""
        work_s = [self._work_s(job, trial) for job in trial.jobs for _ in job.hosts]
        together_s = sum(work_s) + _WORK_MARGIN * trial.work_s
        return self._alone_s > SPIN_S + max(work_s, default=0) or self._members_s > SPIN_S + together_s

    def _work_s(self, job: TrialJob, trial: Trial) -> float:
        """Return how long one of the job's ranks may rightly work without waiting, in the present stage."""
        size_bytes = len(job.plan.buffers) * sum(bucket.bytes for bucket in job.plan.buckets)
        share_bytes = trial.memory_bytes / sum(len(each.hosts) for each in trial.jobs)
        work_s = max(size_bytes / trial.scaling.thin, share_bytes) / _FILLED_BYTES_PER_S
        return work_s + _STEPS_AT_ONCE * job.step_s + job.users_code_s.get(self._awaited, 0.0)

    def _times(self) -> dict[psutil.Process, float]:
        times = {}
        with suppress(psutil.NoSuchProcess):
            for process in (self._kernel, *self._kernel.children()):
                with suppress(psutil.NoSuchProcess):
                    times[process] = sum(process.cpu_times()[:2])
        return times

    def _cause(self) -> str | None:
        for folder in self._folders:
            with suppress(OSError):
                if not shutil.disk_usage(folder).free:  # then the console may be cut off too
                    return f"the guest cannot write to {folder}: No space left on device"
        console = self._read_console()
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, console):
                return cause.format(memory=format_size(self._memory_bytes))
        if self._mappings > self._most_mappings / 2 and "segfault at" in console:  # between two looks
            return _NO_MAPPINGS.format("may have run")
        return None

    def _read_console(self) -> str:
        return self._console.read_text(errors="replace") if self._console.exists() else ""


def _mappings_of(process: psutil.Process) -> int:
    """Count a process's mappings. Each run of adjacent pages in a guest's process is one mapping on the machine."""
    try:
        return Path(f"/proc/{process.pid}/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


def _spinning(who: str, seconds: float) -> str:
    return (
        f"{who} spins: it computed for {seconds:.0f} s without waiting, which stops the virtual clock. "
        "If it has to, use --clock real"
    )


def _last_lines(text: str) -> str:
    """Return the console's last lines, without what the kernel says as it boots."""
    return "\n".join(text.rpartition(BOOTED)[2].strip().splitlines()[-8:])
