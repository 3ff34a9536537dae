"""Put the calling process into new namespaces that end, with all that is in them, when its caller does.

Three processes take part. The first stays outside and passes the exit status on. The second is PID 1
of the sandbox: when it exits, the kernel kills every other process there, and so frees every link.
The third returns from `enter`.
"""

import os
import select
import signal
from pathlib import Path
from typing import NoReturn

from testbed.core import linux

SCRATCH = Path("/dev/shm")
"""A file system of the sandbox's own, which goes with it."""

_NAMESPACES = linux.CLONE_NEWNET | linux.CLONE_NEWNS | linux.CLONE_NEWPID | linux.CLONE_NEWIPC


def enter(lifeline: int) -> None:
    """Continue inside the sandbox, which lasts until the pipe `lifeline` has no writer left.

    The process must have no threads yet. Raises OSError if the kernel refuses.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, which has results to save
    _unshare()
    if init := os.fork():
        _exit_as(init)
    linux.die_with_parent()
    os.setsid()
    linux.mount("none", "/", "", linux.MS_PRIVATE_RECURSIVE)
    linux.mount("proc", "/proc", "proc", linux.MS_NOSUID_NODEV_NOEXEC)
    linux.mount("tmpfs", str(SCRATCH), "tmpfs", linux.MS_NOSUID_NODEV_NOEXEC)
    if child := os.fork():
        _guard(child, lifeline)


def appear_as(user: int, group: int) -> None:
    """Stop being root of the sandbox's user namespace. To the machine, the process stays who it was."""
    linux.unshare(linux.CLONE_NEWUSER)
    _map(f"{user} 0 1", f"{group} 0 1")


def replace_file(path: Path, text: str) -> None:
    """Replace a file inside the sandbox alone: the machine's own file is covered, and never written."""
    cover = SCRATCH / path.name
    cover.write_text(text)
    cover.chmod(0o644)
    linux.mount(str(cover), str(path), "", linux.MS_BIND)


def drop_scratch() -> None:
    """Uncover the machine's own /dev/shm."""
    linux.unmount(str(SCRATCH))


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        # In a user namespace, root could not read other users' files, such as this installation.
        try:
            linux.unshare(_NAMESPACES)
        except PermissionError:
            pass
        else:
            return
    linux.unshare(_NAMESPACES | linux.CLONE_NEWUSER)
    _map(f"0 {user} 1", f"0 {group} 1")


def _map(users: str, groups: str) -> None:
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(users)
    Path("/proc/self/gid_map").write_text(groups)


def _guard(child: int, lifeline: int) -> NoReturn:
    poll = select.poll()
    poll.register(lifeline, 0)  # a hang-up is always reported, and the data is not ours to read
    poll.register(os.pidfd_open(child), select.POLLIN)
    if lifeline in dict(poll.poll()):
        os._exit(0)
    _exit_as(child)


def _exit_as(child: int) -> NoReturn:
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)
