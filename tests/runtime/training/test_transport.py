"""`wrap` where the default group is not gloo's, on hosts whose own names resolve to 127.0.1.1."""

import json
import socket
import sys
from types import SimpleNamespace

import psutil
import pytest

from testbed import InputError
from testbed.runtime.training.transport import nccl_interface
from tests.namespaces import linked_hosts

RANK = """
import json, os, socket, sys, warnings
import torch, torch.distributed as dist
import testbed
from testbed.runtime.lanes import connections
from tests.gpu.standin import register_backend

rank = int(sys.argv[1])
for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MASTER_ADDR"):
    os.environ.pop(name, None)
dist.init_process_group(register_backend(f"10.9.0.{rank + 1}"), "tcp://node0:29500", rank=rank, world_size=2)

def train(policy, **environment):
    os.environ.update(environment)
    older, net = {descriptor for descriptor, _ in connections()}, torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(net.weight)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, optimizer = testbed.wrap(net, torch.optim.SGD(net.parameters(), lr=1), policy)
        for _ in range(4):
            model(torch.full((2,), 1.0 + 2 * rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
    kept.append(model)
    return {
        "weights": net.weight.flatten().tolist(),
        "addresses": sorted({each.getsockname()[0] for _, each in connections(older)}),
        "said": [str(each.message) for each in caught if "backend" in str(each.message)],
    }

kept = []
print(json.dumps({
    "name": socket.gethostbyname(socket.gethostname()),
    "ddp": train("ddp"),
    "route": train("overlap"),
    "again": train("serial"),
    "nccl": train("overlap", NCCL_SOCKET_IFNAME="^eth1"),
    "gloo": train("overlap", GLOO_SOCKET_IFNAME="eth1"),
}))
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each host has eth1, which leads to the master, and ib0, which joins the two as well."""
    folder = tmp_path_factory.mktemp("hosts")
    with linked_hosts(2) as hosts:
        hosts[0].sh(f"ip link add ib0 type veth peer name ib0 netns {hosts[1].pid}")
        for rank, host in enumerate(hosts):
            host.sh(f"ip address add 10.8.0.{rank + 1}/24 dev ib0; ip link set ib0 up")
            (folder / f"{rank}").write_text(f"127.0.1.1 node{rank}\n10.9.0.{2 - rank} node{1 - rank}\n")
        own_names = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"']
        started = [
            host.start(*own_names, folder / f"{rank}", sys.executable, "-c", RANK, rank)
            for rank, host in enumerate(hosts)
        ]
        outputs = [each.communicate(timeout=120) for each in started]
    assert [each.returncode for each in started] == [0, 0], outputs
    found = [json.loads(out.splitlines()[-1]) for out, _ in outputs]
    assert [each["name"] for each in found] == ["127.0.1.1"] * 2
    return found


@pytest.mark.parametrize(
    ("case", "subnet", "words"),
    [
        ("route", "10.9.0", "from 10.9.0.1, by the route to 10.9.0.2"),
        ("nccl", "10.8.0", "on ib0, which NCCL_SOCKET_IFNAME selects"),
        ("gloo", "10.9.0", "on eth1, which GLOO_SOCKET_IFNAME names"),
    ],
)
def test_the_lanes_take_the_right_interface(ranks, case, subnet, words):
    assert [each[case]["addresses"] for each in ranks] == [[f"{subnet}.1"], [f"{subnet}.2"]]
    assert [each[case]["weights"] for each in ranks] == [[-8, -8]] * 2
    assert words in ranks[0][case]["said"][0]


def test_the_first_rank_says_once_what_carries_the_gradients(ranks):
    cases = ("ddp", "route", "again")
    assert [[len(each[case]["said"]) for case in cases] for each in ranks] == [[1, 1, 0], [0, 0, 0]]
    for case in ("ddp", "route"):
        assert "backend is standin, and only the policy ddp uses it" in ranks[0][case]["said"][0]


@pytest.fixture
def interfaces(monkeypatch):
    addresses = {
        "lo": ["127.0.0.1"],
        "down0": ["10.0.9.1"],
        "docker0": ["172.17.0.1"],
        "eth10": ["fd00::1", "10.0.10.1"],
        "eth1": ["10.0.1.1"],
        "ib0": ["fe80::1%ib0"],
        "ib1": ["fd01::1"],
    }

    def entry(address):
        return SimpleNamespace(family=socket.AF_INET6 if ":" in address else socket.AF_INET, address=address)

    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {name: map(entry, own) for name, own in addresses.items()})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "down0") for n in addresses})


@pytest.mark.parametrize(
    ("rule", "address"),
    [
        ("eth1", "10.0.10.1"),
        ("=eth1", "10.0.1.1"),
        ("^docker", "10.0.10.1"),
        ("^=docker0,eth10", "10.0.1.1"),
        ("ib,", "fd01::1"),
        ("lo", "127.0.0.1"),
    ],
)
def test_nccls_rules_select_an_interface(interfaces, rule, address):
    assert nccl_interface(rule)[1] == address


@pytest.mark.parametrize("rule", ["=eth", "down", "ib0"])
def test_a_rule_that_selects_nothing_usable_is_refused(interfaces, rule):
    with pytest.raises(InputError, match=f"NCCL_SOCKET_IFNAME={rule} selects no interface.*GLOO_SOCKET_IFNAME"):
        nccl_interface(rule)
