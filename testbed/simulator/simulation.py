"""An event simulator: the real schedulers, driven over a fluid model of the links and their queues."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from testbed.collectives.routes import Route, Routes
from testbed.core import progress
from testbed.core.actions import POINT_TO_POINT, Compress, Move, Transfer, Update
from testbed.core.errors import RunError
from testbed.core.program import OWN, Compute, Step
from testbed.core.timeline import Timeline, match_ends
from testbed.queues.base import Queue
from testbed.schedulers.base import LANE_WIDTH, Plan
from testbed.schedulers.driver import Driver
from testbed.schema.scenario import Background
from testbed.schema.topology import Topology
from testbed.simulator.fabric import Connection, Fabric

_STEPS_IN_A_TICK = 64


@dataclass(frozen=True)
class SimulatedJob:
    plan: Plan
    routes: Routes
    programs: Mapping[int, Iterable[Step]]
    """Ranks without one are taken to act as those with one do."""
    marks: tuple[int, ...] = ()


class Simulation:
    def __init__(
        self,
        topology: Topology,
        queues: Sequence[Queue],
        jobs: Sequence[SimulatedJob],
        background: Sequence[Background] = (),
        *,
        overhead_s: float = 0.0,
        foreseen: int = 0,
    ) -> None:
        """`queues` has one for each job and flow. `overhead_s` is a further start-up cost for every collective."""
        self.fabric = Fabric(queues, foreseen)
        self.overhead_s = overhead_s
        self._topology = topology
        self._jobs = [_Job(self, number, job) for number, job in enumerate(jobs)]
        self._background = background
        self._background_routes = [Routes(topology, (flow.source, flow.target), flow.rail) for flow in background]
        self._paused: list[Driver] = []

    def run(self) -> list[dict[int, Timeline]]:
        """For each job, the timeline of each rank that has a program."""
        for number, flow in enumerate(self._background):
            if flow.kind == "bulk":
                connection = Connection(len(self._jobs) + number, partial(self._background_route, number))
                self.fabric.send_endlessly(connection, flow.rate_bps / 8 if flow.rate_bps else math.inf)
        for job in self._jobs:
            for driver in job.drivers.values():
                driver.start()
        timed = next(iter(self._jobs[0].drivers.values())).timeline.marks_s
        for step in itertools.count():
            if self.fabric.idle:
                break
            self.fabric.step()
            if not step % _STEPS_IN_A_TICK:
                progress.tick(f"iteration {len(timed)}" if timed else "warming up")
        for job in self._jobs:
            for rank, driver in job.drivers.items():
                if not driver.finished:
                    raise RunError(f"the scheduler deadlocks: rank {rank} waits for {driver.unfinished[:5]}")
            match_ends([driver.timeline for driver in job.drivers.values()])
        return [{rank: driver.timeline for rank, driver in job.drivers.items()} for job in self._jobs]

    def pause(self, driver: Driver) -> None:
        """All ranks of all jobs resume together, and the links' schedule starts."""
        self._paused.append(driver)
        if len(self._paused) == sum(len(job.drivers) for job in self._jobs):
            self.fabric.begin()
            for at_s, topology in self._topology.phases[1:]:
                self.fabric.after(at_s, partial(self._change, topology))
            for paused in self._paused:
                self.fabric.after(0.0, paused.step_done)

    def _change(self, topology: Topology) -> None:
        for job in self._jobs:
            job.routes = job.routes.on(topology)
        self._background_routes = [routes.on(topology) for routes in self._background_routes]
        self.fabric.reroute()

    def _background_route(self, number: int) -> Route:
        return self._background_routes[number].of("push", (0, 1))


