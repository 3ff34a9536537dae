"""Facts about this machine and this installation."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from testbed.results.format import Machine

PACKAGES = ("allreduce-testbed", "torch", "mininet", "pyroute2", "numpy", "scipy", "pydantic")


def describe_machine() -> Machine:
    return Machine(
        kernel=platform.release(),
        processor=processor_in(Path("/proc/cpuinfo").read_text()),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=_meminfo("MemTotal"),
        versions={"python": platform.python_version(), **{name: version(name) or "none" for name in PACKAGES}},
    )


def processor_in(cpuinfo: str) -> str:
    """Arm's have no name there, and only these numbers tell one from another."""
    if model := re.search(r"model name\s*: (.*)", cpuinfo):
        return model[1]
    numbers = dict.fromkeys(map(" ".join, re.findall(r"CPU (implementer|part)\s*: (.*)", cpuinfo)))
    return ", ".join([platform.machine(), *numbers])


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def free_memory_bytes() -> int:
    return min([_meminfo("MemAvailable"), *cgroup_limits_bytes(Path("/"))])


def cgroup_limits_bytes(root: Path) -> Iterator[int]:
    """The memory limits of this process's cgroup and of all above it, as a container or a Slurm job sets them."""
    groups = ""
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)", groups, re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"  # in version 1, and in version 2
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                yield int((root / "sys/fs/cgroup" / controller / folder / name).read_text())


def _meminfo(key: str) -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * int(fields[key].split()[0])
