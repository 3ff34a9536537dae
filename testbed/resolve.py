"""Turn a scenario file, the files that it names and the flags into one resolved scenario."""

import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from testbed.errors import suggest
from testbed.queues import QUEUES
from testbed.schedulers import SCHEDULERS
from testbed.spec.files import ChoiceTable, Flags, JobTable, PolicyFile, ScenarioFile, TopologyFile
from testbed.spec.presets import locate
from testbed.spec.scenario import Choice, Job, Policy, PolicyRole, Rank, RunSettings, Scenario, Tcp
from testbed.spec.source import Source
from testbed.spec.topology import Topology, star
from testbed.spec.workload import Workload
from testbed.workloads.load import load_workload

Table = TypeVar("Table", bound=BaseModel)
Registered = TypeVar("Registered")

_CHANGE_THE_SUBJECT = {"workload", "workers", "device_speed", "batch", "topology", "rate", "delay"}


def resolve(scenario: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> Scenario:
    """`options` are the flags by their Python names. One that is None is not set."""
    flag_source = Source({key: _plain(value) for key, value in options.items() if value is not None})
    flags = flag_source.parse(Flags)
    path = locate("scenario", "default" if scenario is None else os.fspath(scenario))
    source = Source.read(path)
    file = source.parse(ScenarioFile)

    job = file.jobs[0]
    if flags.workload is not None:
        job = job.model_copy(update={"device_speed": None, "batch": None})
    job = _override(job, flags)
    workload = _workload(job, *_origin(flag_source, "workload", source, "jobs", "workload"))
    topology = _topology(file, flags, job.workers, *_origin(flag_source, "topology", source, "topology"))
    run = _override(file.run, flags)
    if run.seed is None:
        run = run.model_copy(update={"seed": random.randrange(2**31)})
    ranks = tuple(Rank(host=host) for host in topology.hosts)
    return Scenario(
        name=path.stem,
        description="" if flags.model_fields_set & _CHANGE_THE_SUBJECT else file.description,
        jobs=(Job(name=job.name, workload=workload, ranks=ranks, buckets=job.buckets),),
        topology=topology,
        tcp=Tcp(
            congestion_control=file.tcp.congestion_control,
            backlog_bytes=file.tcp.backlog or _usual_backlog(topology),
        ),
        policies=_policies(flags.policies or file.policies, flag_source if flags.policies else source),
        run=RunSettings(**dict(run)),
    )


def load_policy(path: Path) -> Policy:
    source = Source.read(path)
    file = source.parse(PolicyFile)
    scheduler = _registered(SCHEDULERS, file.scheduler, source, "scheduler")
    queue = _registered(QUEUES, file.queue, source, "queue")
    source.parse(scheduler.Settings, file.scheduler.model_extra, "scheduler")
    source.parse(queue, file.queue.model_extra, "queue")
    if scheduler.knows and file.role == "network":
        knows = " and ".join(scheduler.knows)
        raise source.error(f"its scheduler knows {knows}, so it cannot count as a network policy", "role")
    usual: PolicyRole = "application" if scheduler.knows else "control" if not queue.watches else "network"
    return Policy(
        name=path.stem,
        description=file.description,
        role=file.role or usual,
        scheduler=Choice(name=file.scheduler.name, settings=file.scheduler.model_extra or {}),
        queue=Choice(name=file.queue.name, settings=file.queue.model_extra or {}),
        knows=tuple(dict.fromkeys(scheduler.knows + queue.knows)),
        lossless=scheduler.lossless,
    )


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _override(table: Table, *others: BaseModel) -> Table:
    """Later ones win."""
    for other in others:
        shared = {key: value for key, value in other if key in type(table).model_fields and value is not None}
        table = table.model_copy(update=shared)
    return table


def _origin(flags: Source, flag: str, file: Source, *place: str) -> tuple[Source, tuple[str, ...]]:
    return (flags, (flag,)) if flag in flags.data else (file, place)


def _workload(job: JobTable, source: Source, place: tuple[str, ...]) -> Workload:
    with source.blame(*place):
        return load_workload(job.workload, base=source.folder, flops_per_s=job.device_speed, batch=job.batch)


def _topology(file: ScenarioFile, flags: Flags, hosts: int, source: Source, place: tuple[str, ...]) -> Topology:
    with source.blame(*place):
        path = locate("topology", file.topology.preset if flags.topology is None else flags.topology, source.folder)
        named = Source.read(path).parse(TopologyFile)
    # A topology that is named by a flag replaces the scenario's whole, with its rate.
    chosen = _override(named, flags) if flags.topology else _override(named, file.topology, flags)
    return star(path.stem, hosts, rate_bps=chosen.rate, delay_s=chosen.delay)


def _usual_backlog(topology: Topology) -> int:
    """Roughly what Linux allows a connection: 1 ms of the link, from two GSO packets up to 1 MiB."""
    return min(max(round(min(link.rate_bps for link in topology.links) / 8000), 2**17), 2**20)


def _policies(names: list[str], source: Source) -> tuple[Policy, ...]:
    policies: dict[str, Policy] = {}
    for name in names:
        with source.blame("policies"):
            policy = load_policy(locate("policy", name, source.folder))
        if policy.name in policies:
            raise source.error(f"two policies are called {policy.name!r}: drop or rename one", "policies")
        policies[policy.name] = policy
    return tuple(policies.values())


def _registered(registry: Mapping[str, Registered], table: ChoiceTable, source: Source, key: str) -> Registered:
    if table.name not in registry:
        raise source.error(f"unknown {key} {table.name!r}. {suggest(table.name, registry)}", key, "name")
    return registry[table.name]
