"""The ways to run a collective, and what each asks of the network.

A transfer names its algorithm by its `kind`. The simulator, replay, the checks and `testbed bench` know nothing of
that kind but what its `Algorithm` tells them, so a new one is a file here and a line in `ALGORITHMS`, or a plug-in.
`routes` lays an algorithm's edges on a topology, and `costs` sums up measured times. Nothing here imports torch.
"""

from functools import cache

from testbed.collectives.base import Algorithm, AllReduce
from testbed.collectives.direct import AllToAll, DirectAllGather, Pull, Push
from testbed.collectives.double_tree import TreeSum
from testbed.collectives.halves import FirstHalf, SecondHalf
from testbed.collectives.hierarchical import Hierarchical, Tree
from testbed.collectives.pipelined import PipelinedRing
from testbed.collectives.plugin import guarded
from testbed.collectives.rings import ReduceScatter, RingAllGather, RingAllReduce
from testbed.collectives.tree import Broadcast, TreeBroadcast, TreeReduce
from testbed.core.errors import InputError, suggest
from testbed.plugins import Family, version_of
from testbed.schema.plugin import Plugin
from testbed.schema.scenario import Choice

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
ALGORITHM_FAMILY = Family("algorithm", AllReduce, ALL_REDUCES)  # type: ignore[type-abstract]
_OWN: dict[str, tuple[Plugin, Algorithm]] = {}
"""The users' all-reduces that this process has loaded, by their kinds."""


def algorithm_of(kind: str) -> Algorithm:
    """A kind is a key of `ALGORITHMS`, or comes from `adopt`. This never loads a plug-in.

    One whose edges depend on where its members are ends in its `variant`.
    """
    return ALGORITHMS.get(kind) or _other(kind)


def adopt(plugin: Plugin) -> str:
    """Load a user's all-reduce, and return the kind under which transfers can name it."""
    kind = f"{plugin.attribute}@{version_of(plugin)}"
    if kind not in _OWN:
        _OWN[kind] = plugin, guarded(ALGORITHM_FAMILY.load(plugin))
    return kind


def plugin_behind(kind: str) -> Plugin | None:
    own = _OWN.get(kind.partition("/")[0])
    return own[0] if own else None


def all_reduce_named(choice: Choice) -> str:
    """What a job's `algorithm` would be for the all-reduce that a policy has chosen."""
    return adopt(choice.plugin) if choice.plugin else choice.name


def all_reduce_of(name: str) -> Algorithm:
    """The all-reduce that a job's `algorithm` names."""
    return algorithm_of(ALL_REDUCES.get(name, name))


def check_all_reduce(name: str) -> str:
    if ":" in name:
        raise ValueError(f"a class of your own goes in a policy file, as algorithm = {name!r}")
    if name not in ALL_REDUCES:
        raise ValueError(f"unknown name {name!r}. {suggest(name, ALL_REDUCES)}")
    return name


@cache
def _other(kind: str) -> Algorithm:
    name, varies, variant = kind.partition("/")
    algorithm = _OWN[name][1] if name in _OWN else ALGORITHMS.get(name)
    if algorithm is None or (varies and not variant.isdecimal()):
        raise InputError(f"unknown kind of transfer {kind!r}. {suggest(kind, ALGORITHMS)}")
    return algorithm.varied(int(variant)) if varies else algorithm
