"""The host model that `bench` measures in the emulation is the one that was imposed."""

import pytest

import testbed


def test_bench_finds_the_hosts_that_were_imposed(tmp_path):
    said, out = [], tmp_path / "out"
    hosts = {"flow_limit": "3gbit", "host_limit": "8gbit", "collective_cost": "1ms", "step_cost": "300us"}
    once = {"clock": "virtual", "repeats": 1, "iterations": 1, "seed": 1}
    result = testbed.bench(sizes=["1MB"], workers=3, out=out, progress=said.append, **hosts, **once)
    found = testbed.load_scenario(host_model=out).topology.host_model
    assert dict(found) == pytest.approx(dict(result.scenario.topology.host_model), rel=0.03)
    assert (out / "host.toml").read_text().startswith("# Measured in the emulation on the virtual clock")
    assert said[-1].endswith(f"--host-model {out}")
