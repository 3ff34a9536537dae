"""What a transfer asks of the network: which ports carry how much of it, and how delay holds it back."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from testbed.collectives import ALL_REDUCES, algorithm_of
from testbed.collectives.base import Place, Timing
from testbed.collectives.direct import DirectAllGather
from testbed.core.errors import InputError
from testbed.core.limits import MAX_HOSTS
from testbed.schema.costs import FITTED_BYTES, CostCurve, Costs
from testbed.schema.scenario import Job
from testbed.schema.topology import Port, Topology


@dataclass(frozen=True)
class Route:
    """One kind of transfer among certain hosts, at any size."""

    kind: str
    members: int
    payload: float
    """The bytes on one edge for each byte of the transfer."""
    port_s_per_byte: dict[str, float]
    """For each port, how long it is busy for each byte of the transfer."""
    seconds_per_byte: float
    """The busiest port's time for each byte of the transfer."""
    round_trip_s: float
    """The round trip that holds it back, which is usually that of the longest connection."""
    costs: Costs | None = None
    """Measured times, which stand in for the links' rates and round trips."""
    connection_s_per_byte: float = 0.0
    """The time for each byte that the hosts' limit on its connections allows. Transfers on one lane share that."""
    idle_s_per_byte: float = 0.0
    """The further time for each byte, where stages that use different links follow one another."""
    host_s: float = 0.0
    """The time that a host takes to start it."""

    @property
    def copies(self) -> tuple["Route", ...]:
        """The routes that this one stands for. The simulator may carry one transfer for several groups."""
        return (self,)

    def costing(self, costs: Costs) -> Self:
        best_s = costs.best_s_per_byte
        ports = {port: seconds * (best_s / self.seconds_per_byte) for port, seconds in self.port_s_per_byte.items()}
        return replace(self, port_s_per_byte=ports, seconds_per_byte=best_s, round_trip_s=0.0, costs=costs)

    def load_bytes(self, size: float) -> float:
        """The bytes that would keep the ports busy, at their full speed, for as long as this transfer does.

        A measured curve does not tell how much of a slow transfer's time another one could use. Only the start-up
        is taken to be free, so that running many at once cannot make up bandwidth that was never measured.
        """
        if not (self.costs and self.costs.curve):
            return size
        return max(size, (self.costs.alone_s(size) - self.costs.startup_s) / self.seconds_per_byte)

    def busy_s(self, size: float) -> float:
        """How long a transfer of this size keeps the busiest port from others."""
        return self.load_bytes(size) * self.seconds_per_byte

    def timing(self, size: float) -> Timing:
        if self.costs:
            return Timing(max(0.0, self.costs.alone_s(size) - self.busy_s(size)))
        algorithm = algorithm_of(self.kind)
        slowest_s = max(self.seconds_per_byte, self.connection_s_per_byte)
        link_s_per_byte = slowest_s / algorithm.busiest_port(self.members)
        startup_s, most_bytes_per_s = algorithm.timing(self.members, size, self.round_trip_s, link_s_per_byte)
        return Timing(startup_s + (self.idle_s_per_byte and size * self.idle_s_per_byte), most_bytes_per_s)

    def alone_s(self, size: float, at_once: int = 1) -> float:
        """The time of a transfer on an otherwise idle network, or of several at once on separate lanes."""
        startup_s, most_bytes_per_s = self.timing(size)
        own_s = max(self.busy_s(size), size / most_bytes_per_s, size * self.connection_s_per_byte)
        return self.host_s + startup_s + max(at_once * self.busy_s(size), (at_once - 1) * self.host_s + own_s)

    def curve(self, rail: int, stripes: int = 1) -> CostCurve:
        """The times of transfers that are each cut over so many lanes."""
        measured = (size for size, _ in self.costs.curve) if self.costs else ()
        sizes = tuple(sorted({*FITTED_BYTES, *(2**power for power in range(22, 32)), *measured}))
        alone_s, pair_s = (tuple(self.alone_s(size / stripes, n * stripes) for size in sizes) for n in (1, 2))
        return CostCurve(rail=rail, bytes=sizes, alone_s=alone_s, pair_s=pair_s)

    @property
    def connection_limited(self) -> bool:
        """True if the hosts' limit on each connection keeps one lane from filling the links."""
        return self.connection_s_per_byte > self.seconds_per_byte

    @property
    def window_limited(self) -> bool:
        """True if gloo's window, and not a port, limits a large transfer."""
        return self.timing(2.0**50).most_bytes_per_s * self.seconds_per_byte < 1


def joint_load(parts: Iterable[tuple[Route, float]]) -> dict[str, float]:
    """Each port's time for a byte, if these routes are busy at once and each carries its share of that byte."""
    load: defaultdict[str, float] = defaultdict(float)
    for route, share in parts:
        for port, seconds in route.port_s_per_byte.items():
            load[port] += seconds * share
    return dict(load)


