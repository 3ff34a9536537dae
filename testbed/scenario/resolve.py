"""Turn a scenario file, the files that it names and the flags into one resolved scenario."""

import os
import random
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from testbed.collectives.routes import Routes
from testbed.core.errors import InputError
from testbed.core.limits import MAX_RATE_BPS, MIN_RATE_BPS
from testbed.scenario.costs import load_bandwidths, load_costs
from testbed.scenario.jobs import Profiler, check_training_scaling, job_table, make_jobs, why_not
from testbed.scenario.options import DEFAULT_POLICIES, BackgroundTable, Flags, JobTable, ScenarioFile
from testbed.scenario.policies import load_policy, with_ratio
from testbed.scenario.presets import locate
from testbed.scenario.source import Source, override
from testbed.scenario.topology import load_topology
from testbed.schema.costs import Costs
from testbed.schema.scenario import Background, Job, Policy, RunSettings, Scenario, Tcp
from testbed.schema.topology import Topology
from testbed.schema.workload import Workload
from testbed.topology.placement import place
from testbed.workloads.load import GivenWorkload, by_name

_KEEP_THE_SUBJECT = {
    "iterations", "repeats", "seed", "slow", "thin", "capture", "clock", "target_loss", "target_accuracy",
}  # fmt: skip
"""The flags that say only how to measure. Any other may make a scenario's description false."""


def resolve(
    scenario: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
    *,
    profiler: Profiler | None = None,
    swept: bool = False,
) -> Scenario:
    """`options` are the flags by their Python names. One that is None is not set.

    `profiler` is called for each model that is really trained, with its number of workers. With `swept` this is one
    point of a sweep, so the file may have a [sweep] table.
    """
    if isinstance(options.get("policies"), str | os.PathLike):
        options = {**options, "policies": [options["policies"]]}
    if isinstance(scenario, Workload):
        raise InputError("a Workload is not a scenario: give it as workload=")
    given = {key: by_name(value) for key, value in options.items() if value is not None}
    flag_source = Source(given)
    flags = flag_source.parse(Flags)
    if isinstance(given.get("workload"), GivenWorkload):  # parsing has made plain text of it
        flags = flags.model_copy(update={"workload": given["workload"]})
    if flags.train is not None and flags.workload is not None:
        raise InputError("--train profiles its own workload, so leave out --workload")
    usual = "default" if flags.train is None else "train"
    path = locate("scenario", usual if scenario is None else os.fspath(scenario))
    if path.suffix.lower() in (".csv", ".tsv") or path.name.endswith("graph.txt"):
        raise InputError(f"{path} looks like a workload and not a scenario: give it as --workload")
    source = Source.read(path)
    file = source.parse(ScenarioFile)
    if file.sweep is not None and not swept:
        raise source.error("this is a sweep: run it with `testbed sweep`", "sweep")

    tables = [job_table(table, flags) for table in file.jobs]
    topology = _topology(file, tables, source, flags)
    policies = _policies(flags.policies or file.policies, flag_source if flags.policies else source)
    if ratio := flags.topk_ratio or file.topk_ratio:
        with (flag_source if flags.topk_ratio else source).blame("topk_ratio"):
            policies = with_ratio(policies, ratio, required=bool(flags.topk_ratio))
    run = override(file.run, flags)
    if any(table.train is not None for table in tables):
        check_training_scaling(run, source, flag_source)
    if any(table.servers for table in tables) and (
        ddp := [each for each in policies if each.scheduler.name == "ddp"]
    ):
        raise InputError(f"the policy {ddp[0].name} is DDP, which has no parameter servers: leave one of them out")
    seed = random.randrange(2**31) if run.seed is None else run.seed
    run = run.model_copy(update={"seed": seed})
    jobs = make_jobs(tables, topology, source, flag_source, profiler, seed)
    if not flags.policies and tuple(file.policies) == DEFAULT_POLICIES:
        policies = tuple(policy for policy in policies if not why_not(policy, jobs))
    if reason := next(filter(None, (why_not(policy, jobs) for policy in policies)), None):
        raise (flag_source if flags.policies else source).error(reason, "policies")
    description = file.description if keep_description(flags.model_fields_set) else ""
    if jobs[0].training and flags.rate is None and flags.topology is None and not file.topology.model_fields_set:
        topology = _topology(
            file, tables, source, flags.model_copy(update={"rate": _balanced_bps(jobs[0], topology)})
        )
        description = "No rate was given, so communication takes as long as compute, where scheduling matters most"
        if flags.delay or flags.costs:
            description = "No rate was given, so it is that at which sending the gradients takes as long as compute"
    tcp = override(file.tcp, flags)
    with flag_source.blame("costs"):
        costs = None
        if flags.costs is not None and (parallel := jobs[0].parallel):
            bandwidths = load_bandwidths(flags.costs, jobs[0], topology)
            measured = parallel.model_copy(update={"measured_bytes_per_s": bandwidths})
            jobs = (jobs[0].model_copy(update={"parallel": measured}), *jobs[1:])
        elif flags.costs is not None:
            costs = _costs(Path(flags.costs), jobs, topology)
    return Scenario(
        name=path.stem,
        description=description,
        jobs=jobs,
        background=_background(file.background, topology, source),
        topology=topology,
        tcp=Tcp(congestion_control=tcp.congestion_control, backlog_bytes=tcp.backlog or _usual_backlog(topology)),
        policies=policies,
        run=RunSettings(**dict(run), exact_repeats="repeats" in run.model_fields_set),
        costs=costs,
    )


