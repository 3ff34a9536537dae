"""Build the kernel from Linux's source, boot it once, and put it into the cache."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from testbed.backends.kernel import cache
from testbed.backends.kernel import workshop as packages
from testbed.backends.kernel.cache import Kernel
from testbed.backends.kernel.workshop import Progress, Step, Workshop, complaint, locked, opened
from testbed.core.errors import InputError, MachineError

TOOLS = ("gcc", "make", "flex", "bison", "bc", "strip", "tar", "xz")
_NEEDED_BYTES = 2 * 10**9
_MOST_JOBS = 16  # a container may see far more cores than it has the memory for

# Most of the source, none of which is compiled. Their Kconfig files are read all the same.
_UNUSED_FOLDERS = """
    drivers/gpu drivers/net/ethernet drivers/net/wireless drivers/media drivers/scsi drivers/clk drivers/pinctrl
    drivers/usb drivers/accel drivers/infiniband drivers/iio drivers/staging sound/soc sound/pci
    arch/arm arch/arm64 arch/mips arch/powerpc
"""
_UNUSED = (
    *(f"*/{folder}/*.[chS]" for folder in _UNUSED_FOLDERS.split()),
    *("*.dts", "*.dtsi", "*.rst", "*/Documentation/devicetree", "*/tools/perf", "*/tools/testing"),
)

_SLEEP_S = 3600
_BOOT_TIMEOUT_S = 60
_FIRST_PROGRAM = f"""
start=$(date +%s)
sleep {_SLEEP_S}
echo "Linux $(uname -r) slept for $(($(date +%s) - start)) s"
"""


def build(source: Path | None, *, force: bool, progress: Progress) -> Kernel:
    """Build from a tarball or a folder, or else from the distribution's package unless the kernel is there."""
    cache.check_machine()
    if source and not source.exists():
        raise InputError(f"{source} does not exist. --source takes Linux's source, as a tarball or a folder")
    with locked(progress):
        if not (source or force):
            with suppress(MachineError):
                return cache.find()
        try:
            with opened(progress) as workshop:
                _check_needs(workshop)
                return cache.install(
                    _from_source(source.resolve(), workshop) if source else _from_package(workshop)
                )
        except (MachineError, OSError) as error:
            if not source:  # a user's own source says nothing about the distribution's
                with suppress(OSError):
                    cache.record_failure(str(error))
            logged = cache.build_log().is_file() and cache.build_log().stat().st_size
            where = f". The log is {cache.build_log()}" if logged else ""
            raise MachineError(f"cannot build the kernel: {error}{where}") from error


def _check_needs(workshop: Workshop) -> None:
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        names = " ".join({"gcc": "gcc libc6-dev", "strip": "binutils", "xz": "xz-utils"}.get(x, x) for x in missing)
        raise MachineError(f"this machine lacks {', '.join(missing)}, which `sudo apt-get install {names}` adds")
    if shutil.disk_usage(workshop.folder).free < _NEEDED_BYTES:
        raise MachineError(f"the build needs 2 GB free in {workshop.folder.parent}, or another TESTBED_CACHE")


def _from_package(workshop: Workshop) -> Kernel:
    *preferred, last = packages.candidates(workshop)
    for package in preferred:
        try:
            return _from_source(packages.download(package, workshop), workshop)
        except MachineError as error:
            workshop.progress(Step(f"{package.name} did not work ({error}), so {last.name} is next"))
            for name in ("package", "source", "objects"):
                shutil.rmtree(workshop.folder / name, ignore_errors=True)
    return _from_source(packages.download(last, workshop), workshop)


def _from_source(source: Path, workshop: Workshop) -> Kernel:
    tree = source if source.is_dir() else _unpack(source, workshop)
    if not (tree / "arch" / "um").is_dir():
        raise InputError(f"{source} is not Linux's source: it has no arch/um")
    executable = _compile(tree, workshop)
    return Kernel(executable, _boot(executable, workshop), seccomp=b"seccomp=<" in executable.read_bytes())


def _unpack(tarball: Path, workshop: Workshop) -> Path:
    workshop.progress(Step("Unpacking"))
    (tree := workshop.folder / "source").mkdir()
    excluded = [f"--exclude={pattern}" for pattern in _UNUSED]
    workshop.run(["tar", "--extract", "--no-same-owner", "--file", tarball, "--directory", tree, *excluded])
    return next((found.parent.parent for found in tree.glob("*/arch/um")), tree)


def _compile(tree: Path, workshop: Workshop) -> Path:
    """Compile the kernel, without writing anything into the source tree."""
    objects, fragment = workshop.folder / "objects", workshop.folder / "fragment"
    objects.mkdir()
    fragment.write_text(cache.FRAGMENT)
    jobs = min(len(os.sched_getaffinity(0)), _MOST_JOBS)
    # Linux asks rustc for its version, which makes rustup download one.
    make = ["make", f"--jobs={jobs}", "-C", str(tree), f"O={objects}", "ARCH=um", "RUSTC=false", "LOCALVERSION="]

    workshop.progress(Step("Configuring"))
    workshop.run([*make, f"KCONFIG_ALLCONFIG={fragment}", "allnoconfig"])
    chosen = (objects / ".config").read_text().splitlines()
    if lacking := [option for option in cache.REQUIRED if f"CONFIG_{option}=y" not in chosen]:
        raise MachineError(f"this release of Linux cannot turn on {', '.join(lacking)}")

    compiled = 0

    def count(line: str) -> None:
        nonlocal compiled
        if line.startswith("CC "):
            compiled += 1
            workshop.progress(Step("Compiling", min(compiled / cache.ABOUT_OBJECTS, 0.99)))

    workshop.run([*make, "linux"], each_line=count)
    workshop.run(["strip", objects / "linux"])
    return objects / "linux"


def _boot(executable: Path, workshop: Workshop) -> str:
    """Boot the kernel to prove that it runs here and that an hour's sleep passes at once. Returns its release."""
    workshop.progress(Step("Booting it once"))
    (workshop.folder / "first-program").write_text(_FIRST_PROGRAM)
    settings = "mem=64M time-travel=inf-cpu seccomp=auto rootfstype=hostfs rootflags=/ ro uml_dir=. quiet"
    start = "con=null con0=null,fd:1 init=/bin/sh -- /proc/self/cwd/first-program"
    # It panics when its first program ends, so its status says nothing.
    lines = workshop.run([executable, *settings.split(), *start.split()], check=False, timeout_s=_BOOT_TIMEOUT_S)
    for line in lines:
        if (report := re.fullmatch(r"Linux ([^\s/]+) slept for (\d+) s", line)) and int(report[2]) >= _SLEEP_S:
            return report[1]
    reason = next((line for line in lines if "Kernel panic" in line), None) or complaint(lines) or "nothing"
    raise MachineError(f"it compiled, but did not boot on a virtual clock, and said: {reason}")
