"""Resolve a scenario for real hosts, and refuse what only the emulation can do."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from testbed.backends.hosts.survey import Survey
from testbed.errors import InputError
from testbed.queues import make_queue
from testbed.queues.jobs import ByJob
from testbed.resolve import resolve
from testbed.runner.clocks import Say
from testbed.runner.profiling import profile_model
from testbed.spec.scenario import Policy, Scenario, Tcp

_LARGEST_MTU = 65535


def for_hosts(name: str | None, options: Mapping[str, Any], surveys: Sequence[Survey], say: Say) -> Scenario:
    if name is None and options.get("rate") is None and options.get("topology") is None:
        raise InputError("give --rate: what a host's link carries, or with --shape what to limit it to")
    if options.get("workers") is None:
        options = {**options, "workers": len(surveys) - (options.get("servers") or 0)}
    beside = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    profile = partial(profile_model, say=say, workers=beside)
    scenario = resolve(name, options, profiler=lambda choice, _: profile(choice))
    _refuse_emulation(scenario, len(surveys))

    tcp = surveys[0].tcp
    if (asked := options.get("congestion_control")) not in (None, tcp["tcp_congestion_control"]):
        raise InputError(
            f"the hosts use {tcp['tcp_congestion_control']}, and their TCP is left as it is: drop "
            f"--congestion-control, or set net.ipv4.tcp_congestion_control to {asked} on each"
        )
    mtu = min(_LARGEST_MTU, *(each.mtu for each in surveys))
    links = tuple(link.model_copy(update={"mtu": mtu}) for link in scenario.topology.links)
    as_found = {
        "description": "",
        "tcp": Tcp(
            congestion_control=tcp["tcp_congestion_control"], backlog_bytes=int(tcp["tcp_limit_output_bytes"])
        ),
        "topology": scenario.topology.model_copy(update={"links": links}),
        "run": scenario.run.model_copy(update={"slow": 1.0, "thin": 1.0}),
        "policies": _policies(scenario.policies, surveys[0].shaping, bool(name or options.get("policies")), say),
    }
    return scenario.model_copy(update=as_found)


def _refuse_emulation(scenario: Scenario, hosts: int) -> None:
    job, run, topology = scenario.jobs[0], scenario.run, scenario.topology
    for present, what in (
        (len(scenario.jobs) > 1, "several jobs"),
        (job.parallel, "a split model"),
        (scenario.background, "background flows"),
        (topology.schedule, "links that change on a schedule"),
        (any(len(topology.ports_of(host)) > 1 for host in job.hosts), "hosts with several links"),
        (len(set(job.hosts)) < len(job.hosts), "several ranks on one host"),
        ({run.slow, run.thin} - {None, 1}, "--slow or --thin other than 1"),
        (run.clock == "virtual", "a virtual clock"),
        (run.capture, "--capture (use tcpdump)"),
    ):
        if present:
            raise InputError(f"a run on real hosts cannot have {what}. `testbed compare` can")
    if len(job.ranks) != hosts:
        raise InputError(
            f"the scenario has {job.cast}, and torchrun started {hosts} processes: make --workers and --servers "
            "add up to that"
        )


def _policies(policies: Sequence[Policy], shaping: bool, chosen: bool, say: Say) -> tuple[Policy, ...]:
    for policy in policies:
        queue = make_queue(policy.queue)
        if queue.at == "switches" or isinstance(queue, ByJob):
            what = "the ports of switches" if queue.at == "switches" else "several jobs"
            raise InputError(f"the queue of {policy.name} is for {what}, so it cannot run here: leave it out")
    queued = [policy.name for policy in policies if policy.queue.name != "fifo" and not shaping]
    if queued and chosen:
        raise InputError(
            f"without --shape no queue is installed, so {', '.join(queued)} cannot run: give --shape, or choose "
            "other policies with --policy"
        )
    if queued:
        say(f"Without --shape no queue is installed, so these are left out: {', '.join(queued)}.")
    return tuple(policy for policy in policies if policy.name not in queued)
