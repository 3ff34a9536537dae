"""The kernel's configuration, and its place in the user's cache. This imports little, since every run asks it.

The configuration starts from `allnoconfig`, so whatever is not named here is off. Each configuration has a folder,
and its kernel counts as built once `kernel.json` there names the executable.
"""

import hashlib
import json
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from testbed.core.errors import MachineError
from testbed.core.text import write_whole

_REQUIRED = """
    64BIT BINFMT_ELF BINFMT_SCRIPT PRINTK TTY UNIX98_PTYS STDERR_CONSOLE NULL_CHAN
    UML_TIME_TRAVEL_SUPPORT HIGH_RES_TIMERS NO_HZ_IDLE POSIX_TIMERS
    MULTIUSER FUTEX EPOLL SIGNALFD TIMERFD EVENTFD SHMEM ADVISE_SYSCALLS MEMBARRIER FILE_LOCKING
    SYSVIPC NAMESPACES UTS_NS IPC_NS USER_NS PID_NS NET_NS
    HOSTFS PROC_FS PROC_PAGE_MONITOR VM_EVENT_COUNTERS SYSFS TMPFS DEVTMPFS DEVTMPFS_MOUNT
    NET UNIX PACKET INET INET_DIAG IP_ADVANCED_ROUTER IP_MULTIPLE_TABLES IP_ROUTE_MULTIPATH
    TCP_CONG_ADVANCED TCP_CONG_CUBIC TCP_CONG_BBR TCP_CONG_DCTCP
    BRIDGE NETDEVICES NET_CORE VETH
    NET_SCHED NET_CLS_U32 NET_SCH_HTB NET_SCH_TBF NET_SCH_PRIO NET_SCH_RED NET_SCH_SFQ NET_SCH_NETEM
    NET_SCH_DRR NET_SCH_FQ NET_SCH_FQ_CODEL NET_SCH_CAKE
    NETFILTER NETFILTER_ADVANCED NF_TABLES NF_TABLES_IPV4 NFT_QUOTA
"""
REQUIRED = tuple(_REQUIRED.split())
"""A source that cannot turn one of these on is refused."""

_WANTED = (
    # This lets `allnoconfig` turn off io_uring, block devices and more, which would only lengthen the build.
    "EXPERT",
    "NO_IOMEM",
    # A panic names its functions.
    "BUG",
    "KALLSYMS",
    "CC_OPTIMIZE_FOR_PERFORMANCE",
    "INIT_STACK_NONE",
    # Each of these exists only in some releases.
    "BASE_FULL",
    "MEMFD_CREATE",
    "PROC_SYSCTL",
    "SYSCTL",
)

FRAGMENT = "".join(f"CONFIG_{option}=y\n" for option in (*REQUIRED, *_WANTED))
DIGEST = hashlib.sha256(FRAGMENT.encode()).hexdigest()[:12]
"""The name of this configuration in the cache, so that a changed one is built anew."""

ABOUT_OBJECTS = 663
"""The number of files that Linux 7.3 compiles with these options. Only the progress bar uses it."""


@dataclass(frozen=True)
class Kernel:
    path: Path
    """The kernel's executable."""
    release: str
    """The release, as `uname -r` gives it inside the kernel."""
    seccomp: bool
    """Whether the kernel has the seccomp mode, which is faster than ptrace."""


def find() -> Kernel:
    """Return the built kernel. Without one, the error is a single sentence with the reason and the remedy."""
    check_machine()
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged entry is built again
        entry = json.loads(_entry().read_bytes())
        kernel = Kernel(_entry().with_name(entry["file"]), entry["release"], entry["seccomp"])
        if os.access(kernel.path, os.X_OK):
            return kernel
    if reason := last_failure():
        raise MachineError(
            f"the virtual clock's kernel could not be built ({reason}); `testbed kernel` tries again"
        )
    raise MachineError("the virtual clock's kernel is not built yet; `testbed kernel` builds it in a few minutes")


def check_machine() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise MachineError(
            f"the virtual clock needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}; "
            "use the real clock, or such a machine"
        )


def folder() -> Path:
    """Return the folder of all kernels. Under sudo, it is the caller's."""
    if named := os.environ.get("TESTBED_CACHE"):
        return Path(named).absolute() / "kernel"
    caches = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (caches if caches.is_absolute() else _home() / ".cache") / "allreduce-testbed" / "kernel"


def work() -> Path:
    """Return the workshop's folder, which exists only during a build or after one that was killed."""
    return folder() / "work"


def build_log() -> Path:
    return folder() / "build.log"


def install(built: Kernel) -> Kernel:
    """Copy the kernel in. Runs that are under way keep the one that they started with."""
    kernel = Kernel(_entry().with_name(f"linux-{built.release}"), built.release, built.seccomp)
    _put(kernel.path, built.path.read_bytes(), mode=0o755)
    entry = {"file": kernel.path.name, "release": kernel.release, "seccomp": kernel.seccomp}
    _put(_entry(), json.dumps(entry).encode())
    _failure().unlink(missing_ok=True)
    return kernel


def record_failure(reason: str) -> None:
    _put(_failure(), " ".join(reason.split()).encode(errors="replace"))


def last_failure() -> str | None:
    try:
        return _failure().read_text("utf-8", errors="replace")
    except OSError:
        return None


def _entry() -> Path:
    return folder() / DIGEST / "kernel.json"


def _failure() -> Path:
    return _entry().with_name("failure.txt")


def _put(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name("partial")).touch()
    partial.chmod(mode)
    write_whole(path, content, partial, durable=True)


def _home() -> Path:
    caller = os.environ.get("SUDO_UID", "")
    if os.geteuid() == 0 and caller.isdecimal():
        import pwd  # Windows lacks it

        with suppress(KeyError):
            return Path(pwd.getpwuid(int(caller)).pw_dir)
    return Path.home()
