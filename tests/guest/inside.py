"""The first process of the tests' guest: a pytest that runs each test of this folder when it is asked to."""

from pathlib import Path

import pytest

from testbed.backends.virtual import init


def main(scratch):
    with init.started(scratch) as channel:
        # Without conftest.py, the tests run where they are.
        options = ["--noconftest", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
        pytest.main([str(Path(__file__).parent), *options], plugins=[OnRequest(channel)])


class OnRequest:
    def __init__(self, channel):
        self._channel = channel
        self._reports = []

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while True:
            item = items[self._channel.receive()["name"]]
            self._reports.clear()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            # A skip counts as a failure, since CI would pass without having tried the feature.
            failures = [f"{each.outcome}: {each.longreprtext}" for each in self._reports if not each.passed]
            self._channel.send("tested", failure="\n".join(failures))
