"""One host's part of each trial: its rank, and the queue on its interface."""

import itertools
import time
from contextlib import ExitStack
from pathlib import Path

from testbed.backends.failures import StallError
from testbed.backends.fork_server import ForkServer
from testbed.backends.hosts.rendezvous import Rendezvous
from testbed.backends.member import PLACE_FILE, Stage
from testbed.backends.ports import Ports
from testbed.backends.protocol import Site, conduct
from testbed.backends.trial import CpuUse, PortReport, RankReport, Trial
from testbed.backends.watchdog import Watchdog
from testbed.errors import RunError
from testbed.queues import make_queue
from testbed.queues.deploy.claim import Claim
from testbed.spec.base import Record

_PORT = "own"
_START_S = 0.005


class Order(Record):
    trial: Trial
    rates_bps: tuple[float, ...]
    """Of each rank's link. Empty leaves the interfaces alone."""


class Part(Record):
    rank: RankReport
    port: PortReport | None
    cpu: CpuUse
    timed_s: float
    paused_s: float


class HostAgent(Site):
    def __init__(self, rendezvous: Rendezvous, fork_server: ForkServer, address: str, claim: Claim | None) -> None:
        self._rendezvous = rendezvous
        self._fork_server = fork_server
        self._address = address
        self._claim = claim
        self._numbers = itertools.count()

    def run(self, order: Order) -> list[Part]:
        """Every host calls it with the same order. Rank 0 gets all their parts."""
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
        place = rendezvous.place.model_copy(update={"prefix": f"{rendezvous.place.prefix}/{next(self._numbers)}"})
        (folder / PLACE_FILE).write_text(place.model_dump_json())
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
        """The hosts share no clock, so each starts by its own as they leave a barrier."""
        self._rendezvous.barrier(close=True)
        return time.monotonic() + _START_S
