"""Try a scenario's plug-ins before they run. That needs numpy, which is imported only if there is one."""

import itertools
from dataclasses import replace

from testbed.collectives import algorithm_of
from testbed.core.limits import MAX_WORKERS
from testbed.plugins import verify
from testbed.schedulers import candidate_plans
from testbed.schedulers.base import Plan, PlanContext
from testbed.schedulers.guard import answerable
from testbed.schema.scenario import Choice
from testbed.simulator.predict import Simulator

_MOST_RANKS = 8


def rehearse_plugins(simulator: Simulator) -> None:
    """Raise PluginError if a plug-in has changed since it was chosen, or would compute wrong sums for some job."""
    for policy, (number, job) in itertools.product(simulator.scenario.policies, enumerate(simulator.scenario.jobs)):
        scheduler = job.scheduler_under(policy)
        for plugin in filter(None, {*policy.plugins, scheduler.plugin}):
            verify(plugin)
        if policy.algorithm and policy.algorithm.plugin:
            from testbed.collectives.contract import check_algorithm

            kind = simulator.plans_of(policy)[number].algorithm
            check_algorithm(algorithm_of(kind), min(job.workers, MAX_WORKERS))
        if scheduler.plugin:
            _rehearse_own(scheduler, simulator.plans_of(policy)[number], simulator.contexts[number])


def _rehearse_own(scheduler: Choice, plan: Plan, context: PlanContext) -> None:
    """A few plain workers stand for a large job, and for one with servers or a split model."""
    from testbed.runtime.rehearsal import rehearse

    ranks = max(2, min(len(plan.workers), _MOST_RANKS))
    if len(plan.roles) != ranks or type(plan).program is not Plan.program:
        plan = candidate_plans(scheduler, replace(context, roles=("worker",) * ranks, algorithm="all-reduce"))[0]
    with answerable([plan.scheduler_class]):
        rehearse(plan, seed=0, iterations=2)
