"""A scheduler that trains nothing, and has those all-reduces timed from which a host model is fitted.

All are gloo's own ring. Tiny ones go among all ranks, and between two of them. Large ones go twice at once on one
lane, twice at once on two lanes, and on many lanes. gloo's window is per all-reduce, so the first two cases have
the same window, and differ only in their number of connections.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from testbed.core.actions import PADDING, Action, Hold, Slice, Transfer
from testbed.core.program import Phase
from testbed.core.timeline import Timeline
from testbed.schedulers.base import Plan, Scheduler, reference_to
from testbed.schedulers.buckets import Bucket
from testbed.schema.scaling import VALUE_BYTES

MANY_LANES = 8
_TINY_IN_A_PASS = 8
_LARGE = {"one-lane": (0, 0), "two-lanes": (0, 1), "many-lanes": tuple(range(MANY_LANES))}
"""The lanes of the large all-reduces that run at once, in each case."""


class HostTimes(NamedTuple):
    """What a probe measured, in the scenario's own time and bytes."""

    tiny_bytes: int
    tiny_s: float
    pair_s: float | None
    """The time of a tiny all-reduce between the first rank and the last, if there are more than two."""
    large_bytes: int
    """The size of each large all-reduce."""
    one_lane_s: float
    two_lanes_s: float
    many_lanes_s: float


class HostProbePlan(Plan):
    tiny_bytes: int
    large_bytes: int

    def times(self, ranks: Sequence[Timeline]) -> HostTimes:
        """Tiny all-reduces count by their median. Large ones count by their best pass, on its slowest rank.

        Two lanes are what either limit is judged against. They count by their median, so that luck makes no limit.
        """

        def tiny_s(case: str) -> float:
            spans = (span for span in ranks[0].transfers if span.name.split("/")[1] == case)
            return statistics.median(span.end_s - span.start_s for span in spans)

        def together_s(rank: Timeline, prefix: str) -> float:
            spans = [span for span in rank.transfers if span.name.startswith(prefix)]
            return max(span.end_s for span in spans) - min(span.start_s for span in spans)

        passes = {span.name.partition("/")[0] for span in ranks[0].transfers}
        one, two, many = (
            [max(together_s(rank, f"{number}/{case}/") for rank in ranks) for number in passes] for case in _LARGE
        )
        one_s, two_s, many_s = min(one), statistics.median_low(two), min(many)
        pair_s = tiny_s("pair") if len(self.lanes) > MANY_LANES else None
        return HostTimes(self.tiny_bytes, tiny_s("tiny"), pair_s, self.large_bytes, one_s, two_s, many_s)


class HostProbe(Scheduler):
    """Each iteration is one pass over all cases, one after another."""

    planned: HostProbePlan

    @classmethod
    def of(cls, ranks: int, large_bytes: int, thin: float) -> HostProbePlan:
        pair = ((0, ranks - 1),) if ranks > 2 else ()
        return HostProbePlan(
            scheduler=reference_to(cls),
            roles=("worker",) * ranks,
            buckets=(Bucket(layers=1, bytes=VALUE_BYTES, forward_s=0, backward_s=0),),
            lanes=(tuple(range(ranks)),) * MANY_LANES + pair,
            # gloo cuts a tensor into two segments for each rank, and skips those that are empty.
            tiny_bytes=round(2 * ranks * VALUE_BYTES * thin),
            large_bytes=large_bytes,
        )

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "forward":
            return
        previous: tuple[str, ...] = ()
        for name, size, lanes in self._rounds():
            slices = (Slice(0, 0, size),)
            names = tuple(f"{iteration}/{name}/{at}" for at in range(len(lanes)))
            for own, lane in zip(names, lanes, strict=True):
                yield Transfer(own, self.planned.algorithm, self.lanes[lane], lane, slices, previous, PADDING)
            previous = names
        yield Hold(f"{iteration}/end", (0,), previous)

    def _rounds(self) -> Iterator[tuple[str, int, tuple[int, ...]]]:
        """The name, the size and the lanes of this rank's all-reduces that run at once."""
        tiny_bytes = self.planned.tiny_bytes
        for case, lane in (("pair", MANY_LANES), ("tiny", 0)):
            if lane < len(self.lanes) and self.rank in self.lanes[lane]:
                yield from ((f"{case}/{number}", tiny_bytes, (lane,)) for number in range(_TINY_IN_A_PASS))
        for case, lanes in _LARGE.items():
            yield f"before-{case}", tiny_bytes, (0,)  # so that the ranks begin together
            yield case, self.planned.large_bytes, lanes
