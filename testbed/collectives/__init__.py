"""The ways to run a collective, and what each asks of the network.

A transfer names its algorithm by its `kind`. The simulator, replay, the checks and `testbed bench` know nothing of
that kind but what its `Algorithm` tells them, so a new one is a file here and a line in `ALGORITHMS`. `routes` lays
an algorithm's edges on a topology, and `costs` sums up measured times. Nothing here imports torch.
"""

from functools import cache

from testbed.collectives.base import Algorithm, AllReduce
from testbed.collectives.direct import AllToAll, DirectAllGather, Pull, Push
from testbed.collectives.double_tree import TreeSum
from testbed.collectives.halves import FirstHalf, SecondHalf
from testbed.collectives.hierarchical import Hierarchical, Tree
from testbed.collectives.pipelined import PipelinedRing
from testbed.collectives.rings import ReduceScatter, RingAllGather, RingAllReduce
from testbed.collectives.tree import Broadcast, TreeBroadcast, TreeReduce
from testbed.core.errors import InputError, suggest

ALGORITHMS: dict[str, Algorithm] = {
    "all-reduce": RingAllReduce(),
    "pipelined-ring": PipelinedRing(),
    "tree": Tree(),
    "hierarchical": Hierarchical(),
    "all-gather": RingAllGather(),
    "direct-all-gather": DirectAllGather(),
    "reduce-scatter": ReduceScatter(),
    "pipelined-reduce-scatter": FirstHalf(),
    "pipelined-all-gather": SecondHalf(),
    "all-to-all": AllToAll(),
    "broadcast": Broadcast(),
    "tree-broadcast": TreeBroadcast(),
    "tree-reduce": TreeReduce(),
    "tree-sum": TreeSum(),
    "push": Push(),
    "pull": Pull(),
}

ALL_REDUCES = {
    "ring" if kind == "all-reduce" else kind: kind
    for kind, each in ALGORITHMS.items()
    if isinstance(each, AllReduce)
}
"""The kinds that can carry dense gradients, by the names that --algorithm has for them."""


def algorithm_of(kind: str) -> Algorithm:
    """A kind is a key of `ALGORITHMS`. One whose edges depend on where its members are ends in its `variant`."""
    return ALGORITHMS.get(kind) or _varied(kind)


def check_all_reduce(name: str) -> str:
    if name not in ALL_REDUCES:
        raise ValueError(f"unknown name {name!r}. {suggest(name, ALL_REDUCES)}")
    return name


@cache
def _varied(kind: str) -> Algorithm:
    name, _, variant = kind.partition("/")
    if name not in ALGORITHMS or not variant.isdecimal():
        raise InputError(f"unknown kind of transfer {kind!r}. {suggest(kind, ALGORITHMS)}")
    return ALGORITHMS[name].varied(int(variant))
