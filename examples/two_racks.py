"""Two racks, joined by a link that is slower than those of the hosts. `mn --custom` reads this file too.

testbed compare --topology examples/two_racks.py --workers 4
testbed predict --topology examples/two_racks.py:TwoRacks,4,core_mbit=2500 --workers 8
"""

from mininet.topo import Topo


class TwoRacks(Topo):
    def build(self, hosts=2, host_mbit=10_000, core_mbit=5_000):
        """Each rack has so many hosts. Ranks go to the hosts in the order in which those are added."""
        switches = [self.addSwitch(f"s{rack}") for rack in range(2)]
        for rack, switch in enumerate(switches):
            for number in range(hosts):
                self.addLink(self.addHost(f"h{rack * hosts + number}"), switch, bw=host_mbit, delay="5us")
        self.addLink(*switches, bw=core_mbit, delay="20us")


topos = {"TwoRacks": TwoRacks}
