"""The contract of an all-reduce: it computes the sum, it ends, and it sends what its edges say.

Its members run as threads, over a transport in memory in which a send waits for its receive, as in gloo.
"""

import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from testbed.collectives.base import Algorithm, Wait
from testbed.plugins import PluginError, blaming, where


def check_algorithm(algorithm: Algorithm, members: int) -> None:
    """Raise PluginError if an all-reduce breaks its contract among so many members."""
    kind = type(algorithm)
    promised: defaultdict[tuple[int, int], float] = defaultdict(float)
    for source, target, payload in algorithm.edges(range(members)):
        promised[source, target] += payload
    for length in (1, 37, 840 * members):  # the last can be cut evenly in most ways
        starts = [np.random.default_rng(at).integers(1000, size=length).astype(np.float32) for at in range(members)]
        tensors, network = [LimitedTensor(own.copy()) for own in starts], _Network(algorithm, members)
        network.run(tensors)
        if wrong := [at for at, own in enumerate(tensors) if not np.array_equal(own.values, sum(starts))]:
            raise PluginError(
                f"{where(kind, 'run')}: among {members} members with {length} values each, member {wrong[0]} does "
                "not end with the sum"
            )
    if algorithm.at_once < 1 or (network.sent and algorithm.at_once > 1):
        raise PluginError(
            f"{where(kind)}: it needs at_once = 1, since one thread runs a lane's sends and receives in turn"
        )
    staged = {edge[:2] for stage in algorithm.stages(range(members)) for edge in stage}
    if staged != promised.keys():
        raise PluginError(f"{where(kind, 'stages')}: among {members} members, the stages must have all the edges")
    for source, target in sorted({*promised, *network.sent}) if not network.used_gloo else ():
        sent = network.sent[source, target] / length
        if not math.isclose(sent, promised[source, target], rel_tol=0.02):
            raise PluginError(
                f"{where(kind, 'edges')}: among {members} members, {source} sends {target} {sent:.3g} times the "
                f"tensor, but the edges say {promised[source, target]:.3g}"
            )


class LimitedTensor:
    """A `Tensor` without torch. A user who asks more of it meets its name in the error."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, values: slice, /) -> Self:
        return type(self)(self.values[values])

    def chunk(self, parts: int, /) -> Sequence[Self]:
        size = math.ceil(len(self) / parts) or 1
        return [self[start : start + size] for start in range(0, len(self) or parts, size)]

    def add_(self, other: Self, /) -> Self:
        self.values += other.values
        return self


class DeadlockError(Exception):
    """No member can go on."""


class _Network:
    def __init__(self, algorithm: Algorithm, members: int) -> None:
        self.algorithm, self.members = algorithm, members
        self.sent = Counter[tuple[int, int]]()
        self.used_gloo = False
        self._changed = threading.Condition()
        self._posted: defaultdict[Hashable, dict[int, deque[tuple[LimitedTensor, threading.Event]]]] = defaultdict(
            dict
        )
        self._running, self._awaited = members, list[threading.Event]()

    def run(self, tensors: Sequence[LimitedTensor]) -> None:
        errors: list[Exception] = []

        def member(position: int) -> None:
            try:
                blaming(type(self.algorithm), "run", lambda end: self.algorithm.run(end, tensors[position])())(
                    _End(self, position)
                )
            except Exception as error:  # noqa: BLE001 - the first one is the cause, and is raised below
                errors.append(error)
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

        with ThreadPoolExecutor(self.members) as threads:
            list(threads.map(member, range(self.members)))
        if errors:
            raise errors[0]

    def meet(self, key: Hashable, side: int, sides: int, tensor: LimitedTensor, then: Callable[..., None]) -> Wait:
        """Post a tensor. Once each side has one under this key, `then` is given their values."""
        done = threading.Event()
        with self._changed:
            posted = self._posted[key]
            posted.setdefault(side, deque()).append((tensor, done))
            if len(posted) == sides and all(posted.values()):
                met = [posted[each].popleft() for each in range(sides)]
                then(*(own.values for own, _ in met))
                for _, event in met:
                    event.set()
                self._changed.notify_all()
        return lambda: self._wait(done)

    def _wait(self, done: threading.Event) -> None:
        def stuck() -> bool:
            return sum(not each.is_set() for each in self._awaited) >= self._running

        with self._changed:
            self._awaited.append(done)
            self._changed.wait_for(lambda: done.is_set() or stuck())
            self._awaited.remove(done)
            if not done.is_set():
                raise DeadlockError(f"all of the {self.members} members that still run wait for each other")


class _End:
    """One member's `Transport`."""

    def __init__(self, network: _Network, position: int) -> None:
        self._network, self.position, self.members = network, position, network.members

    def send(self, tensor: LimitedTensor, target: int, step: int = 0, channel: int = 0) -> Wait:
        self._network.sent[self.position, target] += len(tensor)
        return self._message(self.position, target, step, channel, tensor)

    def receive(self, tensor: LimitedTensor, source: int, step: int = 0, channel: int = 0) -> Wait:
        return self._message(source, self.position, step, channel, tensor)

    def spare(self, like: LimitedTensor) -> LimitedTensor:
        return LimitedTensor(np.full_like(like.values, np.nan))

    def all_reduce(self, tensor: LimitedTensor) -> Wait:
        return self._collective("all-reduce", tensor, sum)

    def all_gather(self, tensor: LimitedTensor) -> Wait:
        def gathered(arrays: Sequence[Any]) -> Any:
            return np.concatenate([np.split(own, self.members)[at] for at, own in enumerate(arrays)])

        return self._collective("all-gather", tensor, gathered)

    def broadcast(self, tensor: LimitedTensor) -> Wait:
        return self._collective("broadcast", tensor, lambda arrays: arrays[0].copy())

    def _message(self, source: int, target: int, step: int, channel: int, tensor: LimitedTensor) -> Wait:
        if source == target or not {source, target} <= set(range(self.members)):
            raise ValueError(f"no message can go from member {source} to member {target} of {self.members}")
        if not 0 <= channel < self._network.algorithm.channels:
            raise ValueError(f"channel {channel} is not among the {self._network.algorithm.channels} `channels`")

        def copy(sent: Any, room: Any) -> None:
            if len(sent) != len(room):
                raise ValueError(f"a message of {len(sent)} values meets a receive of {len(room)}")
            room[:] = sent

        return self._network.meet((source, target, step, channel), int(target == self.position), 2, tensor, copy)

    def _collective(self, name: str, tensor: LimitedTensor, outcome: Callable[[Sequence[Any]], Any]) -> Wait:
        def share(*arrays: Any) -> None:
            result = outcome(arrays)
            for own in arrays:
                own[:] = result

        self._network.used_gloo = True
        return self._network.meet(name, self.position, self.members, tensor, share)
