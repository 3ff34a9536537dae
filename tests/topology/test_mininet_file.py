import pytest

import testbed
from testbed.core.errors import InputError
from tests.topology.support import load

RACK = """from mininet.topo import Topo
class Rack(Topo):
    def build(self, n=4):
        print("building")
        self.addSwitch("s1")
        for i in range(n):
            self.addLink(self.addHost(f"h{{i}}"), "s1", {options})
        {more}
"""


def rack(folder, options="bw=100", more=""):
    (path := folder / "rack.py").write_text(RACK.format(options=options, more=more))
    return str(path)


def test_the_options_of_tclink(tmp_path, capsys):
    path = rack(tmp_path, "bw=2.5, delay='5ms', jitter='1ms', loss=2, max_queue_size=10, use_htb=True")
    link = load(flag=path).links[0]
    assert (link.rate_bps, link.delay_s, link.jitter_s, link.loss) == (2.5e6, 5e-3, 1e-3, 0.02)
    assert link.buffer_bytes == 15140
    assert capsys.readouterr().out == ""


def test_a_file_gives_arguments_and_defaults(tmp_path):
    rack(tmp_path, "")
    topology = load('kind = "mininet"\nclass = "rack.py:Rack"\nrate = "1gbit"\narguments.n = 11', folder=tmp_path)
    assert topology.hosts == tuple(f"h{index}" for index in range(11))
    assert {link.rate_bps for link in topology.links} == {1e9}


def test_a_class_in_the_old_style(tmp_path):
    (tmp_path / "old.py").write_text(
        "from mininet.topo import Topo\nfrom mininet.link import TCLink\nclass Old(Topo):\n"
        "    def __init__(self):\n        Topo.__init__(self, lopts={'bw': 10, 'cls': TCLink})\n"
        "        self.addLink(self.addHost('a'), self.addHost('b'))\n"
    )
    assert load('preset = "old.py"', hosts=2, folder=tmp_path).links[0].rate_bps == 1e7


@pytest.mark.parametrize(
    ("options", "more", "name", "message"),
    [
        ("bw=10, use_tbf=True", "", "", "'use_tbf' is not supported"),
        ("bw='10'", "", "", "bw should be a number"),
        ("bw=10, delay=5", "", "", "delay: '5' has no unit"),
        ("bw=10, loss=100", "", "", "under 100%"),
        ("", "", "", "--topology: .* has no rate"),
        ("bw=10", "self.addHost('h0')", "", "2 nodes are called 'h0'"),
        ("bw=10", "self.addHost('x', cpu=0.5)", "", "CPU limits"),
        ("bw=10", "self.addLink('h0', 's2')", "", "unknown node 's2'"),
        ("bw=10", "1 / 0", "", "rack.py, line 8: ZeroDivisionError"),
        ("bw=10", "raise SystemExit(1)", "", "SystemExit"),
        ("bw=10", "(", "", "SyntaxError"),
        ("bw=10", "", ":Rak", "Did you mean 'Rack'"),
    ],
)
def test_refusals(tmp_path, options, more, name, message):
    with pytest.raises(InputError, match=message):
        load(flag=rack(tmp_path, options, more) + name)


POD = """import argparse, atexit, functools, os, pathlib, subprocess
from mininet.link import Link, TCIntf, TCLink
from mininet.net import Mininet
from mininet.node import CPULimitedHost, Host, Node, RemoteController
from mininet.nodelib import NAT
from mininet.topo import Topo
from mininet.util import custom
MARK = pathlib.Path(__file__).with_name("mark")
class Pod(Topo):
    def build(self, n=2, mbit=10, **link):
        self.addSwitch("s1")
        for i in range(n):
            self.addLink(self.addHost(f"h{i}"), "s1", **(link or {"bw": mbit}))
"""


def pod(folder, more, choice=""):
    (path := folder / "pod.py").write_text(POD + more)
    return load(flag=f"{path}{choice}", hosts=2)


def shape(topology):
    return len(topology.hosts), {link.rate_bps / 1e6 for link in topology.links}


@pytest.mark.parametrize(
    ("topos", "choice", "expected"),
    [
        ("{'big': lambda: Pod(6, 400)}", "", (6, {400})),
        ("{'big': lambda: Pod(6, 400)}", ":Pod", (2, {10})),
        ("{'a': Pod, 'b': lambda n, mbit: Pod(2 * n, mbit)}", ":b,3,mbit=2.5", (6, {2.5})),
        ("{'a': Pod}", ",5,7", (5, {7})),
    ],
)
def test_topos_and_arguments_as_mn_reads_them(tmp_path, topos, choice, expected):
    assert shape(pod(tmp_path, f"topos = {topos}", choice)) == expected


def test_arguments_that_no_entry_takes_go_to_the_class(tmp_path):
    (tmp_path / "pod.py").write_text(POD + "topos = {'a': lambda: Pod()}")
    with pytest.warns(UserWarning, match="go to the class Pod"):
        assert shape(load('kind = "mininet"\nclass = "pod.py"\narguments.n = 5', folder=tmp_path)) == (5, {10})


