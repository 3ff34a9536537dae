import pytest

from testbed.core.errors import InputError
from testbed.topology.shape import describe_shape
from tests.topology.support import load


@pytest.mark.parametrize(
    ("kind", "hosts", "gpus", "text"),
    [
        ("leaf-spine", 128, 8, "16 machines on 4 switches, each with 2 uplinks of 100 Gbit/s, oversubscribed 2:1"),
        (
            "leaf-spine",
            1024,
            8,
            "128 machines on 32 switches, each with 2 uplinks of 100 Gbit/s, oversubscribed 2:1",
        ),
        ("leaf-spine", 32, 8, "4 machines on 2 switches, each with 2 uplinks of 50 Gbit/s, oversubscribed 2:1"),
        ("fat-tree", 16, 1, "16 hosts on 8 switches, each with 2 uplinks of 100 Gbit/s, not oversubscribed"),
        ("dumbbell", 7, 1, "7 hosts on 2 switches, each with 1 uplink of 100 Gbit/s, oversubscribed 4:1"),
        ("star", 16, 4, ""),
        ("dual-rail", 16, 4, ""),
        ("machines", 16, 4, ""),
    ],
)
def test_shapes(kind, hosts, gpus, text):
    assert describe_shape(load(flag=kind, hosts=hosts, gpus_per_machine=gpus, rate_bps=100e9)) == text


def test_a_large_topology_takes_fewer_changes():
    changes = "".join(f'[[schedule]]\nat = "{at}s"\ndelay = "1ms"\n' for at in range(1, 1001))
    with pytest.raises(InputError, match="1000 entries are beyond the limit of 500 for a topology of 2,048 links"):
        load(f'preset = "star"\n{changes}', hosts=2048)
