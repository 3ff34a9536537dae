import os
import platform
import pwd
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.backends.kernel import build as building
from testbed.backends.kernel import cache
from testbed.core.errors import InputError, MachineError
from tests.backends.kernel.stand_ins import is_running, wait_for
from tests.support import COMMAND, run, run_json


def build(source):
    return building.build(source, force=False, progress=lambda step: None)


def test_a_folder_is_built_and_left_as_it_was(machine):
    tree = machine.source()
    before = sorted(tree.rglob("*"))
    with pytest.raises(MachineError, match="not built yet; `testbed kernel`"):
        cache.find()
    done = run("kernel", "--source", tree.name, cwd=tree.parent)
    assert done.returncode == 0, done.stderr
    assert (cache.find().release, cache.find().seccomp) == ("7.0.1", True)
    assert "Compiling: 10%\n" in done.stderr
    assert len(done.stderr.splitlines()) < 15
    assert sorted(tree.rglob("*")) == before
    assert not cache.work().exists()
    assert run_json("kernel") == {"path": str(cache.find().path), "release": "7.0.1", "seccomp": True}


def test_a_tarball_is_built_into_a_cache_whose_name_make_cannot_take(machine, monkeypatch):
    monkeypatch.setenv("TESTBED_CACHE", str(machine.folder / "my cache: $1"))
    tarball = machine.tarball(seccomp=False, compiling=f"echo $(O) >{machine.folder}/place")
    kernel = build(tarball.rename(tarball.with_name("linux: new (1).tgz")))
    assert kernel == cache.find()
    assert not kernel.seccomp
    assert not Path((machine.folder / "place").read_text().strip()).parents[1].exists()


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"compiling": "@echo 'a.c:1: error: no such thing'; false"}, "a.c:1: error: no such thing"),
        ({"without": "TIME_TRAVEL"}, "cannot turn on UML_TIME_TRAVEL_SUPPORT"),
        ({"booting": "echo Kernel panic - too little room"}, "did not boot.*too little room"),
        ({"booting": "echo Linux 7.0.2 slept for 0 s"}, "did not boot"),
        ({"booting": "sleep 3600"}, "did not boot"),
    ],
)
def test_a_source_that_fails_leaves_the_kernel_that_was_there(machine, monkeypatch, flaw, message):
    good = build(machine.source())
    if "sleep 3600" in flaw.values():
        monkeypatch.setattr(building, "_BOOT_TIMEOUT_S", 0.2)
    with pytest.raises(MachineError, match=message):
        build(machine.source("7.0.2", **flaw))
    assert cache.find() == good
    assert not cache.work().exists()


def test_what_is_no_source_is_refused_and_not_remembered(machine):
    (text := machine.folder / "notes.tar").write_text("no tarball")
    for source in (machine.folder / "absent", machine.programs, text):
        with pytest.raises((InputError, MachineError), match=r"does not exist|not Linux's source|tar archive"):
            build(source)
    assert cache.last_failure() is None


def test_missing_tools_are_named_then_and_afterwards(machine, monkeypatch):
    monkeypatch.setenv("PATH", str(machine.programs))
    (machine.programs / "bison").unlink()
    with pytest.raises(MachineError, match="lacks bison, tar"):
        build(None)
    with pytest.raises(MachineError, match=r"^[^\n]*apt-get install bison tar.*`testbed kernel` tries again$"):
        cache.find()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_build_leaves_no_compiler_and_in_the_end_no_files(machine, ending):
    marker = machine.folder / "compiler"
    tree = machine.source(compiling=f"sleep 600 & echo $$! >{marker}.new; mv {marker}.new {marker}; wait")
    with subprocess.Popen([*COMMAND, "kernel", "--source", tree], stderr=subprocess.DEVNULL) as process:
        wait_for(marker.exists)
        process.send_signal(ending)
    wait_for(lambda: not is_running(int(marker.read_text())))
    assert cache.work().exists() == (ending == signal.SIGKILL)
    assert subprocess.check_output([sys.executable, "-m", "testbed.backends.kernel"], text=True) == "untried\n"
    assert not cache.work().exists()


def test_a_second_build_waits_and_takes_the_first_one_s_kernel(machine):
    started, go = machine.folder / "started", machine.folder / "go"
    tree = machine.source(compiling=f"touch {started}; until [ -e {go} ]; do sleep 0.02; done")
    with subprocess.Popen([*COMMAND, "kernel", "--source", tree], stderr=subprocess.DEVNULL) as first:
        try:
            wait_for(started.exists)
            subprocess.run(
                [sys.executable, "-m", "testbed.backends.kernel"], check=True
            )  # it must not tidy a live build
            second = subprocess.Popen(
                [*COMMAND, "kernel"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
            )
            assert "Waiting" in second.stderr.readline()
        finally:
            go.touch()
    output, progress = second.communicate()
    assert (first.returncode, second.returncode, progress) == (0, 0, "")
    assert "Linux 7.0.1" in output


def test_another_configuration_or_a_damaged_entry_is_not_built_yet(machine, monkeypatch):
    kernel = build(machine.source())
    with monkeypatch.context() as changed:
        changed.setattr(cache, "DIGEST", "other")
        with pytest.raises(MachineError, match="not built yet"):
            cache.find()
    kernel.path.with_name("kernel.json").write_text("[")
    with pytest.raises(MachineError, match="not built yet"):
        cache.find()


def test_another_processor_is_told_so(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(MachineError, match=r"x86-64.*aarch64"):
        cache.find()


def test_under_sudo_the_cache_is_the_caller_s(monkeypatch):
    caller = pwd.getpwnam("nobody")
    for name in ("TESTBED_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SUDO_UID", str(caller.pw_uid))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert cache.folder() == Path(caller.pw_dir, ".cache/allreduce-testbed/kernel")
