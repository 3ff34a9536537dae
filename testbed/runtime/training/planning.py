"""Plan under `wrap`, for a network that is known only by what all-reduces cost on it.

All ranks measure what the scheduler needs to know, and the first makes the plan for all.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from testbed.collectives.fit import fit
from testbed.core.errors import InputError
from testbed.core.record import Record
from testbed.runtime.buffers import Buffers
from testbed.runtime.lanes import Lanes
from testbed.runtime.replay import Replay
from testbed.runtime.training.parameters import exchanged_type
from testbed.runtime.training.tracer import TracedLayers, gradient_statistics, sample_gradient
from testbed.schedulers import links_to_probe, scheduler_of, settings_of
from testbed.schedulers.base import Plan
from testbed.schedulers.measuring import PASSES, Probe, ProbePlan, fit_curves
from testbed.schema.costs import CostCurve, Costs, probe_sizes
from testbed.schema.scenario import Job, Policy, Rank, RunSettings, Scenario, Tcp
from testbed.schema.topology import Link, Topology
from testbed.schema.workload import CompressionTime, GradientStatistics, ModelChoice, Training, Workload
from testbed.simulator.predict import Simulator

_SMALL_BYTES, _LARGE_BYTES = 1024, 2**23
_PROBES = 3


class Agreement(Record):
    """What the first rank tells the others."""

    plan: Plan | None = None
    parameters: tuple[tuple[str, ...], ...] = ()
    """The names of the parameters in each of the plan's layers."""
    refusal: str = ""
    """Why there is no plan."""


@dataclass
class JointPlanner:
    """Measures and plans together with the other ranks. Every rank has one, and must make the same calls on it."""

    policy: Policy
    buckets: str
    parameters: Mapping[str, torch.Tensor]
    optimizer: Optimizer
    group: Any
    """A gloo process group of all ranks."""
    store: dist.Store
    connect: Callable[[str, Plan], Lanes]
    """Makes a plan's lanes, under a name of their own."""
    caution: Callable[[str], None]
    _loss: torch.Tensor | float = math.nan
    _sample: torch.Tensor | None = None
    _probing: Lanes | None = None

    def note_loss(self, loss: torch.Tensor | float) -> None:
        self._loss = loss

    def sample(self) -> None:
        """Sample the gradients if the scheduler needs that. Call it while `.grad` still holds this rank's own."""
        if scheduler_of(self.policy.scheduler).needs_statistics(settings_of(self.policy.scheduler)):
            with torch._C.DisableTorchFunctionSubclass():
                self._sample = sample_gradient([*self.parameters.values()], float(self._loss))

    def agree(self, traced: TracedLayers | None) -> tuple[Plan, Sequence[Sequence[str]]]:
        """The plan, and the parameters of each of its layers. Only the first rank passes what it traced."""
        (costs, curves), statistics = self._network(), self._statistics()
        if traced:
            try:
                simulator = Simulator(self._scenario(traced, costs, statistics), {0: curves} if curves else None)
                agreed = Agreement(plan=simulator.plans_of(self.policy)[0], parameters=traced.parameters)
            except InputError as error:
                agreed = Agreement(refusal=str(error))
            self.store.set("plan", agreed.model_dump_json())
        agreed = Agreement.model_validate_json(self.store.get("plan"))
        if agreed.plan is None:
            raise InputError(agreed.refusal)
        for text in agreed.plan.cautions:
            self.caution(text)
        return agreed.plan, agreed.parameters

    def _network(self) -> tuple[Costs | None, tuple[CostCurve, ...]]:
        """What all-reduces cost, measured as closely as the scheduler needs."""
        size, workers = sum(parameter.nbytes for parameter in self.parameters.values()), self.group.size()
        if links := links_to_probe(self.policy.scheduler):
            probe = Probe.of(workers, probe_sizes(size), range(links))
            self._probing = self.connect("probe", probe)  # kept, since a peer may still be using them
            curves = _measure_curves(probe, self.group.rank(), self._probing)
            return fit(
                "all-reduce", workers, list(zip(curves[0].bytes, curves[0].alone_s, strict=True)), "probes"
            ), curves
        return _measure_costs(self.group, size) if scheduler_of(self.policy.scheduler).knows else None, ()

    def _statistics(self) -> GradientStatistics | None:
        if self._sample is None:
            return None
        samples = [torch.empty_like(self._sample) for _ in range(self.group.size())]
        self.group.allgather([samples], [self._sample]).wait()
        found = gradient_statistics(samples, self.optimizer)
        if found is None:
            self.caution(
                f"{self.policy.scheduler.name} plans without its convergence guard, which needs a positive loss "
                "and finite gradients: call model.report_loss(loss) before loss.backward()."
            )
        return found

    def _scenario(
        self, traced: TracedLayers, costs: Costs | None, statistics: GradientStatistics | None
    ) -> Scenario:
        """This job as the simulator needs it. The links only give it a ring, and `costs` replace their speed."""
        hosts = tuple(f"h{number}" for number in range(self.group.size()))
        links = tuple(Link(a=host, b="s0", rate_bps=1e10) for host in hosts)
        # What `compare` learns by profiling. Compression takes the time that it takes.
        training = Training(
            model=ModelChoice(reference="model"),
            parameters=traced.parameters,
            has_unused=False,
            gpus=0,
            memory_bytes=0,
            value_bytes=exchanged_type(self.parameters.values()).itemsize,
            statistics=statistics,
            compression=CompressionTime(fixed_s=0),
        )
        workload = Workload(name="model", source="traced", layers=traced.layers)
        ranks = tuple(Rank(host=host) for host in hosts)
        return Scenario(
            name="wrap",
            jobs=(Job(name="job", workload=workload, ranks=ranks, buckets=self.buckets, training=training),),
            topology=Topology(name="ring", hosts=hosts, switches=("s0",), links=links),
            tcp=Tcp(congestion_control="reno", backlog_bytes=2**20),
            policies=(self.policy,),
            run=RunSettings(iterations=1, warmup=1, repeats=1, seed=0),
            costs=costs,
        )


def _measure_costs(group: Any, model_bytes: int) -> Costs | None:
    """Fit a line to the times of a small and a large all-reduce."""
    points = []
    for size in (_SMALL_BYTES, min(max(model_bytes, 256 * _SMALL_BYTES), _LARGE_BYTES)):
        probe, times_s = torch.zeros(size // 4, dtype=torch.float32, device="cpu"), []
        for _ in range(_PROBES):
            began = time.perf_counter()
            group.allreduce([probe]).wait()
            times_s.append(time.perf_counter() - began)
        points.append((size, statistics.median(times_s)))
    return fit("all-reduce", group.size(), points, "probes")


def _measure_curves(probe: ProbePlan, rank: int, lanes: Lanes) -> tuple[CostCurve, ...]:
    """Replay the probe on the real network."""
    program = probe.program(rank, warmup=PASSES, iterations=0)
    replay: Replay = Replay(
        program, probe.start(rank), lanes, Buffers(probe, rank, 1), slow=1, on_pause=lambda: replay.resume(0)
    )
    return fit_curves(probe, replay.run(time.monotonic()))
