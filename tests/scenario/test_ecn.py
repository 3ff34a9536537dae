"""Which ports mark with ECN, and the settings that are refused."""

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.scenario.resolve import resolve
from testbed.schema.scaling import Scaling
from testbed.schema.topology import Topology
from testbed.topology.packets import largest_packet_bytes

RACK = """
from mininet.topo import Topo

class Rack(Topo):
    def build(self):
        switch = self.addSwitch("s0")
        self.addLink(self.addHost("h0"), switch, bw=1000, enable_ecn=True)
        self.addLink(self.addHost("h1"), switch, bw=1000, enable_ecn=False)
        self.addLink(self.addHost("h2"), switch, bw=1000, ecn="50kB")
"""


def thresholds(scenario=None, **options):
    topology = resolve(scenario, {"workers": 2, **options}).topology
    assert Topology.model_validate_json(topology.model_dump_json()).links == topology.links
    return {f"{port.node}>{port.peer}": size for port in topology.ports if (size := topology.ecn_bytes(port))}


def written(folder, text, name="scenario.toml"):
    (path := folder / name).write_text(text)
    return str(path)


@pytest.mark.parametrize(
    ("sides", "ports"),
    [(None, "s0>h0 s0>h1"), ("hosts", "h0>s0 h1>s0"), ("both", "h0>s0 h1>s0 s0>h0 s0>h1")],
)
def test_the_flags_choose_the_threshold_and_the_ports(sides, ports):
    assert thresholds(ecn="100kB", ecn_at=sides) == dict.fromkeys(ports.split(), 100_000)


def test_a_link_has_its_own_threshold_or_none(tmp_path):
    links = '{ a = "s0", b = "s1", ecn = "30kB" }, { a = "h1", b = "s1", ecn = "off" }'
    path = written(tmp_path, f'[topology]\npreset = "dumbbell"\necn = "90kB"\nlinks = [{links}]')
    assert thresholds(path) == {"s0>h0": 90_000, "s0>s1": 30_000, "s1>s0": 30_000}
    assert thresholds(path, ecn="off") == {"s0>s1": 30_000, "s1>s0": 30_000}


def test_mininets_enable_ecn_marks_at_both_ends(tmp_path):
    found = thresholds(topology=written(tmp_path, RACK, "rack.py"))
    assert found == {"h0>s0": 30_000, "s0>h0": 30_000, "s0>h2": 50_000}


def test_nothing_marks_inside_a_machine():
    assert thresholds(ecn="100kB", ecn_at="both", workers=4, gpus_per_machine=2).keys() == {
        "m0>s0", "s0>m0", "m1>s0", "s0>m1"
    }  # fmt: skip


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"congestion_control": "dctcp"}, "dctcp is only Reno where no port marks"),
        ({"congestion_control": "dctcp", "ecn": "off"}, "dctcp is only Reno where no port marks"),
        ({"ecn": "65"}, "less than one packet|no threshold"),
        ({"ecn": "on"}, "'on' is no threshold"),
        ({"ecn": "1kB"}, "less than one packet"),
        ({"ecn": "1GB"}, "beyond the limit"),
        ({"ecn": "100kB", "buffer": "100kB"}, "its buffer of 100 kB never reaches"),
        ({"ecn_at": "both"}, "needs a threshold"),
    ],
)
def test_a_setting_that_would_not_mark_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        resolve(None, options)


def test_links_without_a_switch_need_their_hosts_to_mark(tmp_path):
    pair = 'kind = "links"\nrate = "1gbit"\nhosts = ["a", "b"]\nlinks = [{ a = "a", b = "b" }]'
    path = written(tmp_path, pair, "pair.toml")
    with pytest.raises(InputError, match="no port would mark"):
        thresholds(topology=path, ecn="30kB")
    assert thresholds(topology=path, ecn="30kB", ecn_at="hosts") == {"a>b": 30_000, "b>a": 30_000}


def test_a_schedule_cannot_shrink_a_buffer_below_its_threshold(tmp_path):
    path = written(tmp_path, '[topology]\necn = "90kB"\nschedule = [{ at = "1s", buffer = "50kB" }]')
    with pytest.raises(InputError, match=r"from 1 s on.*never reaches"):
        resolve(path, {})


def test_marking_bounds_the_packets_and_lets_only_some_senders_be_slowed():
    marking = {name: resolve(None, {"ecn": "80kB", "congestion_control": name}) for name in ("dctcp", "cubic")}
    assert [scenario.cannot_be_slowed for scenario in marking.values()] == [False, True]
    assert not marking["dctcp"].steady
    assert largest_packet_bytes(marking["dctcp"].topology, Scaling(), 1.0) == 10_000


def test_a_prediction_says_that_it_leaves_marks_out():
    plain, marking = (testbed.predict(policies=["overlap"], ecn=ecn).policies[0] for ecn in (None, "100kB"))
    assert marking.predicted_ms == pytest.approx(plain.predicted_ms)
    assert [text[:15] for text in marking.idealised if text not in plain.idealised] == ["ECN is left out"]
