"""A job whose model is split over its ranks: its plans, and its traffic without simulation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from testbed.collectives import algorithm_of
from testbed.collectives.routes import Route, Routes
from testbed.core.errors import InputError
from testbed.core.timeline import Silence
from testbed.schedulers import candidate_plans, scheduler_of
from testbed.schedulers.base import Plan, PlanContext
from testbed.schedulers.measuring import Bench
from testbed.schema.parallel import Group, PairBytes, Parallel, ParallelSummary, Traffic, TrafficTerm
from testbed.schema.result import ClosedForms, Prediction, WorkloadSummary
from testbed.schema.scenario import Choice, Job
from testbed.schema.topology import Topology
from testbed.schema.workload import Workload
from testbed.workloads.base import Demands, Exchange, JobWorkload, Sender
from testbed.workloads.split.layout import Layout, exchanges, expert_bytes, replicas, stage_of
from testbed.workloads.split.plan import SplitPlan


class SplitWorkload(JobWorkload):
    """A job with tensor, pipeline, expert or sharded parallelism, or any Transformer described by its sizes."""

    ranks_alike = False
    most_gain_over_serial = None
    like_ddp = False
    """A split model does not use DDP, and the layers of a sized Transformer are whole blocks."""

    def __init__(self, job: Job, parallel: Parallel) -> None:
        super().__init__(job)
        self.parallel = parallel
        self.replicated = dict(parallel.sizes).keys() == {"dp"}
        self.stages = parallel.size("pp")
        self.micro_batches = parallel.micro_batches
        self.exchanges = exchanges(parallel, job.workload.layers)

    def formulas(self, routes: Routes) -> "Formulas":
        return Formulas(self.parallel, self.job.workload, routes)

    def plans(self, scheduler: Choice, context: PlanContext, routes: Routes) -> list[Plan]:
        """The scheduler plans for each stage, and in one candidate all stages follow the same one of its plans."""
        bench = cast(Traffic, scheduler.settings["traffic"]) if scheduler_of(scheduler) is Bench else None
        if bench or "dp" not in self.exchanges:  # there are no gradients to schedule, but a stage needs its buckets
            scheduler = Choice(name="serial")
        formulas = self.formulas(routes)
        contexts = (self._stage_context(stage, formulas, routes) for stage in range(self.stages))
        stages = [candidate_plans(scheduler, own) for own in contexts]
        candidates = ([own[min(at, len(own) - 1)] for own in stages] for at in range(max(map(len, stages))))
        layouts = (Layout.of(self.parallel, self.job.workload, plans, bench) for plans in candidates)
        return [*map(SplitPlan.following, layouts)]

    def sender(self, topology: Topology) -> Sender:
        """The traffic that crowds a switch most, with enough connections to send as fast as any traffic does."""
        job = self.job
        routes = dict(self.formulas(Routes.of_job(job, topology)).routes)
        hosts = {port.name for host in job.hosts for port in topology.ports_of(host)}
        bytes_per_s = max(len(job.ranks) * route.payload / route.seconds_per_byte for route in routes.values())
        if self.parallel.skew and (experts := self.parallel.size("ep")) > 2:  # all may send to one popular expert
            even = routes["ep"].port_s_per_byte
            load = {port: seconds * (1 if port in hosts else experts - 1) for port, seconds in even.items()}
            routes["ep"] = replace(routes["ep"], port_s_per_byte=load, seconds_per_byte=max(load.values()))

        def crowding(route: Route) -> float:
            return route.seconds_per_byte / max(route.port_s_per_byte.get(port, 0.0) for port in hosts)

        busiest = max(routes.values(), key=lambda route: (route.window_limited, crowding(route)))
        return Sender(busiest, bytes_per_s * busiest.seconds_per_byte / busiest.payload)

    def link_rate_bps(self, topology: Topology) -> float:
        """The rate of the slowest link from the first rank, whose own link may be one inside a machine."""
        first, *others = self.job.hosts
        return min(port.link.rate_bps for host in others for port in topology.path(first, host, self.job.rail))

    def idle_gaps(self, silences: Iterable[Silence], topology: Topology) -> list[tuple[float, float]]:
        """Tensor and expert parallelism leave the ports idle in every block."""
        routes, gaps = Routes(topology, self.job.hosts, self.job.rail), []
        for span, idle_s in silences:
            if idle_s:
                kind = span.kind if algorithm_of(span.kind).point_to_point else "all-gather"
                route = routes.of(kind, span.members)
                gaps.append((idle_s, route.seconds_per_byte / route.payload))
        return gaps

    def closed_forms(self, routes: Routes) -> ClosedForms:
        """The formulas stand for serial. The only bound on the other schedules is the pipeline's compute."""
        stages = (stage_of(self.parallel, self.job.workload.layers, stage) for stage in range(self.stages))
        times_s = [sum(layer.forward_ms + layer.backward_ms for layer in stage) / 1000 for stage in stages]
        least_ms = 1000 * max(sum(times_s[:stage]) + self.micro_batches * own for stage, own in enumerate(times_s))
        if self.stages == 1:  # the stages of a pipeline can update while they wait
            least_ms += self.job.workload.optimizer_ms
        all_ms = 1000 * self.formulas(routes).iteration_s
        return ClosedForms(serial_ms=all_ms, barrier_ms=least_ms, optimal_ms=least_ms, optimal_by_layer_ms=least_ms)

    @property
    def demands(self) -> Demands:
        return super().demands._replace(gathers_parameters=self.parallel.sharded)

    def summary(self, routes: Routes) -> WorkloadSummary:
        parallel = self.formulas(routes).summary(self.job.hosts)
        return super().summary(routes).model_copy(update={"parallel": parallel})

    def describe_closed_forms(self, prediction: Prediction) -> str:
        return ""

    def _algorithm(self, routes: Routes) -> str:
        return _all_reduce(self.parallel, routes)

    def _route(self, routes: Routes) -> Route:
        """A stand-in, on which the workload's bytes take as long as all traffic does by the formulas."""
        formulas = self.formulas(routes)
        seconds_per_byte = sum(formulas.traffic_s.values()) / self.job.workload.bytes
        return replace(next(iter(formulas.routes.values())), seconds_per_byte=seconds_per_byte)

    def _stage_context(self, stage: int, formulas: "Formulas", all_routes: Routes) -> PlanContext:
        """To a stage's scheduler, the transfers that a block waits for are part of its compute."""
        model, routes = self.parallel.transformer, formulas.routes
        inside = [traffic for traffic in self.exchanges if traffic in ("tp", "ep")]
        # Both halves of a block wait for one tensor-parallel all-reduce, and its tokens go out and return.
        waits_ms = 2000 * sum(routes[traffic].alone_s(self.exchanges[traffic].bytes) for traffic in inside)
        again_ms = waits_ms * (model.passes - 1 if model else 0)
        route = routes.get("dp") or next(iter(routes.values()))
        return PlanContext(
            layers=tuple(
                layer.model_copy(
                    update={"forward_ms": layer.forward_ms + waits_ms, "backward_ms": layer.backward_ms + again_ms}
                )
                for layer in stage_of(self.parallel, self.job.workload.layers, stage)
            ),
            bucket_rule=self.job.buckets,
            roles=("worker",) * max(map(len, replicas(self.parallel)), default=1),
            seconds_per_byte=route.seconds_per_byte,
            alone_s=route.alone_s,
            route=route,
            algorithm=self._algorithm(all_routes),
            piece_s=all_routes.host_model.piece_s,
            slowest=self.job.straggler,
        )


