import pytest
from hypothesis import settings

from testbed.schedulers import SCHEDULERS
from tests.toy_schedulers import TOYS

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("repeatable")

# These run only when they are named, as `scripts/test --slow` does.
collect_ignore = ["install", "vagrant"]


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `scripts/test` runs it only with --slow")


@pytest.fixture
def toys(monkeypatch):
    for name, scheduler in TOYS.items():
        monkeypatch.setitem(SCHEDULERS, name, scheduler)
