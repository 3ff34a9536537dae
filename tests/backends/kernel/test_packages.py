import hashlib
import platform
import shutil

import pytest

from testbed.backends.kernel import build as building
from testbed.backends.kernel import cache
from testbed.backends.kernel.build import build
from testbed.core.errors import MachineError
from tests.backends.kernel.stand_ins import script
from tests.programs import program

APT_GET = """
case "$*" in
indextargets*) cat {folder}/targets ;;
*update) cp apt/sources.list {folder} ;;
*download*) for last; do :; done; echo "${{last%=*}}" >a.deb; echo dlstatus:1:50.0:Retrieving ;;
esac
"""
APT_CACHE = """
case "$*" in
*pkgnames*) printf 'linux-source-%s\\n' 6.1 6.12 7.2 ;;
*) cat <<END
linux-source-6.1 | 6.1.195-1 | mirror old-security/main amd64 Packages
linux-source-7.2 | 7.2.9-1~bpo13+1 | mirror stable-backports/main amd64 Packages
linux-source-7.2 | 7.2.12-1~bpo13+1 | mirror stable-backports/main amd64 Packages
linux-source-6.12 | 6.12.122-1 | mirror old-security/main amd64 Packages
END
esac
"""
DPKG_DEB = 'mkdir -p "$3/usr/src" && cp {folder}/sources/$(cat "$2").tar.gz "$3/usr/src"'


@pytest.fixture
def debian(machine, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "debian", "VERSION_CODENAME": "old"})
    monkeypatch.setattr(building, "KEYRINGS", machine.folder)
    (machine.folder / "debian-archive-keyring.gpg").touch()
    return machine


@pytest.fixture
def mocked(debian):
    for name, text in {"apt-get": APT_GET, "apt-cache": APT_CACHE, "dpkg-deb": DPKG_DEB}.items():
        script(debian.programs / name, text.format(folder=debian.folder))
    (debian.folder / "targets").write_text("file:/a/ old main\nfile:/b/ old-security main\nfile:/c/ other main\n")
    return debian


def test_the_newest_is_taken_from_the_machine_s_mirrors_and_their_backports(mocked):
    mocked.tarball("7.2")
    steps = []
    assert build(None, force=False, progress=steps.append).release == "7.2"
    assert ("Downloading linux-source-7.2 7.2.12-1~bpo13+1", 0.5) in steps
    lines = (mocked.folder / "sources.list").read_text().splitlines()
    assert all("signed-by=" in line for line in lines)
    assert {line.partition("] file:")[2] for line in lines} == {
        "/a/ old main",
        "/a/ old-backports main",
        "/a/ stable-backports main",
        "/b/ old-security main",
    }


@pytest.mark.parametrize("flaw", [{"compiling": "false"}, {"booting": "true"}])
def test_the_distribution_s_own_newest_stands_in_for_one_that_fails(mocked, flaw):
    mocked.tarball("7.2", **flaw)
    mocked.tarball("6.12")
    assert build(None, force=False, progress=print).release == "6.12"


def test_a_failure_is_remembered_until_a_build_succeeds_and_only_force_builds_again(mocked):
    with pytest.raises(MachineError, match="dpkg-deb failed"):
        build(None, force=False, progress=print)
    with pytest.raises(MachineError, match=r"could not be built \(dpkg-deb failed"):
        cache.find()
    mocked.tarball("6.12")
    assert build(None, force=False, progress=print).release == "6.12"
    assert cache.last_failure() is None
    mocked.tarball("7.2")
    assert [build(None, force=force, progress=print).release for force in (False, True)] == ["6.12", "7.2"]


def test_the_real_apt_refuses_an_unsigned_mirror_that_the_machine_trusts(debian, monkeypatch):
    program("apt-get")
    suite = debian.folder / "mirror/dists/old"
    (index := suite / "main/binary-amd64/Packages").parent.mkdir(parents=True)
    index.write_text("Package: linux-source-9.9\nVersion: 9.9.1\nArchitecture: all\nFilename: a.deb\nSize: 1\n")
    digest = f"{hashlib.sha256(index.read_bytes()).hexdigest()} {index.stat().st_size} {index.relative_to(suite)}"
    (suite / "Release").write_text(f"Suite: old\nComponents: main\nArchitectures: amd64\nSHA256:\n {digest}\n")
    (settings := debian.folder / "etc").mkdir()
    (settings / "sources.list").write_text(f"deb [trusted=yes] file:{debian.folder}/mirror old main\n")
    (settings / "all.conf").write_text(
        f'Dir::Etc "{settings}"; Acquire::AllowInsecureRepositories "true"; APT::Get::AllowUnauthenticated "true";'
    )
    monkeypatch.setenv("APT_CONFIG", str(settings / "all.conf"))
    with pytest.raises(MachineError, match="no signed linux-source package"):
        build(None, force=False, progress=print)
    assert "old Release' is not signed" in cache.build_log().read_text()


def test_another_distribution_is_asked_for_a_source(debian):
    shutil.move(debian.folder / "debian-archive-keyring.gpg", debian.folder / "other.gpg")
    with pytest.raises(MachineError, match="--source"):
        build(None, force=False, progress=print)
