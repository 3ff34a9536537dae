"""The backend of real hosts. It lives on rank 0, which gives the orders to every host's agent."""

from collections.abc import Sequence

from testbed.backends.base import Backend, OnPackets
from testbed.backends.hosts.agent import HostAgent, Order
from testbed.backends.hosts.rendezvous import Rendezvous
from testbed.backends.hosts.survey import Survey
from testbed.backends.trial import SATURATED, CpuUse, Trial, TrialReport
from testbed.spec.scenario import Scenario

_PATIENCE = 3
"""A real network is less predictable than an emulated one, so a hang takes this many times as long to call."""


class Cluster(Backend):
    def __init__(
        self, scenario: Scenario, surveys: Sequence[Survey], rendezvous: Rendezvous, agent: HostAgent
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
        busiest = max((part.cpu for part in parts), key=_strain)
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


def _strain(cpu: CpuUse) -> tuple[float, float]:
    """Saturation is what is judged, and the host that has most of it need not be the busiest on average."""
    windows = max(1, len(cpu.busy))
    return sum(share > SATURATED for share in cpu.busy) / windows, sum(cpu.busy) / windows
