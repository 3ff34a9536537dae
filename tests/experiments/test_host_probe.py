"""The fit of a host model to a probe's times, its file, and a probe that fails."""

from unittest import mock

import pytest

import testbed
from testbed.analysis.host_fit import fit_hosts, host_file
from testbed.experiments.host_probe import write_host_model
from testbed.experiments.platforms import RealClock
from testbed.schedulers.host_probe import HostTimes
from testbed.schema.host import HostModel
from testbed.schema.result import RealHosts
from tests.support import ROOT

SIZE = 16_000_000
PAYLOAD = 1448 / 1514


def times(one=9.5, two=9.5, many=9.5, *, tiny_s=0.0, pair_s=0.0, ranks=4):
    """Those of lanes that together carry so many Gbit/s of payload."""
    gbit = 8 * SIZE * 2 * (ranks - 1) / ranks / 1e9
    large_s = (tiny_s + count * gbit / rate for count, rate in ((2, one), (2, two), (8, many)))
    return HostTimes(32, tiny_s, pair_s, SIZE, *large_s)


def fitted(measured, emulator_s=0.0, **options):
    return fit_hosts(testbed.load_scenario(**{"workers": 4, "rate": "10gbit"} | options), measured, emulator_s)


@pytest.mark.parametrize(
    ("tiny_us", "pair_us", "options", "expected_us"),
    [
        (500, 300, {}, (200, 50)),
        (1700, 700, {"delay": "100us"}, (200, 50)),  # each of 6 or 2 steps has a round trip of 200 µs
        (560, 320, {"emulator_s": 60e-6}, (200, 50)),
        (500, 600, {}, (500, 0)),  # whatever the pair took, the costs add up to the time among all ranks
        (600, 100, {}, (0, 100)),
        (500, 300, {"delay": "1ms"}, (0, 0)),
        (500, None, {"workers": 2}, (500, 0)),
    ],
)
def test_tiny_all_reduces_give_the_costs(tiny_us, pair_us, options, expected_us):
    model = fitted(times(tiny_s=tiny_us / 1e6, pair_s=pair_us and pair_us / 1e6), **options)
    assert (1e6 * model.collective_s, 1e6 * model.step_s) == pytest.approx(expected_us, abs=0.5)


@pytest.mark.parametrize(
    ("carried", "options", "flow", "host"),
    [
        ((9.5, 9.5, 9.5), {}, None, None),
        ((9.0, 9.5, 9.1), {}, None, None),
        ((5, 9.5, 9.5), {}, 5, None),
        ((5, 8, 8), {}, 5, 8 / PAYLOAD),
        ((6, 6, 6), {}, None, 6 / PAYLOAD),
        ((0.5, 1, 4), {}, 0.5, None),  # even eight connections are held only by their own limit
        ((1, 1, 4), {}, None, None),  # gloo's window, under a delay that nobody stated
        ((8, 8, 8), {"delay": "2ms"}, None, None),  # slow start may explain that
        ((6, 6, 6), {"host_limit": "6.3gbit"}, None, 6 / PAYLOAD),  # the stored links hide their own rate
        ((20, 20, 20), {}, None, None),
    ],
)
def test_a_limit_is_found_only_where_it_shows(carried, options, flow, host):
    model = fitted(times(*carried, tiny_s=0.001), **options)
    expected = tuple(gbit and pytest.approx(1e9 * gbit, rel=0.003) for gbit in (flow, host))
    assert (model.flow_limit_bps, model.host_limit_bps) == expected


def test_all_reduces_that_mostly_wait_to_start_give_no_limit():
    model = fitted(times(5, 8, 8, tiny_s=0.1, pair_s=0.1))
    assert model == HostModel(collective_s=0.1)


@pytest.mark.parametrize(
    ("measured", "options"),
    [
        (times(5, 8, 8, tiny_s=5e-4, pair_s=3e-4), {"host_latency": "10us", "piece_cost": "1ms"}),
        (times(ranks=2, tiny_s=5e-4, pair_s=None), {"workers": 2}),
        (times(), {}),
    ],
)
def test_the_file_loads_as_the_model_and_keeps_what_cannot_be_measured(tmp_path, measured, options):
    model = fitted(measured, **options)
    text = host_file(model, measured, options.get("workers", 4), "on real hosts")
    (tmp_path / "host.toml").write_text(text, encoding="utf-8")
    assert testbed.load_scenario(host_model=tmp_path).topology.host_model == model
    assert (model.latency_s, model.piece_s) == ((1e-5, 1e-3) if "piece_cost" in options else (0, 0))
    assert "piece_cost and host_latency cannot be measured" in text


def test_real_hosts_are_probed_unshaped_and_a_failure_is_only_told(tmp_path):
    hosts = RealHosts(shaped=True, ranks=(), carried_bps=1e9, limits=())
    result = testbed.load_result(ROOT / "tests/fixtures/format-1/result.json")
    backend, said = mock.Mock(**{"run.side_effect": testbed.RunError("a rank died")}), []
    write_host_model(
        result.model_copy(update={"folder": str(tmp_path), "hosts": hosts}), RealClock(), backend, said.append
    )
    assert backend.run.call_args.args[0].unshaped
    assert said[-1] == "The result is stored, but the host model is not: a rank died"
    assert list(tmp_path.iterdir()) == []
