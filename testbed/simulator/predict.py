"""Plan and simulate a scenario's jobs under a policy."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from testbed.collectives.routes import Route, Routes
from testbed.core import progress
from testbed.core.errors import InputError
from testbed.core.limits import MAX_ITERATIONS
from testbed.core.timeline import Timeline, trim_marks
from testbed.queues import make_queue
from testbed.queues.base import LEVELS, Queue
from testbed.queues.fifo import Fifo
from testbed.schedulers import candidate_plans, links_to_probe
from testbed.schedulers.base import CLEARLY_FASTER, Plan, PlanContext
from testbed.schedulers.buckets import Bucket, cut
from testbed.schedulers.hints import lane_marks
from testbed.schema.costs import CostCurve
from testbed.schema.scaling import VALUE_BYTES
from testbed.schema.scenario import Choice, Job, Policy, Scenario
from testbed.simulator import closed_form
from testbed.simulator.crowding import waits_at_switch
from testbed.simulator.simulation import SimulatedJob, Simulation
from testbed.workloads.servers.scheduler import with_servers
from testbed.workloads.split.formulas import ParallelJob
from testbed.workloads.split.program import rank_program

_MOST_ITERATIONS = 5 * MAX_ITERATIONS
_TOO_MANY_ITERATIONS = (
    f"a job would run over {_MOST_ITERATIONS:,} iterations before the other jobs, or the schedule, "
    "have ended: use jobs of more similar length, fewer iterations or an earlier schedule"
)


@dataclass(frozen=True)
class Forecast:
    """Of one job."""

    plan: Plan
    marks: tuple[int, ...]
    timeline: Timeline
    """Of the first worker."""
    iteration_s: float


class Simulator:
    def __init__(self, scenario: Scenario, probed: Mapping[int, tuple[CostCurve, ...]] | None = None) -> None:
        """`probed` has the costs that were measured for some jobs, for the schedulers that plan from such."""
        self.scenario = scenario
        self._probed = probed or {}
        self._plans: dict[str, list[Plan]] = {}
        self.routes = [Routes(scenario.topology, job.hosts, job.rail, scenario.costs) for job in scenario.jobs]
        self.contexts = [_context(job, routes) for job, routes in zip(scenario.jobs, self.routes, strict=True)]

    def forecast(self, policy: Policy, *, overhead_s: float = 0.0) -> list[Forecast]:
        """One for each job. `overhead_s` is a further start-up cost for every transfer."""
        simulate = partial(self._simulate, self.plans_of(policy), make_queue(policy.queue), self.span_s, overhead_s)
        # With the draws that the repeats will meet, and summed up as they will be.
        repeats = self.scenario.run.repeats if any(job.compute_jitter for job in self.scenario.jobs) else 1
        with progress.doing(self._title(policy)):
            with progress.doing(f"repeat 1 of {repeats}" if repeats > 1 else ""):
                first = simulate()
            times_s = [[forecast.iteration_s] for forecast in first]
            for repeat in range(2, repeats + 1):
                with progress.doing(f"repeat {repeat} of {repeats}"):
                    for own_s, forecast in zip(times_s, simulate(repeat), strict=True):
                        own_s.append(forecast.iteration_s)
        return [replace(each, iteration_s=statistics.median(own)) for each, own in zip(first, times_s, strict=True)]

    def _title(self, policy: Policy) -> str:
        policies = self.scenario.policies
        if policy not in policies:
            return policy.name
        return f"{policy.name} (policy {policies.index(policy) + 1} of {len(policies)})"

    def closed_forms_s(self) -> tuple[float, float, float, float]:
        """Of the first job: serial, with a barrier, optimal, and optimal with a bucket per layer."""
        job = self.scenario.jobs[0]
        if job.parallel:
            return ParallelJob(job, self.routes[0]).closed_forms_s()
        route = self.routes[0].exchange(job.roles)
        buckets, layers = _loads(job, job.buckets, route), _loads(job, "layer", route)
        seconds_per_byte = route.seconds_per_byte
        in_turn = [("push",), ("pull",)] if job.servers else [()]
        return (
            closed_form.serial_s(
                buckets, sum(self.routes[0].exchange(job.roles, each).seconds_per_byte for each in in_turn)
            ),
            closed_form.barrier_s(buckets, seconds_per_byte),
            closed_form.optimal_s(buckets, seconds_per_byte),
            closed_form.optimal_s(layers, seconds_per_byte),
        )

    @cached_property
    def span_s(self) -> float:
        """The least time for which every policy is timed, so that all of them meet the whole of a schedule.

        The last state of the links lasts as long as the one before it.
        """
        times_s = sorted({0.0, *(change.at_s for change in self.scenario.topology.schedule)})
        if len(times_s) == 1:
            return 0.0
        own_s: list[float] = []
        for policy in self.scenario.policies:
            plans = self.plans_of(policy)
            with progress.doing(f"the length of a run of {self._title(policy)}"):
                forecasts = self._simulate(plans, make_queue(policy.queue))
            # If these iterations came before the first change, many more like them will. They vary a little.
            before = [each.iteration_s for each in forecasts if _timed_s(each) < times_s[1]]
            if times_s[1] > 1.25 * _MOST_ITERATIONS * min(before, default=math.inf):
                raise InputError(_TOO_MANY_ITERATIONS)
            own_s += map(_timed_s, forecasts)
        return max(2 * times_s[-1] - times_s[-2], *own_s) * (1 - 1e-9)

    def alone(self, job: int) -> "Simulator":
        """Of this job, without any other traffic."""
        return Simulator(self.scenario.model_copy(update={"jobs": (self.scenario.jobs[job],), "background": ()}))

    def plans_of(self, policy: Policy) -> list[Plan]:
        key = policy.scheduler.model_dump_json()
        if key not in self._plans:
            with progress.doing(f"plans for {self._title(policy)}"):
                self._plans[key] = [self._best_plan(policy.scheduler, job) for job in range(len(self.contexts))]
        return self._plans[key]

    def _best_plan(self, scheduler: Choice, job: int) -> Plan:
        context, overhead_s = self.contexts[job], 0.0
        if job in self._probed and links_to_probe(scheduler):
            curve = self._probed[job][0]
            overhead_s = max(0.0, curve.alone_s[0] - context.alone_s(curve.bytes[0]))
            context = replace(
                context,
                curves=self._probed[job],
                alone_s=curve.alone,
                seconds_per_byte=curve.seconds_per_byte,
                busy_s=None,
            )
        alone = cache(partial(self.alone, job))

        def trial_s(plan: Plan) -> float:
            return alone()._simulate([with_servers(plan)], Fifo(), overhead_s=overhead_s)[0].iteration_s

        own = self.scenario.jobs[job]
        split = own.parallel and ParallelJob(own, self.routes[job]).plans(scheduler)
        best, *others = split or candidate_plans(scheduler, replace(context, trial_s=trial_s))
        best_s = trial_s(best) if others else 0.0
        for plan in others:
            if plan.least_s < CLEARLY_FASTER * best_s and (plan_s := trial_s(plan)) < CLEARLY_FASTER * best_s:
                best, best_s = plan, plan_s
        return best

    def lengths(self, plans: Sequence[Plan]) -> tuple[int, int]:
        """The iterations of warm-up, and those that are timed."""
        run, period = self.scenario.run, math.lcm(*(plan.period for plan in plans))
        # In real training, a longer warm-up would be more steps before the links' schedule begins.
        replayed = [plan for plan, job in zip(plans, self.scenario.jobs, strict=True) if not job.training]
        iterations = max(run.iterations, *(plan.least_iterations for plan in plans))
        return max([run.warmup, *(plan.least_warmup for plan in replayed)]), period * math.ceil(iterations / period)

    def _simulate(
        self, plans: Sequence[Plan], queue: Queue, span_s: float = 0.0, overhead_s: float = 0.0, repeat: int = 1
    ) -> list[Forecast]:
        scenario = self.scenario
        warmup, iterations = self.lengths(plans)
        foreseen = 0
        ranks = [_distinct_ranks(plan, job) for plan, job in zip(plans, scenario.jobs, strict=True)]
        # Ranking connections by age serves some workers before others, and they take an iteration to drift apart.
        drifts = scenario.jobs[0].straggler != 1 or bool(scenario.jobs[0].servers and queue.watches)
        steady = scenario.steady and not plans[0].compresses and plans[0].period == 1
        typical = statistics.median if steady and drifts else statistics.fmean
        if steady and not drifts:
            # One iteration will do, after another only if the queue has to learn.
            foreseen = len(plans[0].lanes) if len(ranks[0]) == 1 else 0
            warmup = int((queue.watches and not foreseen) or bool(queue.thresholds_bytes))
            iterations = 1 + plans[0].lead_in
        ending = _Ending(len(plans), lambda: simulation.fabric.timed_s >= span_s)
        jobs = []
        for number, (plan, routes) in enumerate(zip(plans, self.routes, strict=True)):
            program = partial(
                rank_program,
                warmup=warmup,
                iterations=iterations,
                pace=scenario.pace(number, repeat),
                simulated=True,
            )
            keep_going = partial(ending.keep_going, number)
            programs = {rank: program(plan, rank, keep_going=keep_going) for rank in ranks[number]}
            jobs.append(SimulatedJob(plan, routes, programs, lane_marks(plan, queue.hint, LEVELS)))
        simulation: Simulation = Simulation(
            scenario.topology,
            self._deciding(queue),
            jobs,
            scenario.background,
            overhead_s=overhead_s,
            foreseen=foreseen,
        )
        workers = [
            [timelines[rank] for rank in job.plan.workers if rank in timelines]
            for job, timelines in zip(jobs, simulation.run(), strict=True)
        ]
        trim_marks(workers, iterations, span_s)
        return [
            Forecast(job.plan, job.marks, timelines[0], typical(iteration_times_s(timelines)))
            for job, timelines in zip(jobs, workers, strict=True)
        ]

    def _deciding(self, queue: Queue) -> list[Queue]:
        """For each job and flow. A queue decides nothing where its packets do not wait."""
        if queue.at == "both":
            return [queue] * (len(self.scenario.jobs) + len(self.scenario.background))
        return [queue if (queue.at == "switches") == waits else Fifo() for waits in waits_at_switch(self.scenario)]


class _Ending:
    """Jobs go on until all have been timed, for long enough."""

    def __init__(self, jobs: int, long_enough: Callable[[], bool]) -> None:
        self._untimed = set(range(jobs))
        self._long_enough = long_enough
        self._answers: dict[tuple[int, int], bool] = {}

    def keep_going(self, job: int, iteration: int) -> bool:
        if iteration > _MOST_ITERATIONS:
            raise InputError(_TOO_MANY_ITERATIONS)
        self._untimed.discard(job)
        return self._answers.setdefault((job, iteration), bool(self._untimed) or not self._long_enough())


def _timed_s(forecast: Forecast) -> float:
    return forecast.timeline.marks_s[-1] - forecast.timeline.marks_s[0]


def _loads(job: Job, rule: str, route: Route) -> list[Bucket]:
    """The job's buckets, each with the bytes that would keep the links busy for as long as it does."""
    buckets = cut(job.workload.layers, rule)
    return [bucket._replace(bytes=round(route.load_bytes(bucket.bytes))) for bucket in buckets]


