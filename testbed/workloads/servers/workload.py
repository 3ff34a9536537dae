"""A job with parameter servers: every worker pushes a shard of each gradient to every server, and pulls the sum."""

from dataclasses import replace
from typing import ClassVar

from testbed.collectives.base import Edge
from testbed.collectives.routes import Route, Routes
from testbed.queues.base import Queue
from testbed.schedulers.base import Plan, PlanContext, workers_of
from testbed.schema.result import Prediction
from testbed.schema.scenario import Choice, RunSettings
from testbed.schema.topology import Topology
from testbed.workloads import closed_form
from testbed.workloads.base import Demands, JobWorkload, Sender
from testbed.workloads.servers.plan import with_servers


class ServedWorkload(JobWorkload):
    """A data-parallel job whose gradients go through parameter servers."""

    can_be_probed: ClassVar[bool] = False
    most_gain_over_serial: ClassVar[int | None] = 3
    """Compute, pushes and pulls can all overlap."""

    def plans(self, scheduler: Choice, context: PlanContext, routes: Routes) -> list[Plan]:
        """The scheduler plans for all-reduces, and the plans that it tries are timed through the servers too."""
        served = replace(context, trial_s=lambda plan: context.trial_s(with_servers(plan)))
        return [with_servers(plan) for plan in super().plans(scheduler, served, routes)]

    @property
    def ranks_alike(self) -> bool:
        return False

    def drifts(self, queue: Queue) -> bool:
        """A queue that ranks connections by their age serves some workers before others."""
        return queue.watches or super().drifts(queue)

    def assumptions(self, queue: Queue) -> tuple[str, ...]:
        if not queue.watches:
            return ()
        return ("connections that start together are ranked by their ranks' numbers, where really chance decides",)

    def simulation_work(self, run: RunSettings) -> int:
        """Every connection is simulated, and no two share a route."""
        return self._connections

    def route(self, routes: Routes) -> Route:
        """The route of the pushes and the pulls, when both run at once."""
        pushes, pulls = self._edges()
        return routes.carry("push", len(self.job.ranks), pushes + pulls)

    def sender(self, topology: Topology) -> Sender:
        return super().sender(topology)._replace(connections=self._connections)

    @property
    def has_incast(self) -> bool:
        return self.job.servers != self.job.workers

    @property
    def demands(self) -> Demands:
        """The servers receive every worker's gradient beside their own sums."""
        gradient_bytes = self.job.workers * self.job.workload.bytes
        return super().demands._replace(sent_bytes=2 * gradient_bytes, inbox_bytes=gradient_bytes)

    def describe_closed_forms(self, prediction: Prediction) -> str:
        """The forms with overlap are only bounds, since they leave out that a pull waits for its pushes."""
        return closed_form.describe(prediction, exchange=" in each direction", bound="at least ")

    @property
    def _connections(self) -> int:
        return 2 * self.job.workers * self.job.servers

    def _serial_s_per_byte(self, routes: Routes) -> float:
        return sum(routes.carry("push", len(self.job.ranks), edges).seconds_per_byte for edges in self._edges())

    def _edges(self) -> tuple[list[Edge], list[Edge]]:
        """The pushes of every worker to every server, and the pulls back."""
        workers = workers_of(self.job.roles)
        servers = [rank for rank, role in enumerate(self.job.roles) if role == "server"]
        pushes = [Edge(worker, server, 1 / len(servers)) for worker in workers for server in servers]
        return pushes, [Edge(server, worker, share) for worker, server, share in pushes]
