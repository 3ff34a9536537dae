import pytest

from testbed.errors import InputError
from tests.topos.support import load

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
