"""The transfers that a parallel program makes itself."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from testbed.schedulers.actions import Kind, Slice, Transfer
from testbed.schedulers.base import Plan
from testbed.schedulers.parallel.experts import token_bytes
from testbed.schedulers.parallel.plan import OWN, Seat, is_parallel
from testbed.spec.timeline import TransferSpan

RETURN = "return"


def own_transfer(seat: Seat, lane: int, name: str, kind: Kind, size: int, after: tuple[str, ...] = ()) -> Transfer:
    """Its name gets the lane's number, as other groups do the same at the same time."""
    return Transfer(f"{name}@{lane}", kind, seat.members[lane], lane, (Slice(0, 0, size),), after, OWN)


def all_to_all(seat: Seat, name: str) -> Transfer:
    """It has a slice from each member to each, row by row. Its name is iteration/block/.../way."""
    sizes = itertools.chain(*_sizes(seat, name))
    transfer = own_transfer(seat, seat.lanes["ep"][0], name, "all-to-all", 0)
    return transfer._replace(slices=tuple(Slice(0, 0, size) for size in sizes))


def as_pulls(transfer: Transfer, rank: int) -> tuple[Transfer, ...]:
    """This rank's part of an all-to-all, in gloo's order: a send and then a receive, to ever further members."""
    members, own = transfer.members, transfer.members.index(rank)
    pieces = dict(zip(itertools.product(members, repeat=2), transfer.slices, strict=True))
    return tuple(
        transfer._replace(name=f"{transfer.name}/{pair}", kind="pull", members=pair, slices=(pieces[pair],))
        for step in range(1, len(members))
        for pair in ((rank, members[(own + step) % len(members)]), (members[own - step], rank))
    )


def with_pairs(plan: Plan, rank: int, spans: Sequence[TransferSpan]) -> Iterable[TransferSpan]:
    """A rank's spans, with its messages in place of each all-to-all, so that every link's bytes can be told."""
    return _with_pairs(Seat(plan, rank), spans) if is_parallel(plan) else spans


def _with_pairs(seat: Seat, spans: Sequence[TransferSpan]) -> Iterator[TransferSpan]:
    for span in spans:
        if span.kind != "all-to-all":
            yield span
            continue
        for pull in as_pulls(all_to_all(seat, span.name.partition("@")[0]), seat.rank):
            yield span._replace(kind=pull.kind, members=pull.members, bytes=pull.bytes)


def _sizes(seat: Seat, name: str) -> list[list[int]]:
    parallel = seat.layout.parallel
    if seat.layout.bench:
        parallel = parallel.model_copy(update={"skew": 0.0})
    iteration, block, *_, way = name.split("/")
    return token_bytes(parallel, int(iteration), int(block), returning=way == RETURN)
