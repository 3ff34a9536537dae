"""The first process of a guest. It makes the guest a usable machine, and then is its emulation server."""

import itertools
import json
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from testbed.backends.channel import Channel, Message, reported_on
from testbed.backends.virtual import REST_CONSOLE, SETTING, STARTED, answer_file, request_file
from testbed.core import linux

_SCRATCH = Path("/dev/scratch")
_MOST_FILES = 2**20
_SETTLE_S = 0.5
"""This much time passes only once all other processes have done their work, such as importing torch."""
# These are the guest's own. Its memory is that of all emulated hosts, and one host's limits would soon bind.
_SYSCTLS = {
    "fs/file-max": 2**22,
    "kernel/sched_rt_runtime_us": -1,
    "kernel/threads-max": 2**17,
    "net/core/netdev_max_backlog": 2**16,
    "net/ipv4/tcp_mem": "16777216 16777216 16777216",
    "vm/overcommit_memory": 1,
}


def main(scratch: str) -> None:
    with started(scratch) as channel:
        from testbed.backends.fork_server import ForkServer  # only now, as the client waits to hear of the start

        # Threads run until they wait. If one lost the processor with a lock in hand, gloo's poll thread would spin
        # on that lock until the next tick, for up to 10 ms of virtual time. Only the server may interrupt them.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        fork_server = ForkServer(close=channel.descriptors)
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(2))
        from testbed.backends.emulation import serve  # after the fork, so that ranks never see Mininet

        serve(channel, channel.receive(), fork_server)


@contextmanager
def started(scratch: str) -> Iterator[Channel]:
    """Prepare the guest, and give the channel to the client, who also hears of any error."""
    linux.name_process("testbed-guest")
    _mount(scratch)
    for name, value in _SYSCTLS.items():
        Path("/proc/sys", name).write_text(str(value))
    resource.setrlimit(resource.RLIMIT_NOFILE, (2**16, _MOST_FILES))
    setting = json.loads((_SCRATCH / SETTING).read_bytes())
    os.environ.update(setting["environment"], TMPDIR="/dev/shm")
    with suppress(OSError):  # it may lie under a folder that the guest has covered
        os.chdir(setting["folder"])
    (_SCRATCH / STARTED).touch()
    with reported_on(channel := _Mail()):
        yield channel


def _mount(scratch: str) -> None:
    """The machine's files are mounted read-only already. Only the scratch folder is added for writing."""
    for kind, target in (("proc", "/proc"), ("sysfs", "/sys"), ("devpts", "/dev/pts"), ("tmpfs", "/dev/shm")):
        Path(target).mkdir(exist_ok=True)
        linux.mount(kind, target, kind, 0, "size=100%" if kind == "tmpfs" else "")
    Path("/dev/fd").symlink_to("/proc/self/fd")
    # hostfs takes a folder's path as an option, which cannot hold every character. A bind mount can.
    whole = Path("/dev/whole")
    for folder in (whole, _SCRATCH):
        folder.mkdir()
    linux.mount("none", str(whole), "hostfs", 0)
    linux.mount(f"{whole}{scratch}", str(_SCRATCH), "", linux.MS_BIND)
    linux.unmount(str(whole))


class _Mail(Channel):
    def __init__(self) -> None:
        super().__init__(os.open(os.devnull, os.O_RDONLY), os.open(os.devnull, os.O_WRONLY))
        self._numbers = itertools.count()
        self._rest = os.open(f"/dev/tty{REST_CONSOLE}", os.O_WRONLY | os.O_NOCTTY)

    def send(self, kind: str, **fields: object) -> None:
        """Each message tells how long the guest has been idle in all. That stops growing when a process spins."""
        super().send(kind, **fields, idle_s=float(Path("/proc/uptime").read_bytes().split()[1]))

    def read(self) -> list[Message]:
        number = next(self._numbers)
        while not request_file(_SCRATCH, number).exists():
            time.sleep(_SETTLE_S)
            os.write(self._rest, b".")
        with answer_file(_SCRATCH, number).open("ab") as answers:
            os.dup2(answers.fileno(), self.descriptors[1], inheritable=False)
        return [json.loads(request_file(_SCRATCH, number).read_bytes())]
