"""An event simulator: the real schedulers, driven over a fluid model of the links and their queues."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial

from testbed.errors import RunError
from testbed.model.fluid import Stream, share
from testbed.model.routes import Routes
from testbed.queues.base import Queue
from testbed.schedulers.actions import POINT_TO_POINT, Move, Transfer, Update
from testbed.schedulers.base import LANE_WIDTH, Plan
from testbed.schedulers.driver import Driver
from testbed.schedulers.program import Compute, Step
from testbed.spec.timeline import Timeline

_NOTHING_LEFT_S = 1e-12


class Simulation:
    """Runs the programs of some ranks. Ranks without one are taken to act as those do."""

    def __init__(
        self,
        plan: Plan,
        queue: Queue,
        routes: Routes,
        programs: Mapping[int, Iterable[Step]],
        *,
        overhead_s: float = 0.0,
    ) -> None:
        """`overhead_s` is a further start-up cost for every transfer."""
        self.now_s = 0.0
        self._queue = queue
        self._routes = routes
        self._overhead_s = overhead_s
        self._drivers = {
            rank: Driver(program, plan.start(rank), _Rank(self, rank)) for rank, program in programs.items()
        }
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence = itertools.count()
        self._arrived: defaultdict[str, int] = defaultdict(int)
        self._issued: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._lane_order: defaultdict[int, list[str]] = defaultdict(list)
        self._lane_queue: defaultdict[int, deque[Transfer]] = defaultdict(deque)
        self._lane_busy: defaultdict[int, int] = defaultdict(int)
        self._streams: dict[Stream, Transfer] = {}
        self._changed = False
        self._seen: dict[Hashable, None] = {}
        self._levels: dict[Hashable, int] = {}
        self._paused: list[Driver] = []

    def run(self) -> list[Timeline]:
        for driver in self._drivers.values():
            driver.start()
        while self._timers or self._streams:
            self._next_event()
        for rank, driver in self._drivers.items():
            if not driver.finished:
                raise RunError(f"the scheduler deadlocks: rank {rank} waits for {driver.unfinished[:5]}")
        return [driver.timeline for driver in self._drivers.values()]

    def _next_event(self) -> None:
        streams = self._streams
        if self._changed and streams:
            share(list(streams))
        self._changed = False
        first, wait_s = None, math.inf
        for stream in streams:
            if stream.bytes_left < wait_s * stream.bytes_per_s:
                first, wait_s = stream, stream.bytes_left / stream.bytes_per_s
        # At a tie the transfer ends first, or a newer one could preempt its last 0 bytes.
        if self._timers and self._timers[0][0] - self.now_s < wait_s - _NOTHING_LEFT_S:
            first, wait_s = None, self._timers[0][0] - self.now_s
        if wait_s > 0:
            self.now_s += wait_s
            for stream in streams:
                stream.bytes_left -= stream.bytes_per_s * wait_s
        if first is None:
            heapq.heappop(self._timers)[2]()
        else:
            self._changed = True
            self._finish(streams.pop(first))

    def _after(self, seconds: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now_s + seconds, next(self._sequence), callback))

    def compute(self, rank: int, seconds: float) -> None:
        self._after(seconds, self._drivers[rank].step_done)

    def pause(self, rank: int) -> None:
        """When all have paused, the queue ranks the connections that it has seen, as its watcher would."""
        self._paused.append(self._drivers[rank])
        if len(self._paused) == len(self._drivers):
            self._levels = dict(zip(self._seen, self._queue.levels(len(self._seen)), strict=True))
            for driver in self._paused:
                self._after(0.0, driver.step_done)

    def arrive(self, rank: int, transfer: Transfer) -> None:
        collective = transfer.kind not in POINT_TO_POINT
        if collective:
            self._check_order(rank, transfer)
        self._arrived[transfer.name] += 1
        if self._arrived[transfer.name] < len(self._members(transfer)):
            return
        del self._arrived[transfer.name]
        if collective:
            self._lane_queue[transfer.lane].append(transfer)
            self._fill_lane(transfer.lane)
        else:
            self._begin(transfer)

    def _check_order(self, rank: int, transfer: Transfer) -> None:
        order, position = self._lane_order[transfer.lane], self._issued[rank, transfer.lane]
        self._issued[rank, transfer.lane] += 1
        if position == len(order):
            order.append(transfer.name)
        elif order[position] != transfer.name:
            raise RunError(
                f"the ranks disagree on the order of lane {transfer.lane}: {order[position]!r} or {transfer.name!r}"
            )

    def _members(self, transfer: Transfer) -> list[Driver]:
        return [driver for rank, driver in self._drivers.items() if rank in transfer.members]

    def _fill_lane(self, lane: int) -> None:
        while self._lane_queue[lane] and self._lane_busy[lane] < LANE_WIDTH:
            self._lane_busy[lane] += 1
            self._begin(self._lane_queue[lane].popleft())

    def _begin(self, transfer: Transfer) -> None:
        route = self._routes.of(transfer.kind, transfer.members)
        connection = (transfer.lane, transfer.members) if transfer.kind in POINT_TO_POINT else transfer.lane
        self._seen.setdefault(connection)
        stream = Stream(route, connection, self._levels.get(connection, 0), transfer.bytes)
        if startup_s := route.startup_s + self._overhead_s:
            self._after(startup_s, partial(self._flow, stream, transfer))
        else:
            self._flow(stream, transfer)

    def _flow(self, stream: Stream, transfer: Transfer) -> None:
        self._streams[stream] = transfer
        self._changed = True

    def _finish(self, transfer: Transfer) -> None:
        if transfer.kind not in POINT_TO_POINT:
            self._lane_busy[transfer.lane] -= 1
            self._fill_lane(transfer.lane)
        for driver in self._members(transfer):
            driver.transfer_done(transfer)


class _Rank:
    """The executor of one simulated rank. It has no buffers, so only time passes."""

    def __init__(self, simulation: Simulation, rank: int) -> None:
        self._simulation = simulation
        self._rank = rank

    @property
    def now_s(self) -> float:
        return self._simulation.now_s

    def start_compute(self, step: Compute) -> None:
        self._simulation.compute(self._rank, step.seconds)

    def start_pause(self) -> None:
        self._simulation.pause(self._rank)

    def start_transfer(self, transfer: Transfer) -> None:
        self._simulation.arrive(self._rank, transfer)

    def apply(self, action: Move | Update) -> None:
        pass
