"""A split model's times and traffic by the formulas of Li et al. (APNet 2024) and our additions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testbed.collectives import algorithm_of
from testbed.collectives.routes import Route, Routes, joint_load
from testbed.core.errors import InputError
from testbed.schema.parallel import Group, PairBytes, Parallel, ParallelSummary, Traffic, TrafficTerm
from testbed.schema.scaling import VALUE_BYTES
from testbed.schema.workload import Workload
from testbed.workloads.base import Exchange
from testbed.workloads.split.layout import exchanges, expert_bytes, norm_groups, replicas, stage_of


class Formulas:
    """The formulas of Li et al. (APNet 2024) give the times of the mean stage if nothing overlaps."""

    def __init__(self, parallel: Parallel, workload: Workload, routes: Routes, *, clip: bool) -> None:
        self._parallel = parallel
        self._micro_batches = parallel.micro_batches * workload.passes
        self._layers = workload.layers
        self._exchanges = exchanges(parallel, workload.layers, dense_kind(parallel, routes))
        self.routes = {traffic: _side_by_side(exchange, routes) for traffic, exchange in self._exchanges.items()}
        """The route of each kind of traffic, when all of its groups send at once."""
        self.compute_s = workload.passes * (workload.forward_ms + workload.backward_ms) / 1000
        update_s = workload.optimizer_ms / 1000
        self.traffic_s = {each: size / self.bytes_per_s(each) for each, size in self.volumes_bytes().items()}
        waits_s = sum(seconds * self._share_in_passes(traffic) for traffic, seconds in self.traffic_s.items())
        self.bubble_s = (parallel.size("pp") - 1) * (self.compute_s + waits_s) / self._micro_batches
        """The time for which a stage idles while the pipeline fills and drains."""
        parts = norm_groups(parallel) if clip else []
        self.norm_s = max((routes.of("tree-sum", group).alone_s(VALUE_BYTES) for group in parts), default=0.0)
        self.iteration_s = self.compute_s + sum(self.traffic_s.values()) + self.bubble_s + update_s + self.norm_s
        self.compute_s += update_s

    def bytes_per_s(self, traffic: Traffic) -> float:
        """The bus bandwidth: as measured, or else what the links allow the traffic's typical message."""
        exchange = self._exchanges[traffic]
        allowed = exchange.bytes * exchange.bus_factor / self.routes[traffic].alone_s(exchange.bytes)
        return self._parallel.measured_bytes_per_s.get(traffic, allowed)

    def volumes_bytes(self) -> dict[Traffic, float]:
        """The bytes that a rank sends in one iteration. The terms for sharding and for ep are not the paper's."""
        parallel, stages = self._parallel, self._parallel.size("pp")
        blocks = len(self._layers) / stages
        volumes = {
            traffic: self._count(traffic, blocks) * exchange.bytes * exchange.bus_factor
            for traffic, exchange in self._exchanges.items()
        }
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
            norm_ms=1000 * self.norm_s,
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

    def _counts(self, traffic: Traffic, blocks: float) -> tuple[float, float]:
        """A stage's number of typical messages: in each micro-batch, and beyond those in an iteration."""
        parallel = self._parallel
        if traffic == "pp":
            return 2, 0
        if traffic in ("tp", "ep"):
            assert parallel.transformer
            return blocks * 2 * parallel.transformer.passes, 0
        each, once = (1.0, 0.0) if parallel.scatters_always else (0.0, 1.0)
        if traffic == "dp" and parallel.zero:  # an all-gather takes the way of a reduce-scatter
            once += parallel.parameter_share
        elif traffic == "dp" and parallel.sharded:
            each += 2 * parallel.parameter_share
        return blocks * each, blocks * once

    def _count(self, traffic: Traffic, blocks: float) -> float:
        each, once = self._counts(traffic, blocks)
        return self._micro_batches * each + once

    def _share_in_passes(self, traffic: Traffic) -> float:
        """The share of the traffic that the micro-batches wait for, and that therefore lengthens the bubble."""
        return self._micro_batches * self._counts(traffic, 1)[0] / self._count(traffic, 1)

    def _iteration(self) -> Iterator[tuple[Traffic, str, Group, float]]:
        """The bytes of each group's transfers in one iteration. Stages may differ by a block."""
        parallel = self._parallel
        stages = [stage_of(parallel, self._layers, stage) for stage in range(parallel.size("pp"))]
        for traffic, (kind, groups, size) in self._exchanges.items():
            for group in groups:
                layers = stages[parallel.position(group[0], "pp")]
                if traffic == "pp":
                    yield from ((traffic, kind, way, self._micro_batches * size) for way in (group, group[::-1]))
                elif traffic in ("dp", "hsdp"):
                    held = sum(layer.bytes for layer in layers) / (
                        parallel.size("fsdp") if traffic == "hsdp" else 1
                    )
                    yield traffic, kind, group, self._count(traffic, 1) * held
                else:
                    yield traffic, kind, group, self._count(traffic, len(layers)) * size
        for group in parallel.groups("dp") if "ep" in self._exchanges else ():
            blocks = parallel.stage_layers(parallel.position(group[0], "pp"), len(self._layers))
            yield "dp", "all-reduce", group, expert_bytes(parallel, self._layers[blocks.start : blocks.stop])


def dense_kind(parallel: Parallel, routes: Routes) -> str:
    """The kind of transfer that carries the gradients of every stage's replicas."""
    kind, *others = {routes.all_reduce(group) for group in replicas(parallel)} or {"all-reduce"}
    if others:
        raise InputError("it needs the replicas of every stage to be spread alike over the machines or switches")
    return kind


def _side_by_side(exchange: Exchange, routes: Routes) -> Route:
    """The routes of all groups added up, as they meet on the links between machines."""
    if (algorithm := algorithm_of(exchange.kind)).uneven:
        edges = (edge for group in exchange.groups for edge in algorithm.edges(group))
        parts = [(routes.of("pull", (source, target)), share) for source, target, share in edges]
    else:
        parts = [(routes.of(exchange.kind, group), 1.0) for group in exchange.groups]
    load = joint_load(parts)
    longest = max((route for route, _ in parts), key=lambda route: route.round_trip_s)
    return replace(longest, payload=exchange.bus_factor, port_s_per_byte=load, seconds_per_byte=max(load.values()))
