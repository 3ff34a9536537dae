"""Turn a scenario's [[jobs]] and the flags into jobs, with their hosts and their workloads.

Turn a job's strategy and sizes into a parallel job, and refuse what cannot be.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from testbed.core.errors import InputError
from testbed.core.limits import MAX_PARALLEL_STEPS
from testbed.scenario.options import Flags, JobTable, RunTable
from testbed.scenario.source import Source, origin, override
from testbed.schedulers import links_to_probe
from testbed.schema.parallel import Parallel
from testbed.schema.scenario import Job, Policy, Rank
from testbed.schema.topology import Topology
from testbed.schema.workload import ModelChoice, Profiled, Training, Workload
from testbed.topology.placement import place
from testbed.workloads.load import choose_model, load_workload
from testbed.workloads.split.layout import SCHEDULABLE, SHARDABLE
from testbed.workloads.split.strategy import fits, sized, usual_workers
from testbed.workloads.split.transformers import TRANSFORMERS, build_transformer, size_transformer

SIZES = ("blocks", "hidden", "sequence", "micro_batches", "parameters", "recompute")
_NEEDS = {"prefetch": "fsdp", "skew": "ep", "drift": "ep"}


def parallel_work(
    table: JobTable, index: int, file: Source, flags: Source, seed: int
) -> tuple[Workload, Parallel] | None:
    """None for plain data parallelism over a workload's layers."""

    def error(key: str, message: str) -> InputError:
        source, where = origin(flags, key, file, "jobs", index, key)
        return source.error(message, *where)

    try:
        sizes = sized(table.parallel or (("dp", None),), table.workers or 0)
    except InputError as problem:
        raise error("parallel", str(problem)) from None
    given = {key: value for key, value in table if value is not None}
    for key, dimension in _NEEDS.items():
        if key in given and (dimension not in dict(table.parallel or ()) or dict(sizes).get(dimension, 1) == 1):
            raise error(key, f"it would be ignored without {dimension}: add that to --parallel, or leave it out")
    parallel = Parallel(sizes=sizes, seed=seed, **{key: given[key] for key in _NEEDS if key in given})
    name, known = table.workload.strip().lower(), ", ".join(TRANSFORMERS)
    is_sized = name in TRANSFORMERS and table.train is None
    if not is_sized and (stray := next((key for key in SIZES if key in given), None)):
        raise error(stray, f"only a Transformer that is described by its sizes has this: use one of {known}")
    if not is_sized and dict(sizes).keys() == {"dp"}:
        return None
    if table.train is not None:
        raise error("parallel", "real training is data-parallel only: leave out --train to replay this")
    if table.servers:
        raise error("servers", "parameter servers need a workload with plain data parallelism")
    if not is_sized:
        if dict(sizes).keys() != {"fsdp"}:
            raise error("parallel", f"tp, pp and ep need a Transformer's sizes: give --workload as one of {known}")
        source, where = origin(flags, "workload", file, "jobs", index, "workload")
        with source.blame(*where):
            speed, batch = table.device_speed, table.batch
            return load_workload(table.workload, base=source.folder, flops_per_s=speed, batch=batch), parallel
    model = size_transformer(name, {key: given[key] for key in (*SIZES, "batch") if key in given})
    tensor, stages, experts = (parallel.size(dimension) for dimension in ("tp", "pp", "ep"))
    if stages > model.blocks:
        raise error("parallel", f"{stages} stages need a block each, and the model has {model.blocks}: lower pp")
    if model.hidden % tensor:
        raise error("parallel", f"tp{tensor} does not divide the hidden size, {model.hidden}: change one of them")
    sent = (tensor > 1) + (experts - 1)
    steps = parallel.ranks // stages * model.micro_batches * model.blocks * 2 * model.passes * max(1, sent)
    if steps > MAX_PARALLEL_STEPS:
        raise error(
            "micro_batches" if "micro_batches" in given else "parallel" if table.parallel else "workload",
            f"an iteration would have {steps:,} steps on all ranks, and the limit is {MAX_PARALLEL_STEPS:,}: "
            "use fewer micro-batches, blocks or workers",
        )
    try:
        workload = build_transformer(name, model, sharing=tensor * stages, flops_per_s=table.device_speed)
    except InputError as problem:
        raise error(next((key for key in SIZES if key in given), "workload"), str(problem)) from None
    return workload, parallel.model_copy(update={"transformer": model})


