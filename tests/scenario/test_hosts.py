"""The options of the host model, of TCP and of the all-reduce, and the presets of real clusters."""

from types import SimpleNamespace

import pytest

import testbed
from testbed.scenario.options import DEFAULT_POLICIES
from testbed.scenario.resolve import resolve
from testbed.schema.host import HostModel
from testbed.schema.scenario import Scenario
from testbed.schema.workload import Layer, Training, Workload

HOST = '[host]\nflow_limit = "2gbit"\nhost_latency = "30us"\nstep_cost = "5us"\n'
WRITTEN = HostModel(flow_limit_bps=2e9, latency_s=30e-6, step_s=5e-6)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "host.toml").write_text(HOST)
    return path


def hosts(scenario=None, **options):
    return dict(testbed.load_scenario(scenario, **options).topology.host_model)


def test_a_flag_sets_one_term_and_a_host_model_replaces_them_all(file):
    assert hosts(file, piece_cost="1ms") == pytest.approx(dict(WRITTEN) | {"piece_s": 1e-3})
    assert hosts(file, host_model="ideal", host_limit="3gbit") == dict(HostModel(host_limit_bps=3e9))
    assert hosts("hkbu-10g", host_model=file) == hosts(host_model=file.parent) == hosts(file)


def test_a_preset_s_hosts_win_over_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "aws-ec2").mkdir()
    assert hosts(host_model="aws-ec2") == hosts("aws-ec2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_model": "idel"}, "--host-model: 'idel' is neither .* Did you mean 'ideal'"),
        ({"host_model": "default"}, r"--host-model: default has no \[host\] table"),
        ({"host_model": "."}, "--host-model: the folder . has no host.toml"),
        ({"host_model": "bare.toml"}, r"bare.toml, line 1, flow_limit: .* It belongs under \[host\]"),
        ({"flow_limit": "5"}, "--flow-limit: '5' has no unit"),
        ({"tcp": "linux"}, "--tcp: unknown name 'linux'"),
        ({"algorithm": "nccl"}, "--algorithm: unknown name 'nccl'"),
        ({"algorithm": "hierarchical", "gpus_per_machine": 3}, "--algorithm: hierarchical needs equally many"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bare.toml").write_text('flow_limit = "1gbit"')
    with pytest.raises(testbed.InputError, match=message):
        testbed.load_scenario(**options)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, {"overlap-lanes", "striped"}),
        ({"rate": "1gbit"}, set()),
        ({"gpus_per_machine": 4}, set()),
        ({"policies": list(DEFAULT_POLICIES)}, set()),
    ],
)
def test_the_default_policies_get_controls_where_a_flow_limit_binds(options, added):
    policies = testbed.load_scenario(flow_limit="5gbit", **options).policies
    assert {policy.name for policy in policies} == {*DEFAULT_POLICIES, *added}


@pytest.mark.parametrize(("limit", "rate_bps", "settled"), [("5gbit", 8.4e8, True), ("100mbit", 1e8, False)])
def test_a_trained_model_s_rate_is_settled_only_if_the_hosts_allow_it(limit, rate_bps, settled):
    layers = (Layer(name="a", bytes=10**7, forward_ms=40, backward_ms=60),)
    workload, training = Workload(name="m", source="", layers=layers), Training.model_construct()
    options = {"train": "cnn", "host_limit": limit}
    scenario = resolve(None, options, profiler=lambda *_: SimpleNamespace(workload=workload, training=training))
    assert (scenario.topology.uplink("h0").rate_bps, bool(scenario.description)) == (rate_bps, settled)


def test_the_flag_for_tcp_wins_over_the_file():
    assert testbed.load_scenario("aws-ec2").tcp.stock
    assert testbed.load_scenario(tcp="stock").tcp.stock
    assert not testbed.load_scenario("aws-ec2", tcp="tuned").tcp.stock


@pytest.mark.parametrize("preset", ["aws-ec2", "hkbu-10g", "hkbu-100g-tcp"])
def test_a_cluster_keeps_its_hosts_under_other_flags_and_in_what_is_stored(preset):
    own = testbed.load_scenario(preset)
    other = testbed.load_scenario(preset, workers=16, workload="bert", topology="leaf-spine", rate="1gbit")
    stored = Scenario.model_validate_json(other.model_dump_json())
    assert (stored.topology.host_model, stored.tcp) == (own.topology.host_model, own.tcp)
    assert (stored.jobs[0].algorithm, stored.jobs[0].workers) == (own.jobs[0].algorithm, 16)
    assert len(stored.topology.machines) == (4 if own.topology.machines else 0)
    assert stored.topology.uplink("h0").rate_bps == 1e9
