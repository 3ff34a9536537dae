"""A guest's kernel that sleeps for ever uses no processor time, so no limit on that ends it."""

import subprocess
import sys

import psutil
import pytest

from testbed.backends.virtual import guest
from testbed.core.errors import RunError
from tests.namespaces import wait_until

PARENT = "import os, sys\nif os.fork(): print(flush=True)\nsys.stdin.read()"
ON_A_FUTEX = "import threading\nprint(flush=True)\nthreading.Event().wait()"


def test_it_may_wait_for_a_file_until_one_of_its_processes_is_dead(tmp_path, monkeypatch):
    monkeypatch.setattr(guest, "_PERIOD_S", 0)
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        kernel = psutil.Process(parent.pid)
        (child,) = kernel.children()
        watcher = guest.Watch(kernel, tmp_path / "console", 2**30, tmp_path)

        def look():
            for _ in range(10):
                watcher.check()

        wait_until(lambda: kernel.status() == child.status() == psutil.STATUS_SLEEPING)
        look()
        child.kill()
        wait_until(lambda: (kernel.status(), child.status()) == (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE))
        with pytest.raises(RunError, match="killed from outside"):
            look()


def test_it_is_named_if_it_awaits_a_process_that_left_no_zombie(tmp_path, monkeypatch):
    monkeypatch.setattr(guest, "_PERIOD_S", 0)
    with subprocess.Popen([sys.executable, "-c", ON_A_FUTEX], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            kernel = psutil.Process(process.pid)
            watcher = guest.Watch(kernel, tmp_path / "console", 2**30, tmp_path)
            with pytest.raises(RunError, match="killed from outside"):
                wait_until(watcher.check)
        finally:
            process.kill()


def test_it_is_named_if_it_stays_busy_after_losing_a_process(tmp_path, monkeypatch):
    monkeypatch.setattr(guest, "_PERIOD_S", 0)
    console = tmp_path / "console"
    watcher = guest.Watch(psutil.Process(), console, 2**30, tmp_path)  # this process is busy whenever it looks

    def look():
        for _ in range(10):
            watcher.check()

    look()
    console.write_text("wait_stub_done_seccomp : failed to wait for stub, pid = -1, errno = 0\n")
    with pytest.raises(RunError, match="killed from outside"):
        look()