def payload_share(path: Sequence[Port]) -> float:
    """The share of the bytes on a path that is payload. Packets fit the smallest MTU on it."""
    return min(port.link.payload_share for port in path)


class Routes:
    """The routes between one job's ranks."""

    def __init__(
        self,
        topology: Topology,
        hosts: Sequence[str],
        rail: int = 0,
        costs: Costs | None = None,
        algorithm: str = "ring",
    ) -> None:
        self.host_model = topology.host_model
        self._algorithm = algorithm
        self._topology = topology
        self._hosts = hosts
        self._rail = rail
        self._costs = costs
        self._known: dict[tuple[str, tuple[int, ...]], Route] = {}
        self._rails = {rail: self}

    @classmethod
    def of_job(cls, job: Job, topology: Topology, costs: Costs | None = None) -> Self:
        return cls(topology, job.hosts, job.rail, costs, job.algorithm)

    def on(self, topology: Topology) -> "Routes":
        """The routes between the same ranks, after a change of the links."""
        return Routes(topology, self._hosts, self._rail, self._costs, self._algorithm)

    def on_rail(self, rail: int) -> "Routes":
        if rail not in self._rails:
            self._rails[rail] = Routes(self._topology, self._hosts, rail, algorithm=self._algorithm)
        return self._rails[rail]

    @property
    def rails(self) -> tuple[int, ...]:
        """The job's own rail, and then the first other one that joins all its hosts, if there is one."""
        first, *others = self._hosts
        spare = (
            rail
            for rail in range(len(self._topology.ports_of(first)))
            if rail != self._rail and all(self._topology.reaches(first, host, rail) for host in others)
        )
        return (self._rail, *itertools.islice(spare, 1))

    def path(self, source: int, target: int) -> tuple[Port, ...]:
        return self._topology.path(self._hosts[source], self._hosts[target], self._rail)

    def ring(self) -> Route:
        """The route of the job's all-reduce among all the ranks."""
        members = tuple(range(len(self._hosts)))
        return self.of(self.all_reduce(members), members)

    def all_reduce(self, members: Sequence[int]) -> str:
        """The kind of transfer that runs the job's algorithm among these ranks. Raises InputError if none can."""
        kind = ALL_REDUCES.get(self._algorithm, self._algorithm)
        switches = [self._topology.ports_of(self._hosts[rank])[self._rail].peer for rank in members]
        machines = set(self._topology.machines)
        variant = algorithm_of(kind).variant([Place(switch, switch in machines) for switch in switches])
        return kind if variant is None else f"{kind}/{variant}"

    def of(self, kind: str, members: tuple[int, ...]) -> Route:
        if (known := self._known.get((kind, members))) is None:
            algorithm = algorithm_of(kind)
            if isinstance(algorithm, DirectAllGather) and len(members) > MAX_HOSTS:
                raise InputError(
                    f"a direct all-gather joins every two of its {len(members):,} ranks, and the limit for that is "
                    f"{MAX_HOSTS} ranks: use fewer workers, or another policy"
                )
            route = self.carry(kind, len(members), algorithm.edges(members))
            if len(stages := algorithm.stages(members)) > 1:
                route = _in_stages(route, [self.carry(kind, len(members), edges) for edges in stages])
            if (steps := algorithm.host_steps(len(members))) is not None:
                route = replace(route, host_s=self.host_model.start_s(steps))
            if self._costs and algorithm.all_reduce_share and len(members) == self._costs.workers:
                route = route.costing(self._costs.scaled(algorithm.all_reduce_share))
            known = self._known[kind, members] = route
        return known

    def carry(self, kind: str, members: int, edges: Sequence[tuple[int, int, float]]) -> Route:
        """The route of a transfer that uses these edges at once."""
        load: defaultdict[str, float] = defaultdict(float)
        algorithm, trips_s, limited_s = algorithm_of(kind), [], 0.0
        for source, target, payload in edges:
            path = self.path(source, target)
            trips_s.append(sum(port.link.delay_s for port in path + self.path(target, source)))
            if limit_bps := self._topology.flow_limit_bps(self._hosts[source], self._hosts[target], self._rail):
                limited_s = max(limited_s, payload / algorithm.channels_of_edge * 8 / limit_bps)
            bits = payload / payload_share(path) * 8
            for port in path:
                load[port.name] += bits / port.link.rate_bps
        trip_s = algorithm.typical_trip_s(trips_s)
        return Route(kind, members, edges[0][2], dict(load), max(load.values()), trip_s, None, limited_s)


def _in_stages(whole: Route, stages: Sequence[Route]) -> Route:
    """Each stage takes the time of its own busiest port or connection, and the others idle meanwhile."""
    limited_s = sum(stage.connection_s_per_byte for stage in stages)
    all_s = sum(max(stage.seconds_per_byte, stage.connection_s_per_byte) for stage in stages)
    idle_s = max(0.0, all_s - max(whole.seconds_per_byte, limited_s))
    return replace(whole, connection_s_per_byte=limited_s, idle_s_per_byte=idle_s)
