"""The small machine that the soak's runs happen on: empty folders, a tiny disk, and bystanders.

Make it inside the sandbox, where it can see every process, link and file that a run could leave.
"""

import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pyroute2 import IPRoute
from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.rtnl import RTM_GETNSID
from pyroute2.netlink.rtnl.marshal import MarshalRtnl

import testbed
from testbed.backends.kernel import cache
from testbed.backends.network.namespaces import SCRATCH
from testbed.core import linux

WORK = Path("/run/work")
WORKLOAD = WORK / "model.csv"
DISK = Path("/run/disk")
"""It holds the result and the temporary files."""
_CACHE = Path("/run/cache")
_FILLER = DISK / "filler"
SETTLE_S = 10
# What Mininet's own clean-up would kill and delete, and the names that a run uses itself.
_LOOKALIKES = ("mininet:h1", "testbed-rank0", "testbed-relay", "ping")
_SETTINGS = ("ipv4/ip_forward", "ipv4/tcp_wmem", "ipv4/tcp_congestion_control", "ipv4/tcp_slow_start_after_idle")


def processes() -> dict[int, str]:
    """The name of each live process, by its id."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError):
            head, tail = Path("/proc", pid, "stat").read_text().rsplit(")", 1)
            if tail.split()[0] != "Z":
                found[int(pid)] = head.split("(", 1)[1]
    return found


class World:
    def __init__(self) -> None:
        self._folders = [SCRATCH, *_cover_folders()]
        self._netlink = IPRoute(groups=0)
        self._netlink.link("set", index=1, state="up")
        self._netlink.link("add", kind="veth", ifname="h1-eth0", peer="eth0")
        self._netlink.tc("add", "htb", socket.if_nametoindex("eth0"), 0x10000, default=7)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._echoes = {}
        for name in _LOOKALIKES:
            (_CACHE / name).symlink_to(shutil.which("cat"))
            self._echoes[name] = subprocess.Popen(["cat"], executable=_CACHE / name, **pipes)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._near = socket.create_connection(listener.getsockname(), timeout=SETTLE_S)
            self._far = listener.accept()[0]
        for folder in self._folders:
            (folder / "h1.log").write_text("a bystander's\n")
        self._processes, self._files, self._state = processes(), self._read_files(), self._read_state()
        self._noted, self._blamed = 0, set()
        self._nameless = self._nameless_bytes()

    def newcomers(self) -> dict[int, str]:
        return {pid: name for pid, name in processes().items() if pid not in self._processes}

    def note_namespaces(self) -> None:
        """Number the run's network namespaces. A number lasts until its namespace and links are gone."""
        for pid in self.newcomers():
            with suppress(OSError, NetlinkError):  # it has ended, or has its number
                if Path(f"/proc/{pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink():
                    self._netlink.set_netnsid(pid=pid)
                    self._noted += 1

    def namespaces_noted(self) -> int:
        """The number of namespaces that were noted since the last call."""
        noted, self._noted = self._noted, 0
        return noted

    def fill_disk(self) -> None:
        with _FILLER.open("wb", buffering=0) as filler, suppress(OSError):
            while True:
                filler.write(bytes(2**20))

    def check(self, besides: Path) -> Iterator[str]:
        """Each problem begins with its kind. The files in the folder `besides` are not looked at."""
        deadline = time.monotonic() + SETTLE_S
        while (self.newcomers() or self._namespaces()) and time.monotonic() < deadline:
            time.sleep(0.02)
        yield from (f"process: {name}" for name in self.newcomers().values())
        if left := self._namespaces():
            yield f"link: {len(left)} network namespaces are left"
        while self._nameless_bytes() > self._nameless and time.monotonic() < deadline:
            time.sleep(0.02)
        if (left_bytes := self._nameless_bytes() - self._nameless) > 0:
            yield f"file: {left_bytes} bytes in files without a name, such as a guest's memory"
        files = self._read_files()
        for path in sorted(files.keys() - self._files.keys() - {_FILLER}):
            if not path.is_relative_to(besides):
                yield f"file: {path}"
        yield from (f"bystander: {path}" for path, data in self._files.items() if files.get(path, False) != data)
        for what, now in self._read_state().items():
            if now != self._state[what]:
                yield f"{what} changed from {self._state[what]} to {now}"
        yield from (f"bystander: the process {name}" for name, echo in self._echoes.items() if not _answers(echo))
        self._far.sendall(b"?")
        if self._near.recv(1) != b"?":
            yield "bystander: a TCP connection"

    def reset(self) -> None:
        """Clear away one run's leftovers, so that they are not blamed on the next."""
        self._blamed |= self._namespaces()
        for pid in self.newcomers():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for path in sorted(self._read_files().keys() - self._files.keys(), reverse=True):
            path.rmdir() if path.is_dir() else path.unlink()

    def _namespaces(self) -> set[int]:
        """The numbers that still exist, less those of earlier runs. pyroute2 cannot list them."""
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
            netlink.send(struct.pack("IHHII4x", 20, RTM_GETNSID, NLM_F_REQUEST | NLM_F_DUMP, 0, 0))
            messages = MarshalRtnl().parse(netlink.recv(2**16))
            numbers = {message.get_attr("NETNSA_NSID") for message in messages} - {None}
        self._blamed &= numbers
        return numbers - self._blamed

    def _nameless_bytes(self) -> int:
        """Each of the folders is a file system of its own."""
        used = sum(shutil.disk_usage(folder).used for folder in (*self._folders, DISK))
        return used - sum(512 * path.lstat().st_blocks for folder in self._folders for path in folder.rglob("*"))

    def _read_files(self) -> dict[Path, bytes | None]:
        paths = [path for folder in self._folders for path in folder.rglob("*") if not path.is_relative_to(_CACHE)]
        return {path: path.read_bytes() if path.name == "h1.log" else None for path in paths}

    def _read_state(self) -> dict[str, object]:
        return {
            "link: the links": [
                (link.get("ifname"), link["flags"], link.get("mtu")) for link in self._netlink.get_links()
            ],
            "file: the mounts": Path("/proc/self/mountinfo").read_text(),
            "bystander: the qdiscs": [(q["index"], q["handle"], q.get("kind")) for q in self._netlink.get_qdiscs()],
            "bystander: the TCP settings": [Path("/proc/sys/net", name).read_text() for name in _SETTINGS],
        }


def _answers(echo: subprocess.Popen[bytes]) -> bool:
    try:
        echo.stdin.write(b"?")
    except BrokenPipeError:
        return False
    return echo.stdout.read(1) == b"?"


def _cover_folders() -> list[Path]:
    """Put empty file systems over the places for temporary files, unless the installation is there."""
    needed = [Path(path).resolve() for path in (sys.prefix, sys.base_prefix, testbed.__file__, cache.folder())]
    folders = [Path(name) for name in ("/run", "/tmp", "/var/tmp")]
    folders = [folder for folder in folders if not any(path.is_relative_to(folder) for path in needed)]
    if WORK.parent not in folders:
        sys.exit(f"error: the soak covers {WORK.parent}, so the installation must be elsewhere")
    for folder in folders:
        linux.mount("tmpfs", str(folder), "tmpfs", 0)
    for folder in (WORK, DISK, _CACHE):
        folder.mkdir()
    linux.mount("tmpfs", str(DISK), "tmpfs", 0, "size=8m")
    WORKLOAD.write_text("layer,bytes,forward_ms,backward_ms\nfirst,50000,10,20\nlast,50000,10,20\n")
    os.environ["TESTBED_CACHE"] = str(cache.folder().parent)
    os.environ.update(TMPDIR=str(DISK), HOME=str(WORK), MPLCONFIGDIR=str(_CACHE), XDG_CACHE_HOME=str(_CACHE))
    return folders
