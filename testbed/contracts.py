"""The contract tests that every queue, scheduler and all-reduce passes, whether it is shipped or a user's own.

Each rule is written beside what it is about, since a plug-in also meets it before any run, for the job at hand.
This file supplies a range of jobs, and of numbers of members.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from testbed.collectives import plugin as algorithms
from testbed.collectives.base import AllReduce
from testbed.collectives.contract import check_algorithm
from testbed.core.errors import InputError, OptionError
from testbed.plugins import PluginError, blaming, check_attributes, where
from testbed.queues import plugin as queues
from testbed.queues.base import Queue
from testbed.runtime.rehearsal import rehearse
from testbed.scenario.resolve import resolve
from testbed.scenario.source import Source
from testbed.schedulers import checked_plans
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.guard import ScheduleError, blame
from testbed.schema.workload import Layer, Workload
from testbed.simulator.predict import Simulator

Model = TypeVar("Model", bound=BaseModel)

_MEMBERS = (2, 3, 4, 5, 8, 13)
_JOBS = 12


def check(kind: type, settings: Mapping[str, Any]) -> None:
    bases = (Queue, Scheduler, AllReduce)
    if not (base := next((each for each in bases if isinstance(kind, type) and issubclass(kind, each)), None)):
        raise InputError(f"check takes a subclass of Queue, Scheduler or AllReduce, and {kind!r:.60} is none")
    check_attributes(kind, base)
    if issubclass(kind, Queue):
        queues.check_queue(_settings(kind, queues.guarded(kind), settings))
    elif issubclass(kind, Scheduler):
        _check_scheduler(kind, _settings(kind, kind.Settings, settings))
    elif settings:
        raise InputError("an all-reduce takes no settings")
    elif issubclass(kind, AllReduce):
        for members in _MEMBERS:
            check_algorithm(algorithms.guarded(kind), members)


def _settings(kind: type, model: type[Model], settings: Mapping[str, Any]) -> Model:
    try:
        parsed: Model = blaming(kind, "__init__", Source(settings).parse)(model)
    except OptionError as error:
        raise InputError(f"{kind.__name__}, setting {error.key}: {error.reason}") from None
    return parsed


def _check_scheduler(kind: type[Scheduler], settings: Scheduler.Settings) -> None:
    refusals = []
    for seed, context in enumerate(_contexts()):
        try:
            plans = checked_plans(kind, context, settings)
            plan = plans[seed % len(plans)]
            if (sent := Plan.model_validate_json(plan.model_dump_json())) != plan:
                raise PluginError(f"{where(kind, 'plan')}: the plan changes on its way to the ranks as JSON")
            rehearse(sent, seed, iterations=1 + seed % 9 * (not kind.lossless))
        except ScheduleError as error:
            job = f"With {len(context.workers)} workers and {len(plan.buckets)} buckets"
            raise blame(kind, ScheduleError(f"{job}, {error}", error.names)) from None
        except PluginError:
            raise
        except InputError as refusal:  # a scheduler need not take every job
            refusals.append(refusal)
    if len(refusals) == _JOBS:
        raise PluginError(f"{where(kind, 'plan')}: it refuses every job, the first because {refusals[0]}")


def _contexts() -> Iterator[PlanContext]:
    """Jobs of 1 to 12 layers whose sizes lie far apart, among 2 to 4 workers, with and without delay."""
    for seed in range(_JOBS):
        dice = random.Random(seed)
        layers = tuple(
            Layer(
                name=f"layer{number}",
                bytes=4 * round(10 ** dice.uniform(0, 7)),
                forward_ms=dice.uniform(0, 10),
                backward_ms=dice.uniform(0, 20),
            )
            for number in range(seed + 1)
        )
        options = {
            "workers": 2 + seed % 3,
            "delay": f"{seed % 2}ms",
            "topology": "dual-rail",
            "policies": ["serial"],
        }
        scenario = resolve(None, options, command="predict")
        own = {"workload": Workload(name="contract", source="random", layers=layers)}
        job = scenario.jobs[0].model_copy(update={**own, "buckets": ("default", "3", "25MiB")[seed // 2 % 3]})
        yield Simulator(scenario.model_copy(update={"jobs": (job,)})).contexts[0]
