"""Plan and simulate one job under a policy."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from testbed.model.routes import Routes
from testbed.model.simulator import Simulation
from testbed.queues import make_queue
from testbed.schedulers import make_plan
from testbed.schedulers.base import Plan, Situation, workers_of
from testbed.schedulers.program import data_parallel
from testbed.spec.scenario import Job, Policy
from testbed.spec.timeline import Timeline
from testbed.spec.topology import Topology


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    timeline: Timeline
    """Of the first worker."""
    iteration_s: float


class JobModel:
    def __init__(self, job: Job, topology: Topology) -> None:
        self.routes = Routes(topology, [rank.host for rank in job.ranks])
        roles = tuple(rank.role for rank in job.ranks)
        ring = self.routes.of("all-reduce", workers_of(roles))
        self.situation = Situation(
            layers=job.workload.layers,
            bucket_rule=job.buckets,
            roles=roles,
            seconds_per_byte=ring.seconds_per_byte,
            startup_s=ring.startup_s,
        )

    def forecast(self, policy: Policy, *, overhead_s: float = 0.0) -> Forecast:
        """`overhead_s` is a further start-up cost for every transfer."""
        plan = make_plan(policy.scheduler, self.situation)
        # Workers that meet only in collectives among them all do the same at the same time.
        alike = all(lane == plan.workers for lane in plan.lanes) and len(set(plan.roles)) == 1
        ranks = plan.workers[:1] if alike else range(len(plan.roles))
        iterations = 1 + plan.lead_in
        queue = make_queue(policy.queue)
        # Only a queue that has connections to rank needs an iteration in which to learn.
        warmup = int(queue.watches and not (alike and len(plan.lanes) == 1))
        programs = {rank: data_parallel(plan, rank, warmup=warmup, iterations=iterations) for rank in ranks}
        simulation = Simulation(plan, queue, self.routes, programs, overhead_s=overhead_s)
        timelines = dict(zip(ranks, simulation.run(), strict=True))
        workers = [timelines[rank] for rank in plan.workers if rank in timelines]
        return Forecast(plan, workers[0], sum(iteration_times_s(workers)) / iterations)


def iteration_times_s(workers: Sequence[Timeline]) -> list[float]:
    """An iteration ends when its slowest worker's does."""
    marks_s = [max(marks) for marks in zip(*(worker.marks_s for worker in workers), strict=True)]
    return [end - start for start, end in itertools.pairwise(marks_s)]
