"""The backend of real hosts, on which nothing is emulated.

torchrun starts a process on each machine. These keep in step through a `rendezvous`, and each takes a `survey` of
its host. `Cluster` lives on rank 0, and sends each trial to every host. There a `HostAgent` runs the host's own
part of it: one rank, and the queue on its interface.
"""

import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack

from testbed.backends.base import Backend, OnPackets
from testbed.backends.channel import StallError
from testbed.backends.fork_server import ForkServer
from testbed.backends.member import STORE_FILE, Stage
from testbed.backends.meters import Ports
from testbed.backends.protocol import Outcome, Site, Watchdog, conduct
from testbed.backends.rendezvous import Rendezvous
from testbed.core.errors import RunError
from testbed.core.record import Record
from testbed.queues import make_queue
from testbed.queues.deploy.claim import Claim
from testbed.runtime.trial import SATURATED, CpuUse, RankReport, Trial, TrialReport
from testbed.schema.scenario import Scenario
from testbed.validity.hosts import Survey

_PORT = "own"
_START_S = 0.005
_PATIENCE = 3
"""A real network is less predictable than an emulated one, so a hang's deadline is this many times as long."""


class Order(Record):
    """What rank 0 sends to every host for one trial."""

    trial: Trial
    rates_bps: tuple[float, ...]
    """The rate of each rank's link. If there are none, the interfaces have no queue of the testbed's."""


class Cluster(Backend):
    """All hosts together, as rank 0 sees them."""

    def __init__(
        self, scenario: Scenario, surveys: Sequence[Survey], rendezvous: Rendezvous, agent: "HostAgent"
    ) -> None:
        self._surveys = surveys
        self.kernel = surveys[0].host.machine.kernel
        self._rendezvous = rendezvous
        self._agent = agent
        self._ports = [scenario.topology.ports_of(host)[0] for host in scenario.jobs[0].hosts]

    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        shaping = self._surveys[0].shaping and not trial.unshaped
        # The owner holds this process's environment, which is nobody else's business.
        trial = trial.model_copy(update={"owner": None, "stall_s": _PATIENCE * trial.stall_s})
        order = Order(trial=trial, rates_bps=tuple(port.link.rate_bps for port in self._ports if shaping))
        with self._rendezvous.sharing_errors():
            self._rendezvous.broadcast(order.model_dump(mode="json"))
            parts = self._agent.run(order)
        busiest = max((part.cpu for part in parts), key=_saturation)
        return TrialReport(
            jobs=[[RankReport.model_validate_json(part.reports[0]) for part in parts]],
            flows=[],
            ports={
                port.name: part.ports[_PORT] for port, part in zip(self._ports, parts, strict=True) if part.ports
            },
            wire=None,
            tcp={port.node: dict(each.tcp) for port, each in zip(self._ports, self._surveys, strict=True)},
            cpu=busiest.model_copy(update={"steal": max(part.cpu.steal for part in parts)}),
            timed_s=max(part.timed_s for part in parts),
            paused_s=max(part.paused_s for part in parts),
            changes_late_s=0.0,
            on_real_hosts=True,
        )


def _saturation(cpu: CpuUse) -> tuple[float, float]:
    """Rank hosts by their saturation, which is what is checked. The most saturated need not be the busiest."""
    windows = max(1, len(cpu.busy))
    return sum(share > SATURATED for share in cpu.busy) / windows, sum(cpu.busy) / windows


class HostAgent(Site):
    """The site of one host's rank. `claim` is its hold on the interface, if that is to be shaped."""

    def __init__(self, rendezvous: Rendezvous, fork_server: ForkServer, address: str, claim: Claim | None) -> None:
        self._rendezvous = rendezvous
        self._fork_server = fork_server
        self._address = address
        self._claim = claim
        self._numbers = itertools.count()

    def run(self, order: Order) -> list[Outcome]:
        """Run this host's part. Every host calls this with the same order, and rank 0 gets all their parts."""
        queues, self._main = {}, order.trial.jobs[0].main
        with ExitStack() as cleanup:
            if self._claim and order.rates_bps:
                rate_bps = order.rates_bps[self._rendezvous.rank]
                queues[_PORT] = self._claim.attach(make_queue(order.trial.queue), rate_bps)
                cleanup.callback(queues[_PORT].stop)
            elif self._claim:
                self._claim.take()  # which removes the queue that an earlier trial has left there
            self.ports = Ports(queues)
            try:
                part = conduct(order.trial, self, self._fork_server)
            except StallError:  # that its only rank is the furthest behind says nothing
                raise RunError(
                    "its rank makes no progress. Can the hosts reach each other's --interface on every TCP port?"
                ) from None
        return [Outcome.model_validate(each) for each in self._rendezvous.gather(part.model_dump(mode="json"))]

    def spawn(self, members: Watchdog) -> None:
        rendezvous = self._rendezvous
        prefix = f"{rendezvous.address.prefix}/{next(self._numbers)}"
        store = rendezvous.address.model_copy(update={"prefix": prefix})
        (members.folder / STORE_FILE).write_text(store.model_dump_json())
        rendezvous.barrier()
        members.spawn("its rank", self._main, job=0, rank=rendezvous.rank, namespace="", address=self._address)
        rendezvous.barrier()

    def check(self, awaited: Stage) -> None:
        self._rendezvous.check()

    def reached(self, stage: Stage) -> None:
        self._rendezvous.barrier()
        if stage == "ready":
            for queue in self.ports.queues.values():
                queue.forget()  # connecting went through the store, whose flows would take ranks from the lanes

    def agree_on_start(self, *, timed: bool) -> float:
        """The hosts share no clock, so each starts by its own clock as they all leave a barrier."""
        self._rendezvous.barrier(close=True)
        return time.monotonic() + _START_S
