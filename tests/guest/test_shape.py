"""`testbed shape` with the qdiscs that real servers have, on a veth in the test's own namespace."""

import re

import pytest

from testbed.queues import QUEUES
from testbed.queues.deploy import script
from testbed.schema.queue_tree import Shaper
from tests.namespaces import linked_hosts

ROUND_TRIP = """
from testbed.queues import QUEUES
from testbed.queues.deploy import claim, interface
with claim.Claim(interface.find("eth1"), force=True) as held:
    held.take()
    held.attach(QUEUES["fifo"](), 1e8).leave()
    held.give_back()
"""
INSTALL = """
from testbed.queues import QUEUES
from testbed.queues.deploy import claim, interface
with claim.Claim(interface.find("eth1"), force=False) as held:
    held.take()
    held.attach(QUEUES[{!r}](), 2e8, buffer_bytes=2**22).leave()
"""


def test_the_usual_qdiscs_are_put_back():
    leaves = ["fq maxrate 1gbit", "fq_codel target 7ms", "cake bandwidth 9mbit", "sfq perturb 9", "netem delay 3ms"]
    with linked_hosts(1) as (host,):
        host.sh("tc qdisc add dev eth1 root handle 4: prio bands 5")
        for band, leaf in enumerate(leaves, 1):
            host.sh(f"tc qdisc add dev eth1 parent 4:{band} handle 1{band}: {leaf}")
        before = host.tree()
        host.python(ROUND_TRIP)
        assert host.tree() == before


@pytest.mark.parametrize("name", ["prio", "sfq", "fq", "fq_codel", "cake"])
def test_the_printed_commands_make_the_same_tree(name):
    shaper = Shaper(rate_bps=2e8, buffer_bytes=2**22, packet_bytes=2**16)
    with linked_hosts(2) as hosts:
        hosts[0].sh("\n".join(script.commands(QUEUES[name](), shaper, "eth1", 1)))
        hosts[1].python(INSTALL.format(name))
        # A flow queue also lists a class for each flow that it has just seen.
        printed, installed = (
            [
                re.sub(r"burst (\d+)\d\db", r"\1", line)
                for line in each.tree()
                if not line.startswith(f"class {name} 2:") or name == "prio"
            ]
            for each in hosts
        )
        assert printed == installed
