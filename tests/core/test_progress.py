"""What a long prediction tells while it runs, and what can be told before it."""

import itertools
import re
import subprocess
from types import SimpleNamespace

import pytest

import testbed
from testbed.core import progress
from testbed.simulator.predict import Simulator
from tests.support import COMMAND, policy_of


def clock_of(monkeypatch, step_s):
    """It advances whenever it is read."""
    readings = itertools.count(step=step_s)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(readings)))


def test_a_long_prediction_says_where_it_is(monkeypatch):
    clock_of(monkeypatch, 0.3)
    lines = []
    options = {"policies": ["serial", "net-fair"], "compute_jitter": "5%", "repeats": 3, "iterations": 4}
    testbed.predict(progress=lines.append, **options)
    assert lines[0].startswith("Simulating for 2 s: ")
    assert any(re.search(r"net-fair \(policy 2 of 2\), repeat \d of 3, iteration \d\.$", line) for line in lines)


def test_a_quick_prediction_says_nothing(monkeypatch):
    clock_of(monkeypatch, 1e-4)
    lines = []
    with progress.reporting(lines.append):
        testbed.predict()
    assert not lines


def test_python_is_silent_without_a_listener(monkeypatch, capfd):
    clock_of(monkeypatch, 0.9)
    testbed.predict()
    assert capfd.readouterr() == ("", "")


def test_the_command_line_shows_it_on_standard_error():
    command = [*COMMAND, "predict", "--compute-jitter", "5%", "--iterations", "1000", "--repeats", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        line = process.stderr.readline()
        process.kill()
        assert not process.stdout.read()
    assert re.match(r"Simulating for \d+ s: .*\(policy \d of 7\)", line)


def test_a_schedule_that_is_too_long_is_refused_after_a_few_iterations(tmp_path, monkeypatch):
    (path := tmp_path / "late.toml").write_text(
        'kind = "star"\nrate = "10gbit"\n[[schedule]]\nat = "9000s"\nrate = "1gbit"'
    )
    details = []
    monkeypatch.setattr(progress, "tick", lambda detail="": details.append(detail))
    with pytest.raises(testbed.InputError, match="over 5,000 iterations"):
        testbed.predict(topology=path, iterations=3)
    assert any(detail.startswith("iteration") for detail in details)
    assert "iteration 10" not in details


def test_a_plan_is_refused_before_any_policy_is_simulated(monkeypatch):
    scenario = testbed.load_scenario(policies=["serial"])
    policies = (*scenario.policies, policy_of("priority", partition="1kB"))
    monkeypatch.delattr(Simulator, "_simulate")
    with pytest.raises(testbed.InputError, match="choose a larger one"):
        testbed.predict(scenario.model_copy(update={"policies": policies}))
