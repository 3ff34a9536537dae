import pytest

from testbed.backends.kernel import cache
from testbed.backends.virtual.backend import POOL
from testbed.experiments.sweep import plan, run
from tests.experiments.sweep.support import FakeEmulator


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr(run, "report_beside", lambda *_: None)


@pytest.fixture
def emulator(monkeypatch, tmp_path):
    """A machine without the virtual clock's kernel."""
    monkeypatch.setenv("TESTBED_CACHE", str(tmp_path / "cache"))
    fake = FakeEmulator()
    monkeypatch.setattr(plan, "measure", fake.measure)
    return fake


@pytest.fixture
def build_kernel(emulator, monkeypatch, tmp_path):
    """Call it to give that machine a kernel, whose guests would start."""

    def build():
        monkeypatch.setattr(cache, "find", lambda: cache.Kernel(tmp_path, emulator.guest_kernel, seccomp=True))
        monkeypatch.setattr(POOL, "try_to_boot", lambda *_: None)

    return build
