"""Plan and simulate a scenario's jobs under a policy."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from testbed.errors import InputError
from testbed.model.routes import Route, Routes
from testbed.model.simulator import SimulatedJob, Simulation
from testbed.queues import make_queue
from testbed.queues.base import LEVELS, Queue
from testbed.queues.fifo import Fifo
from testbed.schedulers import candidate_plans
from testbed.schedulers.base import Plan, Situation, workers_of
from testbed.schedulers.hints import lane_marks
from testbed.schedulers.program import data_parallel
from testbed.spec.limits import MAX_ITERATIONS
from testbed.spec.scenario import Choice, Job, Policy, Scenario
from testbed.spec.timeline import Timeline
from testbed.spec.topology import Topology

_CLEARLY_FASTER = 0.995


@dataclass(frozen=True)
class Forecast:
    """Of one job."""

    plan: Plan
    marks: tuple[int, ...]
    timeline: Timeline
    """Of the first worker."""
    iteration_s: float


class Model:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._plans: dict[str, list[Plan]] = {}
        self.routes = [Routes(scenario.topology, job.hosts, job.rail, scenario.costs) for job in scenario.jobs]
        self.situations = [_situation(job, routes) for job, routes in zip(scenario.jobs, self.routes, strict=True)]

    def forecast(self, policy: Policy, *, overhead_s: float = 0.0) -> list[Forecast]:
        """One for each job. `overhead_s` is a further start-up cost for every transfer."""
        key = policy.scheduler.model_dump_json()
        if key not in self._plans:
            self._plans[key] = [self._best_plan(policy.scheduler, job) for job in range(len(self.situations))]
        return self._simulate(self._plans[key], make_queue(policy.queue), overhead_s)

    def alone(self, job: int) -> "Model":
        """Of this job, without any other traffic."""
        return Model(self.scenario.model_copy(update={"jobs": (self.scenario.jobs[job],), "background": ()}))

    def _best_plan(self, scheduler: Choice, job: int) -> Plan:
        best, *others = candidate_plans(scheduler, self.situations[job])
        if others:
            alone = self.alone(job)
            best_s = alone._simulate([best], Fifo())[0].iteration_s
            for plan in others:
                if (plan_s := alone._simulate([plan], Fifo())[0].iteration_s) < _CLEARLY_FASTER * best_s:
                    best, best_s = plan, plan_s
        return best

    def _simulate(self, plans: Sequence[Plan], queue: Queue, overhead_s: float = 0.0) -> list[Forecast]:
        scenario = self.scenario
        # Where all iterations are alike one will do, after another only if the queue has to learn.
        alike = scenario.steady and not queue.period_s
        learns = queue.watches and (len(plans[0].lanes) > 1 or bool(scenario.background))
        warmup = int(learns or bool(queue.thresholds_bytes)) if alike else scenario.run.warmup
        ending = _Ending(len(plans))
        jobs = []
        for number, (plan, routes) in enumerate(zip(plans, self.routes, strict=True)):
            iterations = 1 + plan.lead_in if alike else scenario.run.iterations
            program = partial(data_parallel, warmup=warmup, iterations=iterations)
            keep_going = partial(ending.keep_going, number)
            programs = {rank: program(plan, rank, keep_going=keep_going) for rank in _distinct_ranks(plan)}
            jobs.append(SimulatedJob(plan, routes, programs, lane_marks(plan, queue.hint, LEVELS)))
        deciding = queue if self._at_bottleneck(queue) else Fifo()
        simulation = Simulation(scenario.topology, deciding, jobs, scenario.background, overhead_s=overhead_s)
        forecasts = []
        for job, timelines in zip(jobs, simulation.run(), strict=True):
            workers = [timelines[rank] for rank in job.plan.workers if rank in timelines]
            times_s = iteration_times_s(workers)
            forecasts.append(Forecast(job.plan, job.marks, workers[0], sum(times_s) / len(times_s)))
        return forecasts

    def full_speed_routes(self, topology: Topology) -> list[Route]:
        """On these links, each job's ring and each bulk flow of the background."""
        flows = [flow for flow in self.scenario.background if flow.kind == "bulk"]
        return [Routes(topology, job.hosts, job.rail).ring() for job in self.scenario.jobs] + [
            Routes(topology, (flow.source, flow.target), flow.rail).of("push", (0, 1)) for flow in flows
        ]

    def queues_at_switches(self) -> bool:
        """True if, with every sender at its own link's rate, packets would pile up at a switch."""
        for _, topology in self.scenario.topology.phases:
            at_hosts = {port.name for port in topology.ports if port.node in topology.hosts}
            routes = self.full_speed_routes(topology)
            crowding: defaultdict[str, float] = defaultdict(float)
            for route in routes:
                own_s = max(seconds for port, seconds in route.port_s_per_byte.items() if port in at_hosts)
                for port, seconds in route.port_s_per_byte.items():
                    crowding[port] += seconds / own_s
            most_at_hosts = max(load for port, load in crowding.items() if port in at_hosts)
            if max(crowding.values()) > 1.001 * most_at_hosts:
                return True
        return False

    def _at_bottleneck(self, queue: Queue) -> bool:
        """A queue decides nothing where no packets wait."""
        return queue.at == "both" or (queue.at == "switches") == self.queues_at_switches()


class _Ending:
    """Jobs go on until all have been timed."""

    def __init__(self, jobs: int) -> None:
        self._untimed = set(range(jobs))
        self._answers: dict[tuple[int, int], bool] = {}

    def keep_going(self, job: int, iteration: int) -> bool:
        if iteration > 5 * MAX_ITERATIONS:
            raise InputError("one job would run thousands of iterations before another has been timed")
        self._untimed.discard(job)
        return self._answers.setdefault((job, iteration), bool(self._untimed))


def _situation(job: Job, routes: Routes) -> Situation:
    roles = tuple(rank.role for rank in job.ranks)
    ring = routes.of("all-reduce", workers_of(roles))
    return Situation(
        layers=job.workload.layers,
        bucket_rule=job.buckets,
        roles=roles,
        seconds_per_byte=ring.seconds_per_byte,
        alone_s=ring.alone_s,
    )


def _distinct_ranks(plan: Plan) -> Sequence[int]:
    """Workers that meet only in collectives among them all do the same at the same time."""
    alike = len(set(plan.roles)) == 1 and all(lane == plan.workers for lane in plan.lanes)
    return plan.workers[:1] if alike else range(len(plan.roles))


def iteration_times_s(workers: Sequence[Timeline]) -> list[float]:
    """An iteration ends when its slowest worker's does."""
    marks_s = [max(marks) for marks in zip(*(worker.marks_s for worker in workers), strict=True)]
    return [end - start for start, end in itertools.pairwise(marks_s)]
