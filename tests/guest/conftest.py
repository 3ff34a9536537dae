"""These tests need root in a kernel that has netem and every qdisc, so each is passed on to pytest inside a guest.

The guest's clock is virtual: a test that waits must sleep or block, and one that spins never ends. Fixtures would
also run outside, so the tests here use none.
"""

import pytest

from testbed.backends.kernel import cache
from testbed.backends.virtual.backend import least_used_core
from testbed.backends.virtual.guest import Guest

_MEMORY_BYTES = 2**31


@pytest.fixture(scope="session")
def guest():
    with least_used_core() as core:
        booted = Guest(cache.find(), _MEMORY_BYTES, core, main="tests.guest.inside:main")
        try:
            yield booted
        finally:
            booted.close()


@pytest.fixture(autouse=True)
def _pass_on(request, guest):
    def run_inside():
        guest.send("test", name=request.node.nodeid)
        failure = guest.receive()["failure"]
        if failure:
            pytest.fail(failure, pytrace=False)

    request.node.runtest = run_inside
