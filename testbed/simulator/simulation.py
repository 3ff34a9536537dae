"""A simulation drives the real schedulers from event to event, over fluid links and their queues."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from testbed.collectives import algorithm_of
from testbed.collectives.routes import Route, Routes
from testbed.core import progress
from testbed.core.actions import Compress, Dependent, Move, Transfer, Update
from testbed.core.errors import RunError
from testbed.core.program import Await, Compute, Issue, Step
from testbed.core.timeline import Timeline
from testbed.queues.base import Queue
from testbed.schedulers.base import Plan
from testbed.schedulers.driver import Driver, match_ends
from testbed.schedulers.guard import ScheduleError, answerable
from testbed.schema.scenario import Background
from testbed.schema.topology import Topology
from testbed.simulator.fabric import Connection
from testbed.simulator.history import fabric_for
from testbed.simulator.symmetry import Folded

_STEPS_IN_A_TICK = 64


@dataclass(frozen=True)
class SimulatedJob:
    plan: Plan
    routes: Routes
    programs: Mapping[int, Iterable[Step]]
    """The program of each rank that is simulated. The other ranks are taken to act as these do."""
    marks: tuple[int, ...] = ()
    folded: Folded | None = None
    """Routes that carry each transfer for all groups like its own, if only one of those groups is simulated."""
    late_s: float = 0.0
    """How long after the earliest job it resumes from the pause."""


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
        self.fabric = fabric_for(queues, foreseen)
        self.overhead_s = overhead_s
        self._topology = topology
        self._jobs = [_Job(self, number, job) for number, job in enumerate(jobs)]
        self._schedulers = [job.plan.scheduler_class for job in jobs]
        self._background = background
        self._paused: list[tuple[Driver, float]] = []

    def run(self) -> list[dict[int, Timeline]]:
        """Give, for each job, the timeline of each rank that has a program."""
        with answerable(self._schedulers):
            return self._run()

    def _run(self) -> list[dict[int, Timeline]]:
        for number, flow in enumerate(self._background):
            if flow.kind == "bulk":
                connection = Connection(len(self._jobs) + number, partial(self._background_route, flow))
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
                driver.check_finished(rank)
            match_ends([driver.timeline for driver in job.drivers.values()])
        return [{rank: driver.timeline for rank, driver in job.drivers.items()} for job in self._jobs]

    def pause(self, driver: Driver, late_s: float) -> None:
        """Once all ranks have paused, the links' schedule starts, and each resumes at its job's start."""
        self._paused.append((driver, late_s))
        if len(self._paused) == sum(len(job.drivers) for job in self._jobs):
            self.fabric.begin()
            for at_s, topology in self._topology.phases[1:]:
                self.fabric.after(at_s, partial(self._change, topology))
            for paused, wait_s in self._paused:
                self.fabric.after(wait_s, paused.step_done)

    def _change(self, topology: Topology) -> None:
        for job in self._jobs:
            job.routes = job.routes.on(topology)
        self._topology = topology
        self.fabric.reroute()

    def _background_route(self, flow: Background) -> Route:
        return route_of(flow, self._topology)


def route_of(flow: Background, topology: Topology) -> Route:
    return Routes(topology, (flow.source, flow.target), flow.rail).of("push", (0, 1))


class _Job:
    """A job matches the transfers of its ranks, and queues them on its lanes as gloo does."""

    def __init__(self, simulation: Simulation, number: int, job: SimulatedJob) -> None:
        self.simulation = simulation
        self.routes = job.routes
        self.late_s = job.late_s
        self.drivers = {
            rank: Driver(_evenly(program, rank), job.plan.start(rank), _Rank(self, rank), job.routes.host_model)
            for rank, program in job.programs.items()
        }
        self._number, self._plan, self._marks, self._folded = number, job.plan, job.marks, job.folded
        self._present: dict[tuple[int, ...], list[int]] = {}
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
        """A rank has started a transfer, which queues on its lane once all of its members have."""
        collective = _is_collective(transfer)
        # A receiver's "ready" waits behind the message that it is sending on the same connection. gloo's all-to-all
        # sends before it receives, so the two directions of a pair often go in turn.
        receives = not collective and rank == transfer.members[1]
        if receives and (behind := self._written.get((transfer.lane, transfer.members[::-1]))):
            self._held[behind].append(partial(self.arrive, rank, transfer))
            return
        if transfer.numbers:
            self._numbers[transfer.name][rank] = transfer.numbers
        if len(self.drivers) > 1:
            if collective:
                self._check_order(rank, transfer)
            self._arrived[transfer.name] += 1
            if self._arrived[transfer.name] < len(self._simulated(transfer)):
                return
            del self._arrived[transfer.name]
            # Receives of gradients are posted ahead, so only messages can hold up a "ready".
            if not collective and transfer.buffer not in self._plan.buffers and rank == transfer.members[0]:
                self._written[_turn(transfer)] = transfer.name
        turn = _turn(transfer)
        self._lane_queue[turn].append(transfer)
        self._fill_lane(turn, collective)

    def _check_order(self, rank: int, transfer: Transfer) -> None:
        order, position = self._lane_order[transfer.lane], self._issued[rank, transfer.lane]
        self._issued[rank, transfer.lane] += 1
        if position == len(order):
            order.append(transfer.name)
        elif order[position] != transfer.name:
            both = f"{order[position]!r} or {transfer.name!r}"
            raise ScheduleError(f"the ranks disagree on the order of lane {transfer.lane}: {both}", [transfer.name])

    def _simulated(self, transfer: Transfer) -> list[int]:
        if len(self.drivers) == 1:
            return [*self.drivers]
        if (ranks := self._present.get(transfer.members)) is None:
            ranks = self._present[transfer.members] = sorted(self.drivers.keys() & transfer.members)
        return ranks

    def _fill_lane(self, lane: Hashable, collective: bool) -> None:
        waiting = self._lane_queue[lane]
        while waiting and self._lane_busy[lane] < (algorithm_of(waiting[0].kind).at_once if collective else 1):
            self._lane_busy[lane] += 1
            self._begin(waiting.popleft())

    def _begin(self, transfer: Transfer) -> None:
        key = transfer.lane, algorithm_of(transfer.kind).flow or transfer.kind, transfer.members
        if not (connection := self._connections.get(key)):
            if algorithm_of(transfer.kind).uneven:
                raise RunError(f"only a program's Issue can start the {transfer.kind} {transfer.name!r}")
            mark = self._marks[transfer.lane] if self._marks else None
            route = partial(self._route, transfer.lane, transfer.kind, transfer.members)
            connection = self._connections[key] = Connection(self._number, route, mark)
        done = partial(self._finish, transfer)
        overhead_s = self.simulation.overhead_s if _is_collective(transfer) else 0.0
        self.simulation.fabric.send(connection, transfer.bytes, done, overhead_s)

    def _route(self, lane: int, kind: str, members: tuple[int, ...]) -> Route:
        if self._folded:
            return self._folded.of(kind, members)
        rails = self._plan.rails
        return (self.routes.on_rail(rails[lane]) if lane in rails else self.routes).of(kind, members)

    def _finish(self, transfer: Transfer) -> None:
        collective, turn = _is_collective(transfer), _turn(transfer)
        self._lane_busy[turn] -= 1
        self._fill_lane(turn, collective)
        said = self._numbers.pop(transfer.name, {})
        if collective:
            for rank in self._simulated(transfer):
                self.drivers[rank].transfer_done(_as_heard(transfer, rank, said))
            return
        transfer = _as_heard(transfer, transfer.members[1], said)
        # The next message follows at once, while the end of this one is still on its way.
        sender, receiver = (self.drivers[rank] for rank in transfer.members)
        way_s = self.routes.of(transfer.kind, transfer.members).round_trip_s / 2
        self.simulation.fabric.after(way_s, partial(receiver.transfer_done, transfer))
        if self._written.get(turn) == transfer.name:
            del self._written[turn]
        for post in self._held.pop(transfer.name, ()):
            post()
        sender.transfer_done(transfer)


def _is_collective(transfer: Transfer) -> bool:
    return not algorithm_of(transfer.kind).point_to_point


def _turn(transfer: Transfer) -> Hashable:
    """What a transfer queues for: its lane, or one direction of one of the lane's connections."""
    return transfer.lane if _is_collective(transfer) else (transfer.lane, transfer.members)


