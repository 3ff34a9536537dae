import pytest

from testbed import validity


@pytest.fixture(autouse=True)
def _no_retries(request, monkeypatch):
    """Only the tests of trust need them. On a noisy machine they would make the others several times as long."""
    if request.path.name != "test_trust.py":
        monkeypatch.setattr(validity, "RETRIES", {})
