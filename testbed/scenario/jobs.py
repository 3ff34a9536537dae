"""Turn a request's [[jobs]] into jobs, in two steps.

A draft has all that is quick to settle: the name, the hosts and the split. The workload comes only once the drafts
are known to combine with the rest, because a model that is really trained takes seconds to profile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from testbed.core.errors import InputError
from testbed.scenario.options import JobTable, read_back, to_store
from testbed.scenario.request import Request
from testbed.schema.parallel import Parallel
from testbed.schema.scenario import Job, Rank
from testbed.schema.topology import Topology
from testbed.schema.workload import ModelChoice, Profiled, Training, Workload
from testbed.topology.placement import place
from testbed.workloads.load import choose_model, load_workload
from testbed.workloads.split.sizing import size_split, transformer_workload

Profiler = Callable[[ModelChoice, int], Profiled]
"""Profiles a model that is really trained, given the number of its workers."""


@dataclass(frozen=True)
class Draft:
    """A job without its workload."""

    name: str
    table: JobTable
    hosts: tuple[str, ...]
    split: Parallel | None

    @classmethod
    def of(cls, job: Job) -> "Draft":
        """The draft of a finished job, as far as the job still tells."""
        keys = {**vars(read_back(JobTable, job)), "workers": job.workers, "servers": job.servers}
        if job.training:
            keys |= {"train": job.training.model.reference, "device": job.training.model.device}
        return cls(job.name, JobTable.model_construct(**keys), job.hosts, job.parallel)


def draft_jobs(request: Request, topology: Topology) -> list[Draft]:
    tables, seed = request.file.jobs, request.file.run.seed or 0
    with request.blame("placement"):
        placed = place(topology, [(rank_count(table), table.placement, table.rail) for table in tables])
    drafts: dict[str, Draft] = {}
    for index, (table, hosts) in enumerate(zip(tables, placed, strict=True)):
        name = table.name or ("job" if len(tables) == 1 else f"job{index + 1}")
        if name in drafts:
            raise request.error(f"two jobs are called {name!r}", "name", job=index)
        with request.blame("parallel", job=index):
            drafts[name] = Draft(name, table, hosts, size_split(_keys(table), seed + index))
    return list(drafts.values())


def finish_job(request: Request, index: int, draft: Draft, profiler: Profiler | None) -> Job:
    table = draft.table
    with request.blame("workload", "train", "device", "device_speed", "batch", job=index):
        workload, training = _work(request, draft, profiler)
    roles = ["worker"] * (len(draft.hosts) - table.servers) + ["server"] * table.servers
    return Job(
        name=draft.name,
        workload=workload,
        ranks=tuple(Rank(host=host, role=role) for host, role in zip(draft.hosts, roles, strict=True)),
        training=training,
        parallel=draft.split,
        **to_store(table, Job),
    )


def rank_count(table: JobTable) -> int:
    return (table.workers or 0) + table.servers


def _work(request: Request, draft: Draft, profiler: Profiler | None) -> tuple[Workload, Training | None]:
    table = draft.table
    if draft.split and draft.split.transformer:
        return transformer_workload(_keys(table), draft.split), None
    if table.train is None:
        base = request.folder("workload")
        return load_workload(table.workload, base=base, flops_per_s=table.device_speed, batch=table.batch), None
    if profiler is None:
        raise InputError("real training is not possible here: write a workload with `testbed profile`")
    choice = choose_model(
        table.train, base=request.folder("train"), device=table.device or "cpu", batch=table.batch
    )
    profiled = profiler(choice, len(draft.hosts))
    return profiled.workload, profiled.training


def _keys(table: JobTable) -> dict[str, Any]:
    return {key: value for key, value in table if value is not None}
