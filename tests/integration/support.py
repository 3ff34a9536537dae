"""Runs on the virtual clock, which never falls back to the real one here."""

import pytest

import testbed

VIRTUAL = {"clock": "virtual", "repeats": 1, "thin": 1, "seed": 1}
PAYLOAD = 1448 / 1514
"""Of the bytes on the wire."""


def measure(scenario=None, *, out, **options):
    """A comparison that must be trusted."""
    return trusted(testbed.compare(scenario, out=out, **VIRTUAL | options))


def trusted(result):
    assert (result.status, result.clock) == ("complete", "virtual")
    assert {policy.name: policy.doubts for policy in result.policies if not policy.trusted} == {}
    assert result.discarded == ()
    return result


def times_ms(result):
    return {policy.name: policy.iteration_ms.median for policy in result.policies}


def assert_as_predicted(result, within=0.01, unless=None):
    """The simulator has no kernel, TCP or gloo. `unless` gives wider bounds for the policies that it idealises."""
    assert times_ms(result) == {
        policy.name: pytest.approx(policy.predicted_ms, rel=(unless or {}).get(policy.name, within))
        for policy in result.policies
    }