class Formulas:
    """The formulas of Li et al. (APNet 2024) give the times of the mean stage if nothing overlaps."""

    def __init__(self, parallel: Parallel, workload: Workload, routes: Routes) -> None:
        self._parallel = parallel
        self._layers = workload.layers
        self._exchanges = exchanges(parallel, workload.layers, _all_reduce(parallel, routes))
        self.routes = {traffic: _side_by_side(exchange, routes) for traffic, exchange in self._exchanges.items()}
        """The route of each kind of traffic, when all of its groups send at once."""
        self.compute_s = (workload.forward_ms + workload.backward_ms) / 1000
        update_s = workload.optimizer_ms / 1000
        self.traffic_s = {each: size / self.bytes_per_s(each) for each, size in self.volumes_bytes().items()}
        waits_s = sum(seconds for traffic, seconds in self.traffic_s.items() if self._in_every_pass(traffic))
        self.bubble_s = (parallel.size("pp") - 1) * (self.compute_s + waits_s) / parallel.micro_batches
        """The time for which a stage idles while the pipeline fills and drains."""
        self.iteration_s = self.compute_s + sum(self.traffic_s.values()) + self.bubble_s + update_s
        self.compute_s += update_s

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


def _all_reduce(parallel: Parallel, routes: Routes) -> str:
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
    load: defaultdict[str, float] = defaultdict(float)
    for route, share in parts:
        for port, seconds in route.port_s_per_byte.items():
            load[port] += seconds * share
    longest = max((route for route, _ in parts), key=lambda route: route.round_trip_s)
    return replace(
        longest, payload=exchange.bus_factor, port_s_per_byte=dict(load), seconds_per_byte=max(load.values())
    )