def keep_description(flags: Iterable[str]) -> bool:
    return _KEEP_THE_SUBJECT.issuperset(flags)


def _topology(file: ScenarioFile, jobs: list[JobTable], source: Source, flags: Flags) -> Topology:
    load = partial(
        load_topology, file.topology, source, flag=flags.topology, rate_bps=flags.rate, delay_s=flags.delay
    )
    named = {host for job in jobs if not isinstance(job.placement, str) for host in job.placement}
    topology = load(hosts=len(named) + sum(job.hosts for job in jobs if isinstance(job.placement, str)))
    named |= {host for flow in file.background for host in (flow.source, flow.target)}
    if numbers := [int(host[1:]) for host in named - set(topology.hosts) if re.fullmatch(r"h[0-9]{1,3}", host)]:
        # A generated topology grows to hold them. Any other keeps its size, and placement names the host.
        with suppress(InputError):
            return load(hosts=max(len(topology.hosts), max(numbers) + 1))
    return topology


def _balanced_bps(job: Job, topology: Topology) -> float:
    """The rate, to two digits, at which its gradients take as long as its compute."""
    transfer_ms = 1000 * job.workload.bytes * Routes(topology, job.hosts).ring().seconds_per_byte
    rate_bps = topology.links[0].rate_bps * transfer_ms / (job.workload.forward_ms + job.workload.backward_ms)
    return min(max(float(f"{rate_bps:.2g}"), MIN_RATE_BPS), MAX_RATE_BPS)


def _background(tables: list[BackgroundTable], topology: Topology, source: Source) -> tuple[Background, ...]:
    flows: dict[str, Background] = {}
    for index, table in enumerate(tables):
        name = table.name or f"{table.kind}{index + 1}"
        with source.blame("background", index):
            if name in flows:
                raise InputError(f"two flows are called {name!r}")
            if table.source == table.target:
                raise InputError(f"its source and its target are both {table.source!r}")
            if table.kind == "ping" and (table.rate or table.segment):
                raise InputError("a ping has no rate or segment")
            place(topology, [(2, (table.source, table.target), table.rail)])
        flows[name] = Background(
            name=name,
            kind=table.kind,
            source=table.source,
            target=table.target,
            rail=table.rail,
            rate_bps=table.rate,
            segment_bytes=table.segment,
        )
    return tuple(flows.values())


def _costs(path: Path, jobs: tuple[Job, ...], topology: Topology) -> Costs:
    costs = load_costs(path, len(jobs[0].ranks))
    if len(jobs) > 1 or topology.schedule or jobs[0].servers:
        raise InputError("measured costs describe one job, without servers, on links that do not change")
    if costs.workers != len(jobs[0].ranks):
        raise InputError(f"{path} was measured on {costs.workers} workers: give --workers {costs.workers}")
    return costs


def _usual_backlog(topology: Topology) -> int:
    """Roughly what Linux allows a connection: 1 ms of its host's link, from two GSO packets up to 1 MiB."""
    return min(
        max(round(max(port.link.rate_bps for port in topology.ports_of(topology.hosts[0])) / 8000), 2**17), 2**20
    )


def _policies(names: list[str], source: Source) -> tuple[Policy, ...]:
    policies: dict[str, Policy] = {}
    for name in names:
        with source.blame("policies"):
            policy = load_policy(locate("policy", name, source.folder))
        if policy.name in policies:
            raise source.error(f"two policies are called {policy.name!r}: drop or rename one", "policies")
        policies[policy.name] = policy
    return tuple(policies.values())
