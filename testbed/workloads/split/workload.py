"""A job whose model is split over its ranks: which policies apply to it, their plans, and its traffic."""

from dataclasses import replace
from typing import ClassVar, cast

from testbed.collectives.routes import Route, Routes
from testbed.schedulers import candidate_plans, scheduler_of
from testbed.schedulers.base import Plan, PlanContext
from testbed.schedulers.measuring import Bench
from testbed.schema.parallel import Parallel, Traffic
from testbed.schema.result import ClosedForms, Prediction, WorkloadSummary
from testbed.schema.scenario import Choice, Job
from testbed.schema.topology import Topology
from testbed.workloads.base import Demands, JobWorkload, Sender
from testbed.workloads.split.formulas import Formulas
from testbed.workloads.split.layout import Layout, exchanges, replicas, stage_of
from testbed.workloads.split.plan import SplitPlan


class SplitWorkload(JobWorkload):
    """A job with tensor, pipeline, expert or sharded parallelism, or any Transformer described by its sizes."""

    in_groups: ClassVar[bool] = True
    most_gain_over_serial: ClassVar[int | None] = None

    def __init__(self, job: Job, parallel: Parallel) -> None:
        super().__init__(job)
        self.parallel = parallel
        self.replicated = dict(parallel.sizes).keys() == {"dp"}
        self.stages = parallel.size("pp")
        self.micro_batches = parallel.micro_batches
        self.exchanges = exchanges(parallel, job.workload.layers)

    def formulas(self, routes: Routes) -> Formulas:
        return Formulas(self.parallel, self.job.workload, routes)

    def plans(self, scheduler: Choice, context: PlanContext, routes: Routes) -> list[Plan]:
        """The scheduler plans for each stage, and in one candidate all stages follow the same one of its plans."""
        bench = cast(Traffic, scheduler.settings["traffic"]) if scheduler_of(scheduler) is Bench else None
        if bench or "dp" not in self.exchanges:  # there are no gradients to schedule, but a stage needs its buckets
            scheduler = Choice(name="serial")
        formulas, layers = self.formulas(routes), self.job.workload.layers
        stages = [candidate_plans(scheduler, self._stage_context(stage, formulas)) for stage in range(self.stages)]
        candidates = ([own[min(at, len(own) - 1)] for own in stages] for at in range(max(map(len, stages))))
        return [SplitPlan.following(Layout.of(self.parallel, layers, plans, bench)) for plans in candidates]

    @property
    def ranks_alike(self) -> bool:
        return False

    def route(self, routes: Routes) -> Route:
        """A stand-in, on which the workload's bytes take as long as all traffic does by the formulas."""
        formulas = self.formulas(routes)
        seconds_per_byte = sum(formulas.traffic_s.values()) / self.job.workload.bytes
        return replace(next(iter(formulas.routes.values())), seconds_per_byte=seconds_per_byte)

    def sender(self, topology: Topology) -> Sender:
        """The traffic that crowds a switch most, with enough connections to send as fast as any traffic does."""
        job = self.job
        routes = dict(self.formulas(Routes(topology, job.hosts, job.rail)).routes)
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

    def closed_forms(self, routes: Routes) -> ClosedForms:
        """The formulas stand for serial. The only bound on the other schedules is the pipeline's compute."""
        stages = (stage_of(self.parallel, self.job.workload.layers, stage) for stage in range(self.stages))
        times_s = [sum(layer.forward_ms + layer.backward_ms for layer in stage) / 1000 for stage in stages]
        least_ms = 1000 * max(sum(times_s[:stage]) + self.micro_batches * own for stage, own in enumerate(times_s))
        serial_ms = 1000 * self.formulas(routes).iteration_s
        return ClosedForms(
            serial_ms=serial_ms, barrier_ms=least_ms, optimal_ms=least_ms, optimal_by_layer_ms=least_ms
        )

    @property
    def demands(self) -> Demands:
        return super().demands._replace(gathers_parameters=self.parallel.sharded)

    @property
    def like_ddp(self) -> bool:
        """A split model does not use DDP, and the layers of a sized Transformer are whole blocks."""
        return False

    def summary(self, routes: Routes) -> WorkloadSummary:
        return (
            super().summary(routes).model_copy(update={"parallel": self.formulas(routes).summary(self.job.hosts)})
        )

    def describe_closed_forms(self, prediction: Prediction) -> str:
        return ""

    def _stage_context(self, stage: int, formulas: Formulas) -> PlanContext:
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
            slowest=self.job.straggler,
        )
