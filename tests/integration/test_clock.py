"""What is particular to the virtual clock: its repeats, its seeds, and what it refuses."""

import subprocess
import sys

import pytest

import testbed
from testbed.backends.kernel import cache
from tests.integration.support import measure
from tests.support import write_workload

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def small(tmp_path):
    workload = write_workload(tmp_path, [1_200_000, 400_000])
    return {"workload": workload, "workers": 2, "rate": "200mbit", "iterations": 2, "policies": ["overlap"]}


def test_runs_that_agree_stop_at_two_and_still_give_an_interval(tmp_path, small):
    result = measure(out=tmp_path / "out", repeats=None, **small)
    (policy,) = result.policies
    assert len(policy.runs) == 2 < result.scenario.run.repeats
    assert policy.iteration_ms.low < policy.iteration_ms.median < policy.iteration_ms.high
    assert result.kernel == cache.find().release


def test_runs_that_differ_get_all_their_repeats(tmp_path, small):
    result = measure(out=tmp_path / "out", repeats=None, compute_jitter="20%", **small)
    assert len(result.policies[0].runs) == result.scenario.run.repeats


def test_ctrl_c_after_the_first_run_cannot_spoil_an_import_that_saving_needs(tmp_path, small):
    options = small | {"workload": str(small["workload"]), "out": str(tmp_path / "out"), "clock": "virtual"}
    script = f"""
import os, sys, testbed

def progress(_):
    if os.path.exists({str(tmp_path / "out" / "timelines")!r}):  # the first run has ended, and is not yet stored
        sys.modules.setdefault("scipy.special", None)  # from now on it cannot be imported
        raise KeyboardInterrupt

try:
    testbed.compare(progress=progress, **{options})
except KeyboardInterrupt:
    pass
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    result = testbed.load_result(tmp_path / "out")
    assert (result.status, len(result.policies[0].runs)) == ("interrupted", 1)


def test_explicit_repeats_are_honoured(tmp_path, small):
    (policy,) = measure(out=tmp_path / "out", repeats=4, **small).policies
    assert sorted(run.repeat for run in policy.runs) == [1, 2, 3, 4]


def test_one_seed_gives_the_same_times(tmp_path, small):
    def times_ms(folder, seed):
        options = small | {"policies": ["net-newest"], "compute_jitter": "20%", "seed": seed}
        return measure(out=tmp_path / folder, **options).policies[0].runs[0].jobs[0].iterations_ms

    first = times_ms("first", 7)
    assert times_ms("other", 8) != pytest.approx(first, rel=0.01)
    assert times_ms("again", 7) == pytest.approx(first, rel=0.002)


def test_auto_takes_it(tmp_path, small):
    said = []
    measure(out=tmp_path / "out", clock=None, progress=said.append, **small)
    assert sum("on the virtual clock" in line for line in said) == 1


def test_it_is_refused_without_a_kernel(tmp_path, monkeypatch, small):
    monkeypatch.setenv("TESTBED_CACHE", str(tmp_path))
    for command in (testbed.compare, testbed.bench):
        with pytest.raises(testbed.MachineError, match="not built yet; `testbed kernel` builds it"):
            command(clock="virtual", out=tmp_path / "out", workers=2)
    assert not (tmp_path / "out").exists()
