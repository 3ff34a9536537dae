"""Guard a user's all-reduce, so that what it raises or wrongly answers is reported with its own line."""

import math
from collections.abc import Sequence
from typing import Any

from testbed.collectives.base import Algorithm, Edge, Tensor, Timing, Transport, Wait
from testbed.plugins import PluginError, blaming, where


def guarded(kind: type[Algorithm]) -> Algorithm:
    public = (name for name in dir(Algorithm) if not name.startswith("_") and callable(getattr(kind, name)))
    methods: dict[str, Any] = {name: blaming(kind, name, getattr(kind, name)) for name in public}

    def edges(self: Algorithm, members: Sequence[int]) -> list[Edge]:
        found = blaming(kind, "edges", lambda: [Edge(*edge) for edge in kind.edges(self, members)])()
        ranks = set(members)
        for edge in found:
            if edge.source == edge.target or not {edge.source, edge.target} <= ranks or not edge.payload > 0:
                raise PluginError(f"{where(kind, 'edges')}: {edge} must join two of the members, with a payload")
        if not found:
            raise PluginError(f"{where(kind, 'edges')}: {kind.__name__} has no edges among {len(members)} members")
        return list(found)

    def run(self: Algorithm, transport: Transport, tensor: Tensor) -> Wait:
        rest = methods["run"](self, transport, tensor)
        if not callable(rest):
            raise PluginError(f"{where(kind, 'run')}: run returned {rest!r:.60}, and not the rest of its work")
        # One of gloo's own collectives is passed on as it is, since the lanes then need no thread to wait for it.
        return rest if hasattr(rest, "work") else blaming(kind, "run", rest)

    def timing(self: Algorithm, *arguments: Any) -> Timing:
        found = methods["timing"](self, *arguments)
        if not (isinstance(found, Timing) and 0 <= found.startup_s < math.inf and found.most_bytes_per_s > 0):
            raise PluginError(
                f"{where(kind, 'timing')}: it returned {found!r:.80}, and not a Timing of 0 s or more"
            )
        return found

    def converges(self: Algorithm, members: int) -> bool:
        """Unless the class knows better, senders meet wherever one stage has two edges into the same member."""
        return any(len({edge[1] for edge in stage}) < len(stage) for stage in self.stages(range(members)))

    if kind.converges is Algorithm.converges:
        methods["converges"] = converges
    members = {
        **methods,
        "edges": edges,
        "run": run,
        "timing": timing,
        "__module__": kind.__module__,
        "__wrapped__": kind,
    }
    made: Algorithm = blaming(kind, "__init__", type(kind.__name__, (kind,), members))()
    return made
