"""Processes that a test starts: finding them, and taking their privilege away."""

import os
import time
from contextlib import suppress
from pathlib import Path

from testbed.core import linux

CORES = sorted(os.sched_getaffinity(0))


def descendants(root):
    """Process id to name."""
    parents, names = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            head, tail = path.read_text().rsplit(")", 1)
            pid = int(path.parent.name)
            names[pid] = head.split("(", 1)[1]
            parents[pid] = int(tail.split()[1])
    found = {root}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return {pid: names[pid] for pid in found - {root}}


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def on_all_cores():
    """Undo any narrowing of this process's cores. A command then boots several guests."""
    os.sched_setaffinity(0, CORES)


def as_ordinary_user(*, user_namespaces=True):
    """For the child of a fork: a user namespace of its own, in which exec leaves it without privilege."""

    def become():
        user, group = os.geteuid(), os.getegid()
        linux.unshare(linux.CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"1000 {user} 1")
        Path("/proc/self/gid_map").write_text(f"1000 {group} 1")
        if not user_namespaces:
            Path("/proc/sys/user/max_user_namespaces").write_text("0")  # of this namespace alone

    return become
