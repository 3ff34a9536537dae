"""A parallel job on its links: bandwidths, plans, the formulas of Li et al. (APNet 2024) and the traffic matrix."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from testbed.collectives.routes import Route, Routes, connections
from testbed.schedulers import BENCH, candidate_plans
from testbed.schedulers.base import Plan, PlanContext
from testbed.schema.parallel import Group, Traffic
from testbed.schema.scenario import Choice, Job
from testbed.schema.topology import Topology
from testbed.workloads.split.plan import Exchange, exchanges, expert_bytes, make_plan, replicas, stage_of


class Formulas(NamedTuple):
    """One iteration without any overlap, for the mean stage."""

    compute_s: float
    traffic_s: dict[Traffic, float]
    bubble_s: float

    @property
    def iteration_s(self) -> float:
        return self.compute_s + sum(self.traffic_s.values()) + self.bubble_s


class ParallelJob:
    def __init__(self, job: Job, routes: Routes) -> None:
        assert job.parallel
        self.parallel = job.parallel
        self._job = job
        self._routes = routes
        self._layers = job.workload.layers
        self.exchanges = exchanges(self.parallel, self._layers)

    def route(self, traffic: Traffic) -> Route:
        """Of all its groups at once, as they meet on the links between machines."""
        exchange = self.exchanges[traffic]
        load: defaultdict[str, float] = defaultdict(float)
        each = [pair for group in exchange.groups for pair in self._routes_in(exchange, group)]
        for route, share in each:
            for port, seconds in route.port_s_per_byte.items():
                load[port] += seconds * share
        longest = max((route for route, _ in each), key=lambda route: route.round_trip_s)
        return replace(
            longest, payload=exchange.bus_factor, port_s_per_byte=dict(load), seconds_per_byte=max(load.values())
        )

    def bytes_per_s(self, traffic: Traffic) -> float:
        """The bus bandwidth: as measured, or else what the links allow its typical message."""
        exchange = self.exchanges[traffic]
        modelled = exchange.bytes * exchange.bus_factor / self.route(traffic).alone_s(exchange.bytes)
        return self.parallel.measured_bytes_per_s.get(traffic, modelled)

    def volumes_bytes(self) -> dict[Traffic, float]:
        """What a rank sends in one iteration, by the formulas. Those for fsdp and ep are not the paper's."""
        parallel, stages = self.parallel, self.parallel.size("pp")
        blocks = len(self._layers) / stages
        in_blocks = blocks * 2 * (parallel.transformer.passes if parallel.transformer else 0)
        counts = {"tp": in_blocks, "ep": in_blocks, "pp": 2, "dp": 3 * blocks}
        volumes = {}
        for traffic, exchange in self.exchanges.items():
            count = parallel.micro_batches * counts[traffic] if self._in_every_pass(traffic) else blocks
            volumes[traffic] = count * exchange.bytes * exchange.bus_factor
        if parallel.size("ep") > 1:
            volumes["dp"] += expert_bytes(parallel, self._layers) / stages * 2 * (1 - 1 / parallel.size("dp"))
        return volumes

    def formulas(self) -> Formulas:
        compute_s = (self._job.workload.forward_ms + self._job.workload.backward_ms) / 1000
        traffic_s = {traffic: size / self.bytes_per_s(traffic) for traffic, size in self.volumes_bytes().items()}
        passes_s = compute_s + sum(
            seconds for traffic, seconds in traffic_s.items() if self._in_every_pass(traffic)
        )
        return Formulas(
            compute_s, traffic_s, (self.parallel.size("pp") - 1) * passes_s / self.parallel.micro_batches
        )

    def overall(self) -> Route:
        """A stand-in, on which the workload's bytes take as long as all traffic does by the formulas."""
        seconds_per_byte = sum(self.formulas().traffic_s.values()) / self._job.workload.bytes
        return replace(self.route(next(iter(self.exchanges))), seconds_per_byte=seconds_per_byte)

    def closed_forms_s(self) -> tuple[float, float, float, float]:
        """The formulas stand for serial. The only bound on the others is the pipeline's compute."""
        stages = (stage_of(self.parallel, self._layers, stage) for stage in range(self.parallel.size("pp")))
        times_s = [sum(layer.forward_ms + layer.backward_ms for layer in stage) / 1000 for stage in stages]
        least_s = max(sum(times_s[:stage]) + self.parallel.micro_batches * own for stage, own in enumerate(times_s))
        return self.formulas().iteration_s, least_s, least_s, least_s

    def matrix_bytes(self) -> dict[tuple[int, int, Traffic], float]:
        """TCP payload in one iteration, by sender, receiver and traffic. Experts count as equally popular."""
        matrix: defaultdict[tuple[int, int, Traffic], float] = defaultdict(float)
        for traffic, kind, group, size in self._iteration():
            for source, target, payload in _pairs(kind, group):
                matrix[source, target, traffic] += size * payload
        return dict(sorted(matrix.items()))

    def plans(self, scheduler: Choice) -> list[Plan]:
        """Candidates, in which every stage follows the same one of its scheduler's."""
        bench = cast(Traffic, scheduler.settings["traffic"]) if scheduler.name == BENCH else None
        if bench or "dp" not in self.exchanges:
            scheduler = Choice(name="serial")
        stages = [candidate_plans(scheduler, self._context(stage)) for stage in range(self.parallel.size("pp"))]
        return [
            make_plan(
                self.parallel, self._layers, scheduler.name, [own[min(at, len(own) - 1)] for own in stages], bench
            )
            for at in range(max(map(len, stages)))
        ]

    def _context(self, stage: int) -> PlanContext:
        """To a stage's scheduler, the transfers that a block waits for are part of its compute."""
        layers, model = stage_of(self.parallel, self._layers, stage), self.parallel.transformer
        inside = [
            (each, self.route(traffic)) for traffic, each in self.exchanges.items() if traffic in ("tp", "ep")
        ]
        waits_ms = 2000 * sum(route.alone_s(exchange.bytes) for exchange, route in inside)
        again_ms = waits_ms * (model.passes - 1 if model else 0)
        route = self.route("dp" if "dp" in self.exchanges else next(iter(self.exchanges)))
        return PlanContext(
            layers=tuple(
                layer.model_copy(
                    update={"forward_ms": layer.forward_ms + waits_ms, "backward_ms": layer.backward_ms + again_ms}
                )
                for layer in layers
            ),
            bucket_rule=self._job.buckets,
            roles=("worker",) * max(map(len, replicas(self.parallel)), default=1),
            seconds_per_byte=route.seconds_per_byte,
            alone_s=route.alone_s,
            slowest=self._job.straggler,
        )

    def _in_every_pass(self, traffic: Traffic) -> bool:
        return traffic != "dp" or self.parallel.size("fsdp") > 1

    def _iteration(self) -> Iterator[tuple[Traffic, str, Group, float]]:
        """Each group's transfers of one iteration, summed. Stages may differ by a block."""
        parallel, micro_batches = self.parallel, self.parallel.micro_batches
        for traffic, (kind, groups, size) in self.exchanges.items():
            for group in groups:
                layers = stage_of(parallel, self._layers, parallel.position(group[0], "pp"))
                if traffic == "pp":
                    yield from ((traffic, kind, way, micro_batches * size) for way in (group, group[::-1]))
                elif traffic == "dp":  # a reduce-scatter takes the way of an all-gather
                    times = 3 * micro_batches if self._in_every_pass(traffic) else 1
                    yield traffic, kind, group, times * sum(layer.bytes for layer in layers)
                elif parallel.transformer:
                    yield traffic, kind, group, micro_batches * len(layers) * 2 * parallel.transformer.passes * size
        for group in parallel.groups("dp") if "ep" in self.exchanges else ():
            blocks = parallel.stage_layers(parallel.position(group[0], "pp"), len(self._layers))
            yield "dp", "all-reduce", group, expert_bytes(parallel, self._layers[blocks.start : blocks.stop])

    def _routes_in(self, exchange: Exchange, group: Group) -> list[tuple[Route, float]]:
        if exchange.kind != "all-to-all":
            return [(self._routes.of(exchange.kind, group), 1.0)]
        return [(self._routes.of("pull", pair[:2]), pair[2]) for pair in _pairs(exchange.kind, group)]


