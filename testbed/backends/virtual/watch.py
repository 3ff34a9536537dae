"""Notice from outside when a guest goes wrong, and name the cause.

A process that spins stops the guest's clock, and with it the watchdog inside. So the limits here count the
processor time that the guest has used, which neither a busy machine nor a pause can run down. Each of the guest's
processes is a child of its kernel on this machine.
"""

import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from testbed.backends.member import Stage
from testbed.backends.trial import Trial
from testbed.backends.virtual.mailbox import BOOTED
from testbed.errors import RunError, TestbedError
from testbed.spec.units import format_size

SPIN_S = 5.0
"""A member that has the guest to itself for this long, beyond what its work explains, spins."""
_ALONE = 0.98
_FILLED_BYTES_PER_S = 30e6
_STEPS_AT_ONCE = 10
_LOADING_A_MODEL_S = 120.0
_STANDSTILL_S = 20.0
_SERVER_S = 600.0
_NAMING_S = 3.0
_PERIOD_S = 0.5
# What the kernel prints is the only sign of these. The first that is found is the cause.
_CAUSES = {
    r"out of memory on the host side|Error flushing stub syscalls|stub syscall.*-12": (
        "the guest kernel ran out of memory mappings on this machine. Use more --thin or --clock real, or raise "
        "vm.max_map_count"
    ),
    r"mount likely just ran out of space": "there is no room for the guest's memory. Free /dev/shm or $TMPDIR",
    r"Out of memory|deadlocked on memory": (
        "the guest ran out of its {memory} of memory. Use more --thin, a smaller model, or --clock real"
    ),
}


class Watch:
    def __init__(self, kernel: psutil.Process, console: Path, memory_bytes: int) -> None:
        self._kernel = kernel
        self._console = console
        self._memory_bytes = memory_bytes
        self._trial: Trial | None = None
        self._standing: set[psutil.Process] = set()
        self._awaited: Stage | None = None
        self._looked_at = 0.0
        self._used_s: dict[psutil.Process, float] = {}
        self._silent_s = self._alone_s = 0.0
        self._leader: psutil.Process | None = None
        self._spun_s: float | None = None

    @property
    def alive(self) -> bool:
        try:
            return self._kernel.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    @contextmanager
    def during(self, trial: Trial) -> Iterator[None]:
        """The processes that appear meanwhile are the trial's members."""
        self._used_s = self._times()
        self._trial, self._standing, self._awaited = trial, set(self._used_s), "ready"
        try:
            yield
        finally:
            self._trial = None

    def hear(self, awaited: Stage | None) -> None:
        """The server has spoken, so the clock moves."""
        self._awaited = awaited or self._awaited
        self._silent_s = 0.0

    def check(self) -> None:
        """End a member that spins, so that the watchdog inside names it. Raises RunError if that does not help."""
        if time.monotonic() - self._looked_at < _PERIOD_S:
            return
        before, self._used_s, self._looked_at = self._used_s, self._times(), time.monotonic()
        spent = {process: used_s - before.get(process, 0.0) for process, used_s in self._used_s.items()}
        total_s = sum(spent.values())
        self._silent_s += total_s
        spent.pop(self._kernel, None)
        if not total_s or not spent:
            return
        leader = max(spent, key=spent.__getitem__)
        alone = leader == self._leader and spent[leader] >= _ALONE * sum(spent.values())
        self._leader, self._alone_s = leader, self._alone_s + total_s if alone else 0.0
        if self._spun_s is not None:
            if self._silent_s > _NAMING_S:
                raise RunError(_spinning("a process in the guest", self._spun_s))
        elif self._trial and leader not in self._standing:
            patience_s = self._patience_s(self._trial)
            # Members that spin in turns are never alone, but the clock stands still all the same.
            if self._alone_s > patience_s or self._silent_s > patience_s + _STANDSTILL_S + 10 * self._trial.work_s:
                self._spun_s, self._silent_s = max(self._alone_s, self._silent_s), 0.0
                with suppress(psutil.NoSuchProcess):
                    leader.send_signal(signal.SIGILL)  # the kernel passes this one on to its process
        elif self._silent_s > _SERVER_S:
            raise RunError(_spinning("the guest's server", self._silent_s))

    def explain(self, error: TestbedError, member: str | None, *, see_log: bool) -> TestbedError:
        """Add what only the outside knows to an error of the server's."""
        if self._spun_s is not None:
            return RunError(_spinning(member or "a process in the guest", self._spun_s))
        if cause := self._cause() or (see_log and self._last_words()):
            return type(error)(f"{error}: {cause}")
        return error

    def death(self) -> RunError:
        if cause := self._cause():
            return RunError(cause)
        console = self._read_console()
        if panic := re.search(r"Kernel panic - not syncing: (.*)", console):
            before = _last_lines(console[: panic.start()])
            return RunError(f"the guest kernel panicked: {panic[1].strip()}\n{before}".strip())
        return RunError(f"the guest kernel ended unexpectedly: {self._last_words() or 'it was killed'}")

    def _patience_s(self, trial: Trial) -> float:
        """How long one member may rightly work alone in the present stage."""
        patience_s = SPIN_S
        for job in trial.jobs:
            if job.training:
                step_s = sum(bucket.forward_s + bucket.backward_s for bucket in job.plan.buckets)
                patience_s += _STEPS_AT_ONCE * step_s
                patience_s += _LOADING_A_MODEL_S * (self._awaited in ("ready", "reported"))
            size_bytes = len(job.plan.buffers) * sum(bucket.bytes for bucket in job.plan.buckets)
            patience_s += size_bytes / trial.scaling.thin / _FILLED_BYTES_PER_S
        return patience_s

    def _times(self) -> dict[psutil.Process, float]:
        times = {}
        with suppress(psutil.NoSuchProcess):
            for process in (self._kernel, *self._kernel.children()):
                with suppress(psutil.NoSuchProcess):
                    times[process] = sum(process.cpu_times()[:2])
        return times

    def _cause(self) -> str | None:
        console = self._read_console()
        found = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, console))
        return next((cause.format(memory=format_size(self._memory_bytes)) for cause in found), None)

    def _last_words(self) -> str:
        return _last_lines(self._read_console())

    def _read_console(self) -> str:
        return self._console.read_text(errors="replace") if self._console.exists() else ""


def _spinning(who: str, seconds: float) -> str:
    return (
        f"{who} spins: it computed for {seconds:.0f} s without waiting, which stops the virtual clock. "
        "If it has to, use --clock real"
    )


def _last_lines(text: str) -> str:
    """What the kernel says as it boots is left out."""
    return "\n".join(text.rpartition(BOOTED)[2].strip().splitlines()[-8:])
