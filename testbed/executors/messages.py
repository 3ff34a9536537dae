"""Replay's stand-ins for compressed gradients: messages of the right size, with known values that are checked."""

import zlib
from collections.abc import Callable

from testbed.executors.buffers import Values, probes_of, zeros
from testbed.schedulers.actions import Move, Transfer, Update
from testbed.spec.gloo import GATHERS
from testbed.spec.scaling import thinned_values


class Messages:
    """As in `Buffers`, a message is zero but for evenly spread probes."""

    def __init__(self, rank: int, thin: float) -> None:
        self._rank, self._thin = rank, thin
        self._spare: dict[tuple[int, int, str], Values] = {}
        self.checked = 0
        self.wrong: list[str] = []

    @property
    def bytes(self) -> int:
        return sum(values.nbytes for values in self._spare.values())

    def add_gradient(self, iteration: int, bucket: int) -> None:
        """Nothing of it is sent."""

    def apply(self, action: Move | Update) -> None:
        """Each message was checked as it arrived."""

    def stage(self, transfer: Transfer) -> tuple[Values, Callable[[], None]]:
        members, gathered = transfer.members, transfer.kind in GATHERS
        count = len(members) if gathered else 1
        size = count * thinned_values(transfer.bytes // count, self._thin)
        key = transfer.lane, transfer.slices[0].bucket, transfer.buffer
        room = self._spare.pop(key, None)  # until this transfer has ended, as the next may begin before that
        if room is None or len(room) < size:
            room = zeros(size)
        values = room[:size]
        parts = [probes_of(part) for part in values.reshape(count, -1)]
        salt = 1 + zlib.crc32(transfer.name.encode()) % 251
        parts[members.index(self._rank) if gathered else 0].fill(salt + self._rank)
        if gathered or transfer.kind == "tree-broadcast":
            expected = [salt + rank for rank in members[:count]]
        else:
            expected = [sum(salt + rank for rank in members)]

        def check() -> None:
            if transfer.kind != "tree-reduce" or self._rank == members[0]:
                self.checked += 1
                if any(not part.min() == own == part.max() for part, own in zip(parts, expected, strict=True)):
                    self.wrong.append(f"the {transfer.kind} {transfer.name}")
            for part in parts:
                part.fill(0)
            self._spare[key] = room

        return values, check
