"""The distribution's signed `linux-source` packages, through an apt that keeps its state in the workshop.

The mirrors are those that the machine itself uses. Only the distribution's own keys count, whatever else the
machine trusts.
"""

import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from testbed.errors import MachineError
from testbed.kernel.workshop import Step, Workshop, complaint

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


def candidates(workshop: Workshop) -> list[Package]:
    """The newest package, and then the distribution's own newest, if that is another."""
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
        raise MachineError(f"apt found no signed linux-source package: {complaint(update)}")
    rows = [line.split(" | ") for line in workshop.run([*_apt("apt-cache", workshop), "madison", *names])]
    packages = [Package(row[0].strip(), row[1].strip(), "-backports/" in row[2]) for row in rows if len(row) == 3]
    packages.sort(key=lambda package: [int(part) for part in re.findall(r"\d+", package.version)], reverse=True)
    own = [package for package in packages if not package.backport]
    return list(dict.fromkeys(packages[:1] + own[:1]))


def download(package: Package, workshop: Workshop) -> Path:
    """Returns the package's tarball. apt checks the download against the signed index."""
    step = f"Downloading {package.name} {package.version}"

    def show(line: str) -> None:
        if status := re.match(r"dlstatus:\d+:([\d.]+):", line):
            workshop.progress(Step(step, float(status[1]) / 100))

    workshop.progress(Step(step, 0))
    command = [
        *_apt("apt-get", workshop),
        "-o",
        "APT::Status-Fd=1",
        "download",
        f"{package.name}={package.version}",
    ]
    workshop.run(command, each_line=show)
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
    """The machine's own mirrors and suites, with their backports."""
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