def why_not(policy: Policy, jobs: Sequence[Job]) -> str | None:
    """What keeps a policy from applying to one of these jobs."""
    for parallel in (job.parallel for job in jobs if job.parallel):
        usable = SHARDABLE if parallel.size("fsdp") > 1 else SCHEDULABLE
        if policy.scheduler.name not in usable:
            return (
                f"the policy {policy.name} cannot apply to {parallel.text}, as its scheduler, "
                f"{policy.scheduler.name}, does not know how to schedule that. "
                f"Use one whose scheduler is {', '.join(usable[:-1])} or {usable[-1]}, with any queue"
            )
        if links_to_probe(policy.scheduler):
            return f"the policy {policy.name} cannot apply to {parallel.text}, as its tuning times a single ring"
    return None


Profiler = Callable[[ModelChoice, int], Profiled]

DEFAULT_WORKERS = 4


def job_table(table: JobTable, flags: Flags) -> JobTable:
    if flags.workload is not None or flags.train is not None:
        of_model = {"workload", "train", "device_speed", "batch", *(["device"] if flags.train is None else [])}
        if flags.workload in TRANSFORMERS and table.workload in TRANSFORMERS:  # another size, run in the same way
            of_model = {"workload", "blocks", "hidden", "parameters"}
        else:
            of_model.update(SIZES)
        table = JobTable().model_copy(update={key: value for key, value in table if key not in of_model})
    if flags.placement is not None and not isinstance(flags.placement, str):
        table = table.model_copy(update={"workers": None})
    if flags.parallel:
        named = dict(flags.parallel)
        unused = ["prefetch"] * ("fsdp" not in named) + ["skew", "drift"] * ("ep" not in named)
        unused += ["workers"] * (not fits(flags.parallel, table.workers or 0))
        table = table.model_copy(update=dict.fromkeys(unused))
    table = override(table, flags)
    usual = usual_workers(table.parallel) if table.parallel else DEFAULT_WORKERS
    if not isinstance(table.placement, str):
        usual = max(2, len(table.placement) - table.servers)
    return table.model_copy(update={"workers": table.workers or usual})


def make_jobs(
    tables: list[JobTable], topology: Topology, file: Source, flags: Source, profiler: Profiler | None, seed: int
) -> tuple[Job, ...]:
    source, where = origin(flags, "placement", file, "jobs", "placement")
    with source.blame(*where):
        placed = place(topology, [(table.hosts, table.placement, table.rail) for table in tables])
    jobs: dict[str, Job] = {}
    for index, (table, hosts) in enumerate(zip(tables, placed, strict=True)):
        name = table.name or ("job" if len(tables) == 1 else f"job{index + 1}")
        if name in jobs:
            raise file.error(f"two jobs are called {name!r}", "jobs", index, "name")
        flag = next((key for key in ("workload", "train", "device", "device_speed") if key in flags.data), "batch")
        source, where = origin(flags, flag, file, "jobs", index, "workload" if table.train is None else "train")
        base = flags.folder if flag in ("workload", "train") else file.folder
        if split := parallel_work(table, index, file, flags, seed + index):
            (workload, parallel), training = split, None
        else:
            with source.blame(*where):
                (workload, training), parallel = _work(table, base, profiler), None
        roles = ["worker"] * (table.workers or 0) + ["server"] * table.servers
        ranks = tuple(Rank(host=host, role=role) for host, role in zip(hosts, roles, strict=True))
        jobs[name] = Job(
            name=name,
            workload=workload,
            ranks=ranks,
            buckets=table.buckets,
            rail=table.rail,
            training=training,
            compute_jitter=table.compute_jitter,
            straggler=table.straggler,
            parallel=parallel,
        )
    return tuple(jobs.values())


def check_training_scaling(run: RunTable, file: Source, flags: Source) -> None:
    for key, wrong, reason in (
        ("thin", (run.thin or 1) != 1, "real gradients cannot be thinned, so it must be 1"),
        ("slow", (run.slow or 1) < 1, "real compute cannot be sped up, so it must be at least 1"),
    ):
        if wrong:
            source, where = origin(flags, key, file, "run", key)
            raise source.error(reason, *where)


def _work(table: JobTable, base: Path, profiler: Profiler | None) -> tuple[Workload, Training | None]:
    if table.train is None:
        if table.device == "cuda":
            raise InputError("replay computes nothing, so a device needs --train")
        return load_workload(table.workload, base=base, flops_per_s=table.device_speed, batch=table.batch), None
    if "workload" in table.model_fields_set or table.device_speed:
        raise InputError("a trained model is profiled, so it takes no workload or device speed")
    if table.servers or table.compute_jitter or table.straggler != 1:
        raise InputError("servers, compute jitter and stragglers are for replay: give a profile as the workload")
    if profiler is None:
        raise InputError("real training is not possible here: write a workload with `testbed profile`")
    choice = choose_model(table.train, base=base, device=table.device or "cpu", batch=table.batch)
    profiled = profiler(choice, table.workers or 1)
    return profiled.workload, profiled.training
