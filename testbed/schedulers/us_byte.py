"""A simplified US-Byte, after its abstract: unequal blocks, because each message has a start-up cost."""

from functools import partial

from pydantic import Field

from testbed.schedulers.actions import Slice
from testbed.schedulers.base import LANE_WIDTH, Plan, Scheduler, Situation
from testbed.schedulers.ordered import (
    LARGER_PIECES,
    Block,
    Ordered,
    check_piece,
    fuse_small,
    plan_order,
    usual_piece,
)
from testbed.schedulers.pieces import Pieces, has_startup, ladder, promising
from testbed.spec.fields import Size
from testbed.spec.scaling import VALUE_BYTES

_BUCKETS_IN_A_BLOCK = 4
_FULL_LINK = 1.05
_SMALLER_BLOCKS = 3


class UsByte(Ordered):
    class Settings(Scheduler.Settings):
        block: Size | None = Field(default=None, ge=VALUE_BYTES)
        """The largest. By default the simulator chooses."""

    @classmethod
    def links_to_probe(cls, settings: Settings) -> int:
        return 1

    @classmethod
    def candidates(cls, situation: Situation, settings: Settings) -> list[Plan]:
        """Blocks grow only until two of them fill the link. On a fast link with delay, smaller ones may be better.

        An urgent block waits behind a large one's segments for longer than the simulator knows.
        """
        usual, curve, plans = usual_piece(situation), situation.curves[0], []
        for size in [settings.block] if settings.block else [usual * factor for factor in LARGER_PIECES]:
            plans.append(cls._plan(situation, size))
            if curve.pair(size) / 2 < _FULL_LINK * size * curve.seconds_per_byte:
                break
        if not settings.block and has_startup(situation):
            smaller = [Pieces(size, LANE_WIDTH) for size in ladder(situation) if size < usual]
            plans += [
                cls._plan(situation, choice.size) for choice in promising(situation, smaller, _SMALLER_BLOCKS)
            ]
        return plans

    @classmethod
    def _plan(cls, situation: Situation, size: int) -> Plan:
        check_piece(situation, size, "block")
        buckets, curve = fuse_small(situation, size / _BUCKETS_IN_A_BLOCK), situation.curves[0]
        # Two blocks are in flight.
        order = plan_order(buckets, partial(_block, size), lambda sent: curve.pair(sent) / 2 / situation.slowest)
        details = {"order": order, "credit": LANE_WIDTH * size, "barrier": False}
        chosen = {"block_bytes": size, "blocks": len(order)}
        return cls.new_plan(situation, buckets=buckets, chosen=chosen, details=details)


def _block(room: int, unsent: list[Slice], _: float) -> Block:
    """The ready piece nearest the input, and those that follow it without a gap."""
    block: list[Slice] = []
    while room and unsent and (not block or unsent[-1][:2] == (block[-1].bucket + 1, 0)):
        bucket, start, stop = unsent.pop()
        size = min(room, stop - start)
        block.append(Slice(bucket, start, start + size))
        room -= size
        if start + size < stop:
            unsent.append(Slice(bucket, start + size, stop))
    return tuple(block)
