import platform

import pytest

from tests.backends.kernel.stand_ins import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("user-mode Linux exists only for x86")
    made = Machine(tmp_path)
    monkeypatch.setenv("TESTBED_CACHE", str(made.cache.parent))
    monkeypatch.setenv("PATH", f"{made.programs}:/usr/bin:/bin")
    return made
