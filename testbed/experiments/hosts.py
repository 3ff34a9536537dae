"""The process that torchrun starts on each host.

What rank 0 does besides its own part: it plans, gives the orders, checks and stores.

Resolve a scenario for real hosts, and refuse what only the emulation can do.
"""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from testbed.analysis.prediction import predict
from testbed.analysis.store import ResultFolder
from testbed.backends.fork_server import ForkServer
from testbed.backends.hosts.backend import Cluster
from testbed.core import linux
from testbed.core.errors import InputError
from testbed.core.units import format_duration
from testbed.experiments.calibration import calibrate
from testbed.experiments.clocks import Say
from testbed.experiments.compare import run_and_store
from testbed.experiments.profiling import profile_model
from testbed.experiments.session import Session
from testbed.queues import make_queue
from testbed.queues.deploy.claim import Claim
from testbed.queues.deploy.interface import find
from testbed.queues.jobs import ByJob
from testbed.runtime.trial import Trial, TrialReport
from testbed.scenario.resolve import resolve
from testbed.schema.machine import HostsEvidence, RealHosts
from testbed.schema.result import Calibration, Result
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Policy, Scenario, Tcp
from testbed.validity.hosts import Hosts, HostsRun, Survey
from testbed.validity.judge import Judgement, judge
from testbed.validity.scaling import IDEAL_MACHINE, Scaler


class _Session(Session):
    def __init__(self, scaler: Scaler, cluster: Cluster, calibration: Calibration, say: Say) -> None:
        super().__init__(scaler, cluster, calibration, say)
        self.hosts = Hosts(scaler.scenario, cluster.surveys, calibration)

    def _announce(self, runs: int, duration_s: float) -> None:
        duration = format_duration(max(1, round(duration_s)))
        self._say(f"Expected duration: {duration} for {runs} run{'s' * (runs != 1)}.")

    def _check(self, policy: Policy, trial: Trial, report: TrialReport) -> Judgement[HostsEvidence]:
        return judge(
            HostsRun(
                scenario=self._scenario,
                trial=trial,
                report=report,
                calibration=self.calibration,
                load=self._scaler.load,
                policy=policy,
                hosts=self.hosts,
                probed=bool(self.probed),
            )
        )


def lead(scenario: Scenario, cluster: Cluster, out: str | None, say: Say) -> Result:
    surveys = cluster.surveys
    scaler = Scaler(scenario, len(surveys) * min(each.free_memory_bytes for each in surveys))
    scaler.span_s = 0.0  # running on would need all ranks to agree, through files that they do not share
    scaler.check(Scaling(), IDEAL_MACHINE)
    prediction = predict(scenario)
    with ResultFolder(out, scenario.jobs[0].workload.name) as folder:
        began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
        say(f"Measuring what the network carries between these {len(surveys)} hosts.")
        calibration = calibrate(cluster, scenario)
        session = _Session(scaler, cluster, calibration, say)
        hosts = RealHosts(
            shaped=surveys[0].shaping,
            ranks=tuple(each.host for each in surveys),
            carried_bps=session.hosts.carried_bps,
            limits=tuple(session.hosts.limits()),
        )
        machine = surveys[0].host.machine
        return run_and_store(session, prediction, folder, say, began, started=started, machine=machine, hosts=hosts)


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


_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def take_part(
    name: str | None,
    options: Mapping[str, Any],
    *,
    interface: str | None,
    shape: bool,
    force: bool,
    out: str | None,
    say: Say,
    introduce: Callable[[Scenario], None],
) -> Result | None:
    """Only rank 0 reads the scenario, and only it has a result."""
    rank, size = _place()
    linux.allow_many_files()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # before torch is loaded
    from testbed.backends.hosts.backend import Cluster, HostAgent, Order
    from testbed.backends.hosts.rendezvous import Rendezvous
    from testbed.backends.hosts.survey import check_together, survey
    from testbed.validity.hosts import Survey

    with _deaf():  # torchrun signals the whole group, and it is for this process to end the rank
        fork_server = ForkServer(close=())
    rendezvous, result = Rendezvous(rank, size, socket.gethostname()), None
    with rendezvous.held(), ExitStack() as cleanup:
        if not (interface := interface or os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
            raise InputError("name the interface that leads to the other hosts, with --interface")
        found = find(interface)
        own = survey(found, shaping=shape)
        fork_server.wait_until_ready()
        surveys = [Survey.model_validate(each) for each in rendezvous.gather(own.model_dump(mode="json"))]
        if rank == 0:
            check_together(surveys)
        rendezvous.barrier()
        claim = cleanup.enter_context(Claim(found, force=force)) if shape else None
        if claim:
            if claim.is_shaped:
                raise InputError(f"{interface} has an earlier queue of the testbed's: run `{claim.undo_command}`")
            claim.check()
        rendezvous.barrier()
        if rank == 0:
            introduce(scenario := for_hosts(name, options, surveys, say))
        rendezvous.barrier()  # no host is changed unless all can be
        if claim:
            cleanup.callback(_give_back, claim)
            claim.take()
        agent = HostAgent(rendezvous, fork_server, own.host.address, claim)
        if rank == 0:
            result = lead(scenario, Cluster(scenario, surveys, rendezvous, agent), out, say)
            rendezvous.broadcast(None)
        else:
            while order := rendezvous.broadcast():
                agent.run(Order.model_validate(order))
    return result


def _place() -> tuple[int, int]:
    try:
        rank, size, _ = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        os.environ["MASTER_ADDR"]
    except (KeyError, ValueError):
        raise InputError(
            "start this on every host with torchrun: torchrun --nnodes N --node-rank R --master-addr FIRST_HOST "
            "-m testbed hosts --interface eth1 --rate 10gbit"
        ) from None
    if size < 2:
        raise InputError("it takes at least 2 hosts: raise torchrun's --nnodes")
    return rank, size


def _give_back(claim: Claim) -> None:
    with _deaf():
        if claim.is_shaped:
            claim.give_back()


@contextmanager
def _deaf() -> Iterator[None]:
    """A child that is forked meanwhile stays so."""
    handlers = [signal.signal(ending, signal.SIG_IGN) for ending in _ENDINGS]
    try:
        yield
    finally:
        for ending, handler in zip(_ENDINGS, handlers, strict=True):
            signal.signal(ending, handler)