def _context(job: Job, routes: Routes) -> PlanContext:
    route = ParallelJob(job, routes).overall() if job.parallel else routes.exchange(job.roles)
    load = sum(bucket.bytes for bucket in _loads(job, job.buckets, route)) / job.workload.bytes
    return PlanContext(
        layers=job.workload.layers,
        bucket_rule=job.buckets,
        roles=job.roles,
        seconds_per_byte=route.seconds_per_byte * load,
        alone_s=route.alone_s,
        busy_s=route.busy_s if route.costs else None,
        slowest=job.straggler,
        curves=tuple(routes.on_rail(rail).exchange(job.roles).curve(rail) for rail in routes.rails),
        value_bytes=job.training.value_bytes if job.training else VALUE_BYTES,
        statistics=job.training.statistics if job.training else None,
        compression=job.training.compression if job.training else None,
    )


def _distinct_ranks(plan: Plan, job: Job) -> Sequence[int]:
    """Workers that meet only in collectives among them all do the same at the same time."""
    alike = not job.parallel and len(set(plan.roles)) == 1 and all(lane == plan.workers for lane in plan.lanes)
    return plan.workers[:1] if alike and job.straggler == 1 and not job.compute_jitter else range(len(plan.roles))


def iteration_times_s(workers: Sequence[Timeline]) -> list[float]:
    """An iteration ends when its slowest worker's does."""
    marks_s = [max(marks) for marks in zip(*(worker.marks_s for worker in workers), strict=True)]
    return [end - start for start, end in itertools.pairwise(marks_s)]
