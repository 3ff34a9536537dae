"""A job whose model is split over its ranks: its plans, and what the other stages ask of it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

from testbed.collectives import algorithm_of
from testbed.collectives.routes import Route, Routes
from testbed.core.timeline import Silence
from testbed.schedulers import candidate_plans, scheduler_of
from testbed.schedulers.base import Plan, PlanContext
from testbed.schedulers.measuring import Bench
from testbed.schedulers.sharded import ShardedContext
from testbed.schema.parallel import Parallel, Traffic
from testbed.schema.result import ClosedForms, Prediction, WorkloadSummary
from testbed.schema.scenario import Choice, Job
from testbed.schema.topology import Topology
from testbed.workloads.base import Demands, JobWorkload, Sender
from testbed.workloads.split.formulas import Formulas, dense_kind
from testbed.workloads.split.layout import Layout, exchanges, replicas, stage_of, update_s_per_byte
from testbed.workloads.split.plan import SplitPlan, one_forward_one_backward
from testbed.workloads.split.shards import round_of


class SplitWorkload(JobWorkload):
    """A job with tensor, pipeline, expert or sharded parallelism, or any Transformer described by its sizes."""

    most_gain_over_serial = None
    like_ddp = False
    """A split model does not use DDP, and the layers of a sized Transformer are whole blocks."""

    def __init__(self, job: Job, parallel: Parallel) -> None:
        super().__init__(job)
        self.parallel = parallel
        self.replicated = dict(parallel.sizes).keys() == {"dp"} and not parallel.sharded
        self.stages = parallel.size("pp")
        self.micro_batches = parallel.micro_batches
        self._all_micro_batches = parallel.micro_batches * job.workload.passes
        self.exchanges = exchanges(parallel, job.workload.layers)

    def formulas(self, routes: Routes) -> Formulas:
        return Formulas(self.parallel, self.job.workload, routes, clip=bool(self.job.clip))

    def plans(self, scheduler: Choice, context: PlanContext, routes: Routes) -> list[Plan]:
        """The scheduler plans for each stage, and in one candidate all stages follow the same one of its plans."""
        bench = cast(Traffic, scheduler.settings["traffic"]) if scheduler_of(scheduler) is Bench else None
        if bench or "dp" not in self.exchanges:  # there are no gradients to schedule, but a stage needs its buckets
            scheduler = Choice(name="serial")
        formulas = self.formulas(routes)
        contexts = (self._stage_context(stage, formulas, routes) for stage in range(self.stages))
        stages = [candidate_plans(scheduler, own) for own in contexts]
        candidates = ([own[min(at, len(own) - 1)] for own in stages] for at in range(max(map(len, stages))))
        layout_of = partial(Layout.of, self.parallel, self.job.workload, bench=bench, clip=bool(self.job.clip))
        return [SplitPlan.following(layout_of(plans)) for plans in candidates]

    @property
    def ranks_alike(self) -> bool:
        return super().ranks_alike and self.parallel.one_group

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
        count = self._all_micro_batches
        least_ms = 1000 * max(sum(times_s[:stage]) + count * own for stage, own in enumerate(times_s))
        if self.stages == 1:  # the stages of a pipeline can update while they wait
            least_ms += self.job.workload.optimizer_ms
        all_ms = 1000 * self.formulas(routes).iteration_s
        return ClosedForms(serial_ms=all_ms, barrier_ms=least_ms, optimal_ms=least_ms, optimal_by_layer_ms=least_ms)

    @property
    def demands(self) -> Demands:
        return super().demands._replace(gathers_parameters=self.parallel.size("fsdp") > 1)

    def summary(self, routes: Routes) -> WorkloadSummary:
        parallel = self.formulas(routes).summary(self.job.hosts)
        return super().summary(routes).model_copy(update={"parallel": parallel})

    def describe_closed_forms(self, prediction: Prediction) -> str:
        return ""

    def _algorithm(self, routes: Routes) -> str:
        return dense_kind(self.parallel, routes)

    def _route(self, routes: Routes) -> Route:
        """A stand-in, on which the workload's bytes take as long as all traffic does by the formulas."""
        formulas = self.formulas(routes)
        seconds_per_byte = sum(formulas.traffic_s.values()) / self.job.workload.bytes
        return replace(next(iter(formulas.routes.values())), seconds_per_byte=seconds_per_byte)

    def _stage_context(self, stage: int, formulas: Formulas, all_routes: Routes) -> PlanContext:
        """To a stage's scheduler, the transfers that a block waits for are part of its compute."""
        model, routes = self.parallel.transformer, formulas.routes
        inside = [traffic for traffic in self.exchanges if traffic in ("tp", "ep")]
        # Both halves of a block wait for one tensor-parallel all-reduce, and its tokens go out and return.
        waits_ms = 2000 * sum(routes[traffic].alone_s(self.exchanges[traffic].bytes) for traffic in inside)
        again_ms = waits_ms * (model.passes - 1 if model else 0)
        route = routes.get("dp") or next(iter(routes.values()))
        context = PlanContext(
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
            clip=self.job.clip,
            piece_s=all_routes.host_model.piece_s,
            slowest=self.job.straggler,
        )
        if not self.parallel.sharded:
            return context
        work = partial(
            round_of,
            self.parallel,
            one_forward_one_backward(stage, self.stages, self._all_micro_batches),
            clip=bool(self.job.clip),
            update_s_per_byte=update_s_per_byte(self.parallel, self.job.workload),
        )
        return ShardedContext(
            **vars(context), round_of=work, any_buckets=bool(self.parallel.zero), sum_route=routes.get("hsdp")
        )
