"""The ways to run a collective, and what each asks of the network.

A transfer names its algorithm by its `kind`. The simulator, replay, the checks and `testbed bench` know nothing of
that kind but what its `Algorithm` tells them, so a new one is a file here and a line in `ALGORITHMS`. `routes` lays
an algorithm's edges on a topology, and `costs` sums up measured times. Nothing here imports torch.
"""

from testbed.collectives.base import Algorithm
from testbed.collectives.direct import AllToAll, DirectAllGather, Pull, Push
from testbed.collectives.rings import ReduceScatter, RingAllGather, RingAllReduce
from testbed.collectives.tree import Broadcast, TreeBroadcast, TreeReduce
from testbed.core.errors import InputError, suggest

ALGORITHMS: dict[str, Algorithm] = {
    "all-reduce": RingAllReduce(),
    "all-gather": RingAllGather(),
    "direct-all-gather": DirectAllGather(),
    "reduce-scatter": ReduceScatter(),
    "all-to-all": AllToAll(),
    "broadcast": Broadcast(),
    "tree-broadcast": TreeBroadcast(),
    "tree-reduce": TreeReduce(),
    "push": Push(),
    "pull": Pull(),
}


def algorithm_of(kind: str) -> Algorithm:
    if kind not in ALGORITHMS:
        raise InputError(f"unknown kind of transfer {kind!r}. {suggest(kind, ALGORITHMS)}")
    return ALGORITHMS[kind]