def _as_heard(transfer: Transfer, rank: int, said: Mapping[int, tuple[float, ...]]) -> Transfer:
    """The transfer, with the numbers that it brings this rank. `said` has those of each simulated member.

    The first of those speaks for the members that are not simulated.
    """
    if not said:
        return transfer
    members, heard, usual = transfer.members, list[float](), said[min(said)]
    for terms in algorithm_of(transfer.kind).result(members.index(rank), len(members)).values():
        summed = (said.get(members[member], usual) for member, _ in terms)
        heard += map(sum, zip(*summed, strict=True))
    return transfer._replace(numbers=tuple(heard))


def _is_uneven(action: Dependent) -> bool:
    return isinstance(action, Transfer) and algorithm_of(action.kind).uneven


def _evenly(program: Iterable[Step], rank: int) -> Iterator[Step]:
    """The program, with single messages in place of each uneven collective: a route serves every size alike."""
    replaced: dict[str, list[str]] = {}
    for step in program:
        if isinstance(step, Issue) and any(map(_is_uneven, step.actions)):
            actions: list[Dependent] = []
            for action in step.actions:
                if isinstance(action, Transfer) and (algorithm := algorithm_of(action.kind)).uneven:
                    messages = algorithm.messages(action, rank)
                    replaced[action.name] = [message.name for message in messages]
                    actions += messages
                else:
                    actions.append(action)
            yield Issue(tuple(actions))
        elif replaced and isinstance(step, Await):
            yield Await(tuple(part for name in step.names for part in replaced.pop(name, (name,))))
        else:
            yield step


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

    def after(self, seconds: float, callback: Callable[[], None]) -> None:
        self._fabric.after(seconds, callback)

    def start_pause(self) -> None:
        self._job.simulation.pause(self._job.drivers[self._rank], self._job.late_s)

    def start_transfer(self, transfer: Transfer) -> None:
        self._job.arrive(self._rank, transfer)

    def apply(self, action: Move | Update) -> None:
        pass