class _Job:
    """Matches the transfers of one job's ranks, and queues them on its lanes as gloo does."""

    def __init__(self, simulation: Simulation, number: int, job: SimulatedJob) -> None:
        self.simulation = simulation
        self.routes = job.routes
        self.drivers = {
            rank: Driver(program, job.plan.start(rank), _Rank(self, rank)) for rank, program in job.programs.items()
        }
        self._number = number
        self._marks = job.marks
        self._rails = job.plan.rails
        self._numbers: defaultdict[str, dict[int, tuple[float, ...]]] = defaultdict(dict)
        self._connections: dict[Hashable, Connection] = {}
        self._arrived: defaultdict[str, int] = defaultdict(int)
        self._written: dict[Hashable, str] = {}
        self._held: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._issued: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._lane_order: defaultdict[int, list[str]] = defaultdict(list)
        self._lane_queue: defaultdict[Hashable, deque[Transfer]] = defaultdict(deque)
        self._lane_busy: defaultdict[Hashable, int] = defaultdict(int)

    def arrive(self, rank: int, transfer: Transfer) -> None:
        collective = transfer.kind not in POINT_TO_POINT
        if not collective and rank == transfer.members[1] and (behind := self._ahead_of_ready(transfer)):
            self._held[behind].append(partial(self.arrive, rank, transfer))
            return
        if transfer.numbers:
            self._numbers[transfer.name][rank] = transfer.numbers
        if len(self.drivers) > 1:
            if collective:
                self._check_order(rank, transfer)
            self._arrived[transfer.name] += 1
            if self._arrived[transfer.name] < len(self._members(transfer)):
                return
            del self._arrived[transfer.name]
            if not collective and transfer.buffer == OWN and rank == transfer.members[0]:
                self._written[_turn(transfer)] = transfer.name
        self._lane_queue[_turn(transfer)].append(transfer)
        self._fill_lane(_turn(transfer), LANE_WIDTH if collective else 1)

    def _ahead_of_ready(self, receive: Transfer) -> str | None:
        """The message that the receiver is sending on the same connection, and that its "ready" must wait behind.

        gloo's all-to-all sends before it receives, so the two directions of a pair often go in turn.
        """
        return self._written.get((receive.lane, receive.members[::-1]))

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
        return [self.drivers[rank] for rank in sorted(self.drivers.keys() & transfer.members)]

    def _fill_lane(self, lane: Hashable, width: int) -> None:
        while self._lane_queue[lane] and self._lane_busy[lane] < width:
            self._lane_busy[lane] += 1
            self._begin(self._lane_queue[lane].popleft())

    def _begin(self, transfer: Transfer) -> None:
        key = transfer.lane, transfer.kind, transfer.members
        if not (connection := self._connections.get(key)):
            mark = self._marks[transfer.lane] if self._marks else None
            connection = Connection(self._number, partial(self._route, *key), mark)
            self._connections[key] = connection
        done = partial(self._finish, transfer)
        overhead_s = 0.0 if transfer.kind in POINT_TO_POINT else self.simulation.overhead_s
        self.simulation.fabric.send(connection, transfer.bytes, done, overhead_s)

    def _route(self, lane: int, kind: str, members: tuple[int, ...]) -> Route:
        return (self.routes.on_rail(self._rails[lane]) if lane in self._rails else self.routes).of(kind, members)

    def _finish(self, transfer: Transfer) -> None:
        collective = transfer.kind not in POINT_TO_POINT
        self._lane_busy[_turn(transfer)] -= 1
        self._fill_lane(_turn(transfer), LANE_WIDTH if collective else 1)
        if said := self._numbers.pop(transfer.name, None):
            speakers = sorted(transfer.members) if transfer.kind == "all-gather" else transfer.members[:1]
            heard = (number for rank in speakers for number in said.get(rank, transfer.numbers))
            transfer = transfer._replace(numbers=tuple(heard))
        if collective:
            for driver in self._members(transfer):
                driver.transfer_done(transfer)
            return
        # The next message follows at once, while the end of this one is still on its way.
        sender, receiver = (self.drivers[rank] for rank in transfer.members)
        way_s = self.routes.of(transfer.kind, transfer.members).round_trip_s / 2
        self.simulation.fabric.after(way_s, partial(receiver.transfer_done, transfer))
        if self._written.get(_turn(transfer)) == transfer.name:
            del self._written[_turn(transfer)]
        for post in self._held.pop(transfer.name, ()):
            post()
        sender.transfer_done(transfer)


def _turn(transfer: Transfer) -> Hashable:
    """What it queues for: its lane, or one direction of one of the lane's connections."""
    return (transfer.lane, transfer.members) if transfer.kind in POINT_TO_POINT else transfer.lane


class _Rank:
    """The executor of one simulated rank. It has no buffers, so only time passes."""

    def __init__(self, job: _Job, rank: int) -> None:
        self._job = job
        self._fabric = job.simulation.fabric
        self._rank = rank

    @property
    def now_s(self) -> float:
        return self._fabric.now_s

    def start_compute(self, step: Compute | Compress) -> None:
        self._fabric.after(step.seconds, self._job.drivers[self._rank].step_done)

    def start_pause(self) -> None:
        self._job.simulation.pause(self._job.drivers[self._rank])

    def start_transfer(self, transfer: Transfer) -> None:
        self._job.arrive(self._rank, transfer)

    def apply(self, action: Move | Update) -> None:
        pass
