"""A source tree that builds in a moment, and programs that stand in for the machine's."""

import shutil
import time
from pathlib import Path

from tests.programs import program

MAKEFILE = """
allnoconfig:
\tgrep -v '{without}' $(KCONFIG_ALLCONFIG) >$(O)/.config
linux:
\t@for n in $$(seq 300); do echo "  CC      $$n.o"; done
\t{compiling}
\tcp stand-in $(O)/linux
"""


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Machine:
    def __init__(self, folder):
        self.folder, self.programs, self.cache = folder, folder / "bin", folder / "cache" / "kernel"
        self.programs.mkdir()
        (self.programs / "make").symlink_to(program("make"))
        for name in ("gcc", "flex", "bison", "bc", "strip", "xz"):
            script(self.programs / name, "")

    def source(self, release="7.0.1", *, compiling="true", without="^$$", booting=None, seccomp=True):
        tree = self.folder / "sources" / f"linux-source-{release}"
        (tree / "arch" / "um").mkdir(parents=True)
        (tree / "Makefile").write_text(MAKEFILE.format(compiling=compiling, without=without))
        booting = booting or f"echo 'Linux {release} slept for 3600 s'"
        # As the real one does, it ends by signalling its process group.
        script(tree / "stand-in", f"{'# seccomp=<on/auto/off>' if seccomp else ''}\n{booting}\nkill 0")
        return tree

    def tarball(self, release="7.0.1", **options):
        tree = self.source(release, **options)
        return Path(shutil.make_archive(str(tree), "gztar", tree.parent, tree.name))
