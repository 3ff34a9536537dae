"""Build a topology with Mininet. Call this only inside the sandbox, which also takes it down."""

import socket

from mininet.net import Mininet
from mininet.topo import Topo

from testbed.network.nodes import Bridge, Host, Interface, Veth
from testbed.spec.topology import Topology

_NUD_PERMANENT = 0x80


def build(topology: Topology) -> Mininet:
    """Returns the running network. Its links are unshaped until queues are attached to them."""
    topo = Topo()
    for host in topology.hosts:
        topo.addHost(host)
    for switch in topology.switches:
        topo.addSwitch(switch)
    for near, far in zip(topology.ports[::2], topology.ports[1::2], strict=True):
        topo.addLink(near.node, far.node, intfName1=near.interface, intfName2=far.interface)

    Mininet.inited = True  # or it rewrites the machine's sysctls
    network = Mininet(topo, host=Host, switch=Bridge, link=Veth, intf=Interface, controller=None)
    network.start()
    _introduce(network.hosts)
    return network


def _introduce(hosts: list[Host]) -> None:
    """Learnt ARP entries count against a limit for the whole machine, which 32 hosts reach."""
    for host in hosts:
        with host.netlink() as netlink:
            index = socket.if_nametoindex(host.defaultIntf().name)
            for peer in hosts:
                if peer is not host:
                    netlink.neigh("add", ifindex=index, dst=peer.IP(), lladdr=peer.MAC(), state=_NUD_PERMANENT)
