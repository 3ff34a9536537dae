"""A split model's iteration without simulation: the formulas of Li et al. (APNet 2024), and the traffic matrix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from testbed.collectives import algorithm_of
from testbed.collectives.routes import Route, Routes
from testbed.schema.parallel import Group, PairBytes, Parallel, ParallelSummary, Traffic, TrafficTerm
from testbed.schema.workload import Workload
from testbed.workloads.base import Exchange
from testbed.workloads.split.layout import exchanges, expert_bytes, stage_of


class Formulas:
    """The times of the mean stage on given links, if nothing overlaps."""

    def __init__(self, parallel: Parallel, workload: Workload, routes: Routes) -> None:
        self._parallel = parallel
        self._layers = workload.layers
        self._exchanges = exchanges(parallel, workload.layers)
        self.routes = {traffic: _route(exchange, routes) for traffic, exchange in self._exchanges.items()}
        """The route of each kind of traffic, when all of its groups send at once."""
        self.compute_s = (workload.forward_ms + workload.backward_ms) / 1000

    @property
    def iteration_s(self) -> float:
        return self.compute_s + sum(self.traffic_s.values()) + self.bubble_s

    @cached_property
    def traffic_s(self) -> dict[Traffic, float]:
        return {traffic: size / self.bytes_per_s(traffic) for traffic, size in self.volumes_bytes().items()}

    @property
    def bubble_s(self) -> float:
        """The time for which a stage idles while the pipeline fills and drains."""
        waits_s = sum(seconds for traffic, seconds in self.traffic_s.items() if self._in_every_pass(traffic))
        return (self._parallel.size("pp") - 1) * (self.compute_s + waits_s) / self._parallel.micro_batches

    def bytes_per_s(self, traffic: Traffic) -> float:
        """The bus bandwidth: as measured, or else what the links allow the traffic's typical message."""
        exchange = self._exchanges[traffic]
        allowed = exchange.bytes * exchange.bus_factor / self.routes[traffic].alone_s(exchange.bytes)
        return self._parallel.measured_bytes_per_s.get(traffic, allowed)

    def volumes_bytes(self) -> dict[Traffic, float]:
        """The bytes that a rank sends in one iteration. The terms for fsdp and ep are not the paper's."""
        parallel, stages = self._parallel, self._parallel.size("pp")
        blocks = len(self._layers) / stages
        in_blocks = blocks * 2 * (parallel.transformer.passes if parallel.transformer else 0)
        counts = {"tp": in_blocks, "ep": in_blocks, "pp": 2, "dp": 3 * blocks}
        volumes = {}
        for traffic, exchange in self._exchanges.items():
            count = parallel.micro_batches * counts[traffic] if self._in_every_pass(traffic) else blocks
            volumes[traffic] = count * exchange.bytes * exchange.bus_factor
        if parallel.size("ep") > 1:
            volumes["dp"] += expert_bytes(parallel, self._layers) / stages * 2 * (1 - 1 / parallel.size("dp"))
        return volumes

    def matrix_bytes(self) -> dict[tuple[int, int, Traffic], float]:
        """The TCP payload of one iteration, by sender, receiver and traffic. Experts count as equally popular."""
        matrix: defaultdict[tuple[int, int, Traffic], float] = defaultdict(float)
        for traffic, kind, group, size in self._iteration():
            for source, target, payload in algorithm_of(kind).edges(group):
                matrix[source, target, traffic] += size * payload
        return dict(sorted(matrix.items()))

    def summary(self, hosts: Sequence[str]) -> ParallelSummary:
        """All of these figures as they are stored, given the host of each rank."""
        return ParallelSummary(
            strategy=self._parallel.text,
            iteration_ms=1000 * self.iteration_s,
            compute_ms=1000 * self.compute_s,
            bubble_ms=1000 * self.bubble_s,
            traffic={
                traffic: TrafficTerm(
                    ms=1000 * self.traffic_s[traffic],
                    bytes=round(size),
                    busbw_gbit=8 * self.bytes_per_s(traffic) / 1e9,
                    measured=traffic in self._parallel.measured_bytes_per_s,
                )
                for traffic, size in self.volumes_bytes().items()
            },
            matrix=tuple(
                PairBytes(source=hosts[source], target=hosts[target], traffic=traffic, bytes=round(size))
                for (source, target, traffic), size in self.matrix_bytes().items()
            ),
        )

    def _in_every_pass(self, traffic: Traffic) -> bool:
        return traffic != "dp" or self._parallel.sharded

    def _iteration(self) -> Iterator[tuple[Traffic, str, Group, float]]:
        """The bytes of each group's transfers in one iteration. Stages may differ by a block."""
        parallel, micro_batches = self._parallel, self._parallel.micro_batches
        for traffic, (kind, groups, size) in self._exchanges.items():
            for group in groups:
                layers = stage_of(parallel, self._layers, parallel.position(group[0], "pp"))
                if traffic == "pp":
                    yield from ((traffic, kind, way, micro_batches * size) for way in (group, group[::-1]))
                elif traffic == "dp":  # a reduce-scatter takes the way of an all-gather
                    times = 3 * micro_batches if self._in_every_pass(traffic) else 1
                    yield traffic, kind, group, times * sum(layer.bytes for layer in layers)
                elif parallel.transformer:
                    yield traffic, kind, group, micro_batches * len(layers) * 2 * parallel.transformer.passes * size
        for group in parallel.groups("dp") if "ep" in self._exchanges else ():
            blocks = parallel.stage_layers(parallel.position(group[0], "pp"), len(self._layers))
            yield "dp", "all-reduce", group, expert_bytes(parallel, self._layers[blocks.start : blocks.stop])


def _route(exchange: Exchange, routes: Routes) -> Route:
    """The routes of all groups added up, as they meet on the links between machines."""
    parts = [part for group in exchange.groups for part in _routes_in(exchange, group, routes)]
    load: defaultdict[str, float] = defaultdict(float)
    for route, share in parts:
        for port, seconds in route.port_s_per_byte.items():
            load[port] += seconds * share
    longest = max((route for route, _ in parts), key=lambda route: route.round_trip_s)
    return replace(
        longest, payload=exchange.bus_factor, port_s_per_byte=dict(load), seconds_per_byte=max(load.values())
    )


def _routes_in(exchange: Exchange, group: Group, routes: Routes) -> list[tuple[Route, float]]:
    """The routes of one group's transfer, each with its share of the bytes."""
    if not (algorithm := algorithm_of(exchange.kind)).uneven:
        return [(routes.of(exchange.kind, group), 1.0)]
    return [(routes.of("pull", (source, target)), payload) for source, target, payload in algorithm.edges(group)]
