import os

import pytest

from testbed.backends.virtual.backend import POOL
from testbed.experiments import compare
from tests.processes import CORES, on_all_cores

pytest.register_assert_rewrite("tests.integration.support")


@pytest.fixture(scope="session", autouse=True)
def _guests_stay_alive():
    """A guest takes several times as long to boot as a small run takes."""
    with POOL:
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_cores():
    """Each worker of xdist keeps to its share of the cores. Otherwise each would boot a guest on every core."""
    number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    os.sched_setaffinity(0, CORES[number::workers] or CORES)
    yield
    on_all_cores()


@pytest.fixture
def no_report(monkeypatch):
    """For results of a kind that other tests draw. Drawing takes as long as a small run."""
    monkeypatch.setattr(compare, "report_beside", lambda *_: None)
