"""A prediction may be larger than a measurement."""

import pytest

import testbed
from testbed import api
from testbed.core.errors import InputError
from testbed.experiments.exec.setting import load_setting

POINTER = r"beyond the limit of .* for a measurement.* `testbed predict`"


@pytest.mark.parametrize(
    ("topology", "gpus", "algorithm", "bytes_on_a_link"),
    [
        ("leaf-spine", 8, "ring", 2 * 1023 / 1024),
        ("fat-tree", 1, "pipelined-ring", 2 * 1023 / 1024),
        ("star", 8, "hierarchical", 2 * 127 / 128),
        ("star", 1, "tree", 2),
    ],
)
def test_1024_workers_send_what_their_algorithm_must(topology, gpus, algorithm, bytes_on_a_link):
    options = {"topology": topology, "gpus_per_machine": gpus, "algorithm": algorithm, "policies": ["serial"]}
    workload = testbed.predict(workers=1024, rate="100gbit", **options).workload
    assert workload.transfer_ms / 1000 == pytest.approx(bytes_on_a_link * workload.bytes / 12.5e9 * 1514 / 1448)


def test_a_sweep_that_only_predicts_may_be_as_large():
    (point,) = testbed.sweep(predict=True, workers=300, policies=["serial"]).points
    assert point.policies[0].predicted_ms


@pytest.mark.parametrize("measure", [testbed.compare, testbed.bench, testbed.sweep])
@pytest.mark.parametrize("options", [{"workers": 129}, {"workers": 128, "inside": "1tbit", "gpus_per_machine": 1}])
def test_a_measurement_is_refused_before_anything_is_stored(measure, options, tmp_path):
    with pytest.raises(InputError, match=POINTER):
        measure(**options, out=tmp_path / "result")
    assert not (tmp_path / "result").exists()


def test_so_is_one_of_a_resolved_scenario_or_of_a_command(tmp_path):
    scenario = testbed.load_scenario(workers=129)
    for measure in (testbed.compare, testbed.bench):
        with pytest.raises(InputError, match=POINTER):
            measure(scenario, out=tmp_path / "result")
    with pytest.raises(InputError, match=POINTER):
        load_setting(None, {"workers": 129})


def test_a_model_is_not_profiled_first(monkeypatch):
    monkeypatch.setattr(api, "_profiled", None)
    with pytest.raises(InputError, match=POINTER):
        testbed.compare(train="mlp", workers=129)
