"""The folder in which a build happens, and the programs that it runs there.

One build at a time has the workshop. No program outlives the build, however that ends, and the files of a build
that was killed go when the workshop is next opened or tidied.
"""

import fcntl
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from testbed.errors import MachineError
from testbed.kernel import cache

# The watcher shares the program's process group, and kills that once its standard input closes, which it does
# even when the build is killed with SIGKILL.
_WATCHED = 'ulimit -c 0; exec 3<&0; ( (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & ); exec "$@" </dev/null 3<&-'
_FOR_OTHER_BUILDS = re.compile(r"KBUILD_|KCONFIG_|MAKE|GNUMAKE|MFLAGS|CROSS_COMPILE|LLVM|SUBARCH|TAR_OPTIONS")
_COMPLAINT = re.compile(r"\berror\b|^E: |\*\*\* \w|^tar: ", re.IGNORECASE)
_ELSEWHERE = "testbed-kernel-"


class Step(NamedTuple):
    """What the build is doing, and how much of that is done, from 0 to 1, where that is known."""

    name: str
    done: float | None = None


Progress = Callable[[Step], None]


@dataclass(frozen=True)
class Workshop:
    folder: Path
    log: TextIO
    progress: Progress

    def run(
        self,
        command: Sequence[str | Path],
        *,
        each_line: Callable[[str], None] | None = None,
        check: bool = True,
        timeout_s: float | None = None,
    ) -> list[str]:
        """Run a program in the folder, log its output, and return the lines of that."""
        words = [str(word) for word in command]
        print(f"$ {shlex.join(words)}", file=self.log)
        environment = {name: value for name, value in os.environ.items() if not _FOR_OTHER_BUILDS.match(name)}
        lines = []
        with subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *words],
            cwd=self.folder,
            env=environment | {"LC_ALL": "C", "TMPDIR": str(self.folder), "XZ_OPT": "-T0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            assert process.stdout
            alarm = threading.Timer(timeout_s or threading.TIMEOUT_MAX, _end, [process.pid])
            alarm.daemon = True
            try:
                alarm.start()
                for line in process.stdout:
                    self.log.write(line)
                    lines.append(line.strip())
                    if each_line:
                        each_line(lines[-1])
                process.wait()
            finally:
                alarm.cancel()
                _end(process.pid)
        if check and process.returncode != 0:
            raise MachineError(f"{words[0]} failed: {complaint(lines) or f'status {process.returncode}'}")
        return lines


def complaint(lines: Sequence[str]) -> str:
    """The line of a program's output that most likely tells a reader what went wrong."""
    likeliest = next(filter(_COMPLAINT.search, lines), None) or next(filter(None, reversed(lines)), "")
    return likeliest[:200].rstrip(".")


@contextmanager
def locked(progress: Progress) -> Iterator[None]:
    """Wait for any other build, and remove what a killed one left."""
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        lock = (cache.folder() / "lock").open("a")
    except OSError as error:
        raise MachineError(
            f"cannot keep the kernel in {cache.folder()}: {error.strerror}. Name another folder in TESTBED_CACHE"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(Step("Waiting for another build of the kernel"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        _remove_work()
        yield


@contextmanager
def opened(progress: Progress) -> Iterator[Workshop]:
    """The caller holds the lock."""
    place = cache.work()
    try:
        if re.fullmatch(r"[\w/.@+-]+", str(place.resolve())):
            place.mkdir(exist_ok=True)
        else:  # Linux's makefiles cannot work under a name with a space, a colon or the like
            place.symlink_to(tempfile.mkdtemp(prefix=_ELSEWHERE, dir="/var/tmp"))
        with cache.build_log().open("w", encoding="utf-8", errors="replace", buffering=1) as log:
            yield Workshop(Path(tempfile.mkdtemp(dir=place.resolve())), log, progress)
    finally:
        _remove_work()


def tidy() -> None:
    """Remove what a killed build left, without waiting for one that is under way."""
    with suppress(OSError), (cache.folder() / "lock").open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove_work()


def _remove_work() -> None:
    place = cache.work()
    if not place.is_symlink():
        shutil.rmtree(place, ignore_errors=True)
        return
    if place.readlink().name.startswith(_ELSEWHERE):
        shutil.rmtree(place.readlink(), ignore_errors=True)
    place.unlink()


def _end(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
