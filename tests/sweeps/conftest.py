import pytest

from testbed.sweeps import measure, run
from tests.sweeps.support import FakeLab


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr(run, "_report", lambda *_: None)


@pytest.fixture
def lab(monkeypatch):
    fake = FakeLab()
    monkeypatch.setattr(measure, "measure", fake.measure)
    return fake
