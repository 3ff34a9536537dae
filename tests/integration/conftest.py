import pytest

from testbed.backends.virtual.backend import POOL

pytest.register_assert_rewrite("tests.integration.support")


@pytest.fixture(scope="session", autouse=True)
def _guests_stay_alive():
    """A guest takes several times as long to boot as a small run takes."""
    with POOL:
        yield
