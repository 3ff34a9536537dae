"""What a measurement stores, for each way in which it can end."""

from types import SimpleNamespace

import pytest

import testbed
from testbed.analysis.store import ResultFolder
from testbed.experiments.lifecycle import Lifecycle
from tests.support import ROOT

SAMPLE = testbed.load_result(ROOT / "tests" / "fixtures" / "format-1" / "result.json")


class Experiment:
    """Each of its steps finishes one more policy. After the last, it raises `ending` if it has one."""

    def __init__(self, out, steps, ending=None):
        self.out, self._steps, self._ending = out, steps, ending
        self.finished, self.said, self.on_disk = 0, [], []

    def run(self):
        with ResultFolder(self.out, "test") as folder:
            lifecycle = Lifecycle(folder, self.said.append)
            lifecycle.note_setup(SimpleNamespace(clock="virtual", kernel="7.0"), SAMPLE.calibration, SAMPLE.machine)
            return lifecycle.run(self._run_steps(), self._so_far, kept="Kept.")

    def _run_steps(self):
        for _ in range(self._steps):
            self.finished += 1
            yield
            self.on_disk.append(stored(self.out))
        if self._ending:
            raise self._ending

    def _so_far(self, header):
        own = {"policies": SAMPLE.policies[: self.finished]}
        return testbed.Result(**dict(SAMPLE) | header | own) if self.finished else None


def stored(out):
    result = testbed.load_result(out)
    return result.status, len(result.policies)


def test_each_step_is_on_disk_before_the_next_begins(tmp_path):
    experiment = Experiment(tmp_path, 2)
    result = experiment.run()
    assert experiment.on_disk == [("unfinished", 1), ("unfinished", 2)]
    assert (stored(tmp_path), experiment.said) == (("complete", 2), [])
    assert result == testbed.load_result(tmp_path)
    assert (result.clock, result.kernel) == ("virtual", "7.0")
    assert 0 < result.setup_s < result.wall_s


def test_a_failure_keeps_what_had_finished_and_carries_it(tmp_path):
    experiment = Experiment(tmp_path, 1, testbed.RunError("rank 1 died"))
    with pytest.raises(testbed.RunError) as raised:
        experiment.run()
    assert (stored(tmp_path), experiment.said) == (("failed", 1), ["Kept."])
    assert raised.value.result == testbed.load_result(tmp_path)
    assert raised.value.result.error == "rank 1 died"


def test_ctrl_c_keeps_what_had_finished(tmp_path):
    experiment = Experiment(tmp_path, 1, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        experiment.run()
    assert (stored(tmp_path), experiment.said) == (("interrupted", 1), ["Kept."])


@pytest.mark.parametrize("ending", [testbed.RunError, KeyboardInterrupt])
def test_an_end_before_anything_has_finished_leaves_nothing(tmp_path, ending):
    experiment = Experiment(tmp_path / "new" / "out", 0, ending())
    with pytest.raises(ending):
        experiment.run()
    assert (list(tmp_path.iterdir()), experiment.said) == ([], [])