def busiest(job: Job, topology: Topology) -> tuple[Route, float]:
    """The route of the traffic that crowds a switch most, and how many of it would send as fast as any traffic."""
    model = ParallelJob(job, Routes(topology, job.hosts, job.rail))
    hosts = {port.name for host in job.hosts for port in topology.ports_of(host)}
    found = {traffic: model.route(traffic) for traffic in model.exchanges}
    bytes_per_s = max(len(job.ranks) * route.payload / route.seconds_per_byte for route in found.values())
    if model.parallel.skew and (experts := model.parallel.size("ep")) > 2:  # all may send to one popular expert
        even = found["ep"].port_s_per_byte
        load = {port: seconds * (1 if port in hosts else experts - 1) for port, seconds in even.items()}
        found["ep"] = replace(found["ep"], port_s_per_byte=load, seconds_per_byte=max(load.values()))

    def crowding(route: Route) -> float:
        return route.seconds_per_byte / max(route.port_s_per_byte.get(port, 0.0) for port in hosts)

    route = max(found.values(), key=lambda route: (route.window_limited, crowding(route)))
    return route, bytes_per_s * route.seconds_per_byte / route.payload


def _pairs(kind: str, group: Group) -> list[tuple[int, int, float]]:
    if kind == "all-to-all":
        return [(source, target, 1 / len(group)) for source, target in itertools.permutations(group, 2)]
    return connections(kind, group)