@pytest.mark.parametrize(
    "link",
    [
        "cls=custom(TCLink, bw=30, delay='2ms'), bw=1",
        "cls=functools.partial(TCLink, bw=1, delay='2ms'), bw=30",
        "cls=Slow",
        "intf=custom(TCIntf, bw=30, delay='2ms')",
        "params1={'bw': 30, 'ip': '10.0.0.1/8'}, params2={'bw': 30}, delay='2ms'",
    ],
)
def test_settings_that_a_link_class_carries(tmp_path, link):
    slow = "class Slow(TCLink):\n    def __init__(self, *a, **k): super().__init__(*a, bw=30, delay='2ms', **k)\n"
    topology = pod(tmp_path, f"{slow}topos = {{'a': lambda: Pod({link})}}")
    assert {(link.rate_bps, link.delay_s) for link in topology.links} == {(30e6, 2e-3)}


ROUTED = """
class Forwarder(Host):
    def config(self, **options):
        self.cmd("sysctl -w net.ipv4.ip_forward=1")
class Box(Node): pass
def routed():
    topo = Topo()
    topo.addLink(topo.addNode("nat0", cls=NAT), topo.addHost("r", cls=%s))
    for i in range(5):
        topo.addLink(topo.addHost(f"h{i}"), "r", bw=20)
    return topo
topos = {"routed": routed}
"""


@pytest.mark.filterwarnings("ignore:.*count as routers")
@pytest.mark.parametrize("router", ["Forwarder", "Box", "custom(NAT, subnet='10.0/8')"])
def test_routers_forward_and_gateways_are_left_out(tmp_path, router):
    topology = pod(tmp_path, ROUTED % router)
    assert (topology.hosts, topology.switches) == (("h0", "h1", "h2", "h3", "h4"), ("r",))
    assert shape(topology) == (5, {20})


def test_a_script_gets_no_arguments_and_stops_before_its_network(tmp_path):
    script = """
parser = argparse.ArgumentParser()
parser.add_argument("-n", type=int, default=3)
atexit.register(MARK.touch)
Mininet.init = MARK.touch
controller = RemoteController('c0')
try:
    Mininet(Pod(parser.parse_args().n, loss=0), link=custom(TCLink, bw=70), build=False)
except Exception:
    pass
MARK.touch()
"""
    with pytest.warns(UserWarning, match="only up to line 21"):
        assert shape(pod(tmp_path, script)) == (3, {70})
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("os.system(f'touch {MARK}')", "line 14: it runs the command 'touch"),
        ("from mininet.clean import sh; sh(f'touch {MARK}')", "line 14: it runs the command .*__main__"),
        ("topos = {'a': Pod, 'b': Pod}", "it defines a, b. Choose one"),
        ("topos = {'a': lambda: None}", "should return a Topo"),
        ("topos = {'a': lambda: Pod(params1={'bw': 5})}", "h0 to s1: its two ends differ in 'bw'"),
        ("topos = {'a': Pod}; hosts = {'default': custom(CPULimitedHost, cpu=0.1)}", "CPU limits"),
        (
            "class Own(TCIntf):\n    def config(self, **_): self.cmd('tc qdisc show')\n"
            "topos = {'a': lambda: Pod(intf=Own)}",
            "its class runs 'tc qdisc show'",
        ),
        ("os._exit(3)", "ended with status 3"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        pod(tmp_path, more)
    assert not (tmp_path / "mark").exists()


def test_a_sweep_runs_the_file_once(tmp_path):
    counted = "topos = {'a': lambda: Pod(4, loss=0)}\nwith MARK.open('a') as file: file.write('x')"
    (path := tmp_path / "pod.py").write_text(POD + counted)
    testbed.sweep(topology=path, workers=[2, 4], rate=["1gbit", "2gbit"], policies=["overlap"], predict=True)
    assert (tmp_path / "mark").read_text() == "x"


def test_hosts_that_are_all_outside_namespaces_are_still_hosts(tmp_path):
    path = rack(tmp_path, more="[self.nodeInfo(host).update(inNamespace=False) for host in self.hosts()]")
    assert load(flag=path).hosts == ("h0", "h1", "h2", "h3")


def test_a_node_that_shapes_its_own_link_is_named(tmp_path):
    path = rack(tmp_path, more="self.nodeInfo('h0')['cls'] = Slow")
    with (tmp_path / "rack.py").open("a") as file:
        file.write(
            "from mininet.node import Host\nclass Slow(Host):\n    def config(self, **options):\n"
            "        self.cmd(f'tc qdisc add dev {self.name}-eth0 root netem rate 1mbit')\n"
        )
    with pytest.warns(UserWarning, match="tc commands of Slow are ignored"):
        load(flag=path)
