"""The backend of real hosts.

`Cluster` lives on rank 0, and sends each trial to every host. There a `HostAgent` runs the host's own part of it:
one rank, and the queue on its interface.
"""

import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from testbed.backends.base import Backend, OnPackets
from testbed.backends.channel import StallError
from testbed.backends.fork_server import ForkServer
from testbed.backends.member import STORE_FILE, Stage
from testbed.backends.protocol import Ports, Site, Watchdog, conduct
from testbed.backends.rendezvous import Rendezvous
from testbed.core.errors import RunError
from testbed.core.record import Record
from testbed.queues import make_queue
from testbed.queues.deploy.claim import Claim
from testbed.runtime.trial import SATURATED, CpuUse, PortReport, RankReport, Trial, TrialReport
from testbed.schema.scenario import Scenario
from testbed.validity.hosts import Survey

_PORT = "own"
_START_S = 0.005
_PATIENCE = 3
"""A real network is less predictable than an emulated one, so the deadline for a hang is this many times as long.
"""


class Order(Record):
    trial: Trial
    rates_bps: tuple[float, ...]
    """The rate of each rank's link. If there are none, the interfaces are left alone."""


class Part(Record):
    rank: RankReport
    port: PortReport | None
    cpu: CpuUse
    timed_s: float
    paused_s: float


class Cluster(Backend):
    def __init__(
        self, scenario: Scenario, surveys: Sequence[Survey], rendezvous: Rendezvous, agent: "HostAgent"
    ) -> None:
        self.surveys = surveys
        self.kernel = surveys[0].host.machine.kernel
        self._rendezvous = rendezvous
        self._agent = agent
        self._ports = [scenario.topology.ports_of(host)[0] for host in scenario.jobs[0].hosts]

    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        shaping = self.surveys[0].shaping and not trial.unshaped
        # The owner holds this process's environment, which is nobody else's business.
        trial = trial.model_copy(update={"owner": None, "stall_s": _PATIENCE * trial.stall_s})
        order = Order(trial=trial, rates_bps=tuple(port.link.rate_bps for port in self._ports if shaping))
        with self._rendezvous.sharing_errors():
            self._rendezvous.broadcast(order.model_dump(mode="json"))
            parts = self._agent.run(order)
        busiest = max((part.cpu for part in parts), key=_saturation)
        return TrialReport(
            jobs=[[part.rank for part in parts]],
            flows=[],
            ports={port.name: part.port for port, part in zip(self._ports, parts, strict=True) if part.port},
            wire=None,
            tcp={port.node: dict(each.tcp) for port, each in zip(self._ports, self.surveys, strict=True)},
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
    def __init__(self, rendezvous: Rendezvous, fork_server: ForkServer, address: str, claim: Claim | None) -> None:
        self._rendezvous = rendezvous
        self._fork_server = fork_server
        self._address = address
        self._claim = claim
        self._numbers = itertools.count()

    def run(self, order: Order) -> list[Part]:
        """Run this host's part. Every host calls this with the same order, and rank 0 gets all their parts."""
        self._trial, queues = order.trial, {}
        with ExitStack() as cleanup:
            if self._claim and order.rates_bps:
                rate_bps = order.rates_bps[self._rendezvous.rank]
                queues[_PORT] = self._claim.attach(make_queue(order.trial.queue), rate_bps)
                cleanup.callback(queues[_PORT].stop)
            self.ports = Ports(queues)
            try:
                seen = conduct(order.trial, self, self._fork_server)
            except StallError:  # that its only rank is the furthest behind says nothing
                raise RunError(
                    "its rank makes no progress. Can the hosts reach each other's --interface on every TCP port?"
                ) from None
        rank = RankReport.model_validate_json(seen.reports[0])
        part = Part(
            rank=rank, port=seen.ports.get(_PORT), cpu=seen.cpu, timed_s=seen.timed_s, paused_s=seen.paused_s
        )
        return [Part.model_validate(each) for each in self._rendezvous.gather(part.model_dump(mode="json"))]

    def spawn(self, members: Watchdog, folder: Path) -> None:
        rendezvous = self._rendezvous
        prefix = f"{rendezvous.address.prefix}/{next(self._numbers)}"
        (folder / STORE_FILE).write_text(rendezvous.address.model_copy(update={"prefix": prefix}).model_dump_json())
        rendezvous.barrier()
        own = {"job": 0, "rank": rendezvous.rank, "namespace": "", "address": self._address}
        if self._trial.jobs[0].training:
            members.spawn("its rank", "trainer", **own, yielding=False)
        else:
            members.spawn("its rank", "rank", **own)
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
