"""Build the kernel from Linux's source, boot it once, and put it into the cache.

The source is the user's own, or the distribution's signed `linux-source` package. That is fetched by an apt with a
state of its own, which uses the machine's mirrors and trusts only the distribution's keys.

All of it happens in the workshop, a folder that one build at a time has. No program outlives the build, however
that ends, and the files of a build that was killed go when the workshop is next opened or tidied.
"""

import fcntl
import os
import platform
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

from testbed.backends.kernel import cache
from testbed.backends.kernel.cache import Kernel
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
    """The folder in which a build runs its programs, with their log."""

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
            raise MachineError(f"{words[0]} failed: {_complaint(lines) or f'status {process.returncode}'}")
        return lines


def build(source: Path | None, *, force: bool, progress: Progress) -> Kernel:
    """Build from a tarball or a folder, or else from the distribution's package unless the kernel is there."""
    cache.check_machine()
    if source and not source.exists():
        raise InputError(f"{source} does not exist. --source takes Linux's source, as a tarball or a folder")
    with _locked(progress):
        if not (source or force):
            with suppress(MachineError):
                return cache.find()
        try:
            with _opened(progress) as workshop:
                _check_needs(workshop)
                built = _from_source(source.resolve(), workshop) if source else _from_package(workshop)
                return cache.install(built)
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
    *preferred, last = _candidates(workshop)
    for package in preferred:
        try:
            return _from_source(_download(package, workshop), workshop)
        except MachineError as error:
            workshop.progress(Step(f"{package.name} did not work ({error}), so {last.name} is next"))
            for name in ("package", "source", "objects"):
                shutil.rmtree(workshop.folder / name, ignore_errors=True)
    return _from_source(_download(last, workshop), workshop)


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
    reason = next((line for line in lines if "Kernel panic" in line), None) or _complaint(lines) or "nothing"
    raise MachineError(f"it compiled, but did not boot on a virtual clock, and said: {reason}")


KEYRINGS = Path("/usr/share/keyrings")
_ALIASES = {"oldstable", "stable", "testing", "unstable", "sid"}
_SETTINGS = """
#clear APT::Update;
Acquire::AllowInsecureRepositories "false";
Acquire::AllowDowngradeToInsecureRepositories "false";
Acquire::AllowWeakRepositories "false";
APT::Get::AllowUnauthenticated "false";
APT::Default-Release "";
Acquire::Retries "2";
APT::Sandbox::User "root";
Debug::NoLocking "true";
Dir::State::status "/dev/null";
Dir::Etc::SourceParts "/dev/null";
Dir::Etc::SourceList "{folder}/sources.list";
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"""


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    backport: bool


def _candidates(workshop: Workshop) -> list[Package]:
    """Find the newest source package, and then the distribution's own newest, if that is another."""
    workshop.progress(Step("Looking for Linux's source"))
    folder = workshop.folder / "apt"
    (folder / "lists" / "partial").mkdir(parents=True)
    (folder / "sources.list").write_text(_sources(workshop))
    (folder / "apt.conf").write_text(_SETTINGS.format(folder=folder))
    # A source that is missing or unsigned is left out, and need not be the one that has the package.
    update = workshop.run([*_apt("apt-get", workshop), "update"], check=False)
    known = workshop.run([*_apt("apt-cache", workshop), "pkgnames", "linux-source-"])
    names = [name for name in known if re.fullmatch(r"linux-source-[\d.]+", name)]
    if not names:
        raise MachineError(f"apt found no signed linux-source package: {_complaint(update)}")
    rows = [line.split(" | ") for line in workshop.run([*_apt("apt-cache", workshop), "madison", *names])]
    packages = [Package(row[0].strip(), row[1].strip(), "-backports/" in row[2]) for row in rows if len(row) == 3]
    packages.sort(key=lambda package: [int(part) for part in re.findall(r"\d+", package.version)], reverse=True)
    own = [package for package in packages if not package.backport]
    return list(dict.fromkeys(packages[:1] + own[:1]))


def _download(package: Package, workshop: Workshop) -> Path:
    """Download a package and return its tarball. apt checks the download against the signed index."""
    step = f"Downloading {package.name} {package.version}"

    def show(line: str) -> None:
        if status := re.match(r"dlstatus:\d+:([\d.]+):", line):
            workshop.progress(Step(step, float(status[1]) / 100))

    workshop.progress(Step(step, 0))
    request = ["-o", "APT::Status-Fd=1", "download", f"{package.name}={package.version}"]
    workshop.run([*_apt("apt-get", workshop), *request], each_line=show)
    files = workshop.folder / "package"
    for archive in workshop.folder.glob("*.deb"):
        workshop.run(["dpkg-deb", "--extract", archive, files])
        archive.unlink()
    for tarball in files.glob("usr/src/**/linux-source-*.tar*"):
        if not tarball.is_symlink():
            return tarball
    raise MachineError(f"{package.name} holds no tarball")


def _apt(program: str, workshop: Workshop) -> list[str]:
    return [program, "-q", "-c", str(workshop.folder / "apt" / "apt.conf")]


def _sources(workshop: Workshop) -> str:
    """List the machine's own mirrors and suites, with their backports."""
    system = platform.freedesktop_os_release()
    family = f"{system.get('ID')} {system.get('ID_LIKE')}".split()
    distribution = "ubuntu" if "ubuntu" in family else "debian"
    keyring = KEYRINGS / f"{distribution}-archive-keyring.gpg"
    if not (shutil.which("apt-get") and keyring.exists()):
        raise MachineError("only Debian and Ubuntu supply Linux's source: name a tarball of it with --source")
    releases = _ALIASES | {value for name, value in system.items() if name.endswith("_CODENAME")}
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)"]
    suites = []
    for line in workshop.run([*listing, "Created-By: Packages"]):
        match line.split():
            case [mirror, suite, "main"] if suite.partition("-")[0] in releases:
                suites.append((mirror, suite))
                if suite in releases and distribution == "debian":
                    # Source code needs nothing from its own release, so stable's serves older ones too.
                    suites += [(mirror, f"{suite}-backports"), (mirror, "stable-backports")]
    options = f"[signed-by={keyring} arch=amd64 target=Packages]"
    return "".join(f"deb {options} {mirror} {suite} main\n" for mirror, suite in dict.fromkeys(suites))


def _complaint(lines: Sequence[str]) -> str:
    """Return the line of a program's output that most likely tells a reader what went wrong."""
    likeliest = next(filter(_COMPLAINT.search, lines), None) or next(filter(None, reversed(lines)), "")
    return likeliest[:200].rstrip(".")


@contextmanager
def _locked(progress: Progress) -> Iterator[None]:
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
def _opened(progress: Progress) -> Iterator[Workshop]:
    """Open the workshop, for a caller that holds its lock."""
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
