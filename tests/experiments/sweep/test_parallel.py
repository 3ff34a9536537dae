"""A sweep outlives the processes that predict for it."""

import os
import signal

import pytest

import testbed
from testbed import sweep
from testbed.core.concurrency import spread
from testbed.core.errors import RunError
from testbed.simulator.predict import Simulator


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


@pytest.fixture
def die():
    """Ends a worker, and never the test's own process."""
    parent, handler = os.getpid(), signal.signal(signal.SIGTERM, signal.default_int_handler)  # as the command does

    def end(how=signal.SIGKILL):
        assert os.getpid() != parent
        os.kill(os.getpid(), how)

    yield end
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_work_of_a_killed_process_is_done_again(tmp_path, die, how):
    def square(number):
        if number == 20 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die(how)
        return number**2

    assert spread(square, range(40)) == [number**2 for number in range(40)]
    assert (tmp_path / "died").exists()


def test_work_that_cannot_be_left_out_ends_with_an_error(die):
    with pytest.raises(RunError, match="killed"):
        spread(lambda number: number == 20 and die(), range(40))


def test_a_point_that_always_kills_its_process_fails_alone(tmp_path, monkeypatch, die):
    forecast = Simulator.forecast

    def fatal_at_one_rate(model, policy):
        return die() if model.scenario.topology.links[0].rate_bps == 20e9 else forecast(model, policy)

    monkeypatch.setattr(Simulator, "forecast", fatal_at_one_rate)
    rates = [f"{gbit}gbit" for gbit in range(15, 47)]
    sweep(predict=True, rate=rates, policies=["overlap"], out=tmp_path / "out")
    stored = testbed.load_result(tmp_path / "out")
    (failed,) = [point for point in stored.points if point.status != "predicted"]
    assert (stored.status, len(stored.points), failed.settings["rate"]) == ("failed", 32, "20gbit")
    assert "killed" in failed.error
