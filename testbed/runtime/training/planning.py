"""Plan for a network that is known only by what all-reduces cost on it.

Under `wrap`: all ranks measure what the scheduler needs to know, and the first makes the plan for all.
"""

import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from testbed.collectives.fit import fit
from testbed.core.errors import InputError
from testbed.core.program import data_parallel
from testbed.runtime.buffers import Buffers
from testbed.runtime.lanes import Lanes
from testbed.runtime.replay import Replay
from testbed.runtime.training import compression as measuring
from testbed.runtime.training.gradients import exchanged_type
from testbed.runtime.training.tracer import Layout
from testbed.schedulers import SCHEDULERS, links_to_probe
from testbed.schedulers.base import Plan
from testbed.schedulers.measuring import PASSES, Probe, ProbePlan, fit_curves
from testbed.schema.costs import CostCurve, Costs, probe_sizes
from testbed.schema.scenario import Job, Policy, Rank, RunSettings, Scenario, Tcp
from testbed.schema.topology import Link, Topology
from testbed.schema.workload import CompressionTime, GradientStatistics, Layer, ModelChoice, Training, Workload
from testbed.simulator.predict import Simulator

_SMALL_BYTES, _LARGE_BYTES = 1024, 2**23
_PROBES = 3


def measure_costs(group: Any, model_bytes: int) -> Costs | None:
    """Every rank must call it."""
    points = []
    for size in (_SMALL_BYTES, min(max(model_bytes, 256 * _SMALL_BYTES), _LARGE_BYTES)):
        probe, times_s = torch.zeros(size // 4, dtype=torch.float32, device="cpu"), []
        for _ in range(_PROBES):
            began = time.perf_counter()
            group.allreduce([probe]).wait()
            times_s.append(time.perf_counter() - began)
        points.append((size, statistics.median(times_s)))
    return fit("all-reduce", group.size(), points, "probes")


def measure_curves(probe: ProbePlan, rank: int, lanes: Lanes) -> tuple[CostCurve, ...]:
    """Every rank must call it."""
    program = data_parallel(probe, rank, warmup=PASSES, iterations=0)
    replay: Replay = Replay(
        program, probe.start(rank), lanes, Buffers(probe, rank, 1), slow=1, on_pause=lambda: replay.resume(0)
    )
    return fit_curves(probe, replay.run(time.monotonic()))


def plan_for(
    policy: Policy,
    layers: Sequence[Layer],
    buckets: str,
    workers: int,
    costs: Costs | None = None,
    curves: tuple[CostCurve, ...] = (),
    training: Training | None = None,
) -> Plan:
    """The links only give the simulator a ring. `costs` replace their speed, for a scheduler that plans from it."""
    if curves:
        costs = fit("all-reduce", workers, list(zip(curves[0].bytes, curves[0].alone_s, strict=True)), "probes")
    hosts = tuple(f"h{number}" for number in range(workers))
    links = tuple(Link(a=host, b="s0", rate_bps=1e10) for host in hosts)
    workload = Workload(name="model", source="traced", layers=tuple(layers))
    scenario = Scenario(
        name="wrap",
        jobs=(
            Job(
                name="job",
                workload=workload,
                ranks=tuple(Rank(host=host) for host in hosts),
                buckets=buckets,
                training=training,
            ),
        ),
        topology=Topology(name="ring", hosts=hosts, switches=("s0",), links=links),
        tcp=Tcp(congestion_control="reno", backlog_bytes=2**20),
        policies=(policy,),
        run=RunSettings(iterations=1, warmup=1, repeats=1, seed=0),
        costs=costs,
    )
    return Simulator(scenario, {0: curves} if curves else None).plans_of(policy)[0]


@dataclass
class JointPlanner:
    policy: Policy
    buckets: str
    parameters: Mapping[str, torch.Tensor]
    optimizer: Optimizer
    group: Any
    store: Any
    connect: Callable[[str, Sequence[tuple[int, ...]], Sequence[int], Mapping[int, int]], Lanes]
    caution: Callable[[str], None]
    _sample: torch.Tensor | None = None
    _probing: Lanes | None = None

    def sample(self, loss: torch.Tensor | float | None) -> None:
        """Call it while `.grad` still holds this rank's own gradients."""
        name, settings = self.policy.scheduler.name, self.policy.scheduler.settings
        if name == "deft" and settings.get("guard", True) and "statistics" not in settings:
            with torch._C.DisableTorchFunctionSubclass():
                self._sample = measuring.sample(
                    [*self.parameters.values()], math.nan if loss is None else float(loss)
                )

    def agree(self, layout: Layout | None) -> tuple[Plan, Sequence[Sequence[str]]]:
        """The plan, and the parameters of each of its layers. Only the first rank has a layout."""
        (costs, curves), statistics = self._network(), self._statistics()
        if layout:
            # What `compare` learns by profiling. Compression takes the time that it takes.
            known = Training(
                model=ModelChoice(reference="model"),
                parameters=layout.parameters,
                has_unused=False,
                gpus=0,
                memory_bytes=0,
                value_bytes=exchanged_type(self.parameters.values()).itemsize,
                statistics=statistics,
                compression=CompressionTime(fixed_s=0),
            )
            try:
                plan = plan_for(self.policy, layout.layers, self.buckets, self.group.size(), costs, curves, known)
                self.store.set("plan", json.dumps([plan.model_dump(mode="json"), layout.parameters]))
            except InputError as error:
                self.store.set("plan", json.dumps([str(error), None]))
        fields, names = json.loads(self.store.get("plan"))
        if names is None:
            raise InputError(fields)
        plan = Plan.model_validate(fields)
        if plan.chosen.get("guard") == "failed":
            self.caution(
                f"deft's convergence guard failed: with {plan.chosen['updates']} updates in "
                f"{plan.chosen['period']} steps, expect the loss to fall more slowly than under DDP."
            )
        return plan, names

    def _network(self) -> tuple[Costs | None, tuple[CostCurve, ...]]:
        size = sum(parameter.nbytes for parameter in self.parameters.values())
        if links := links_to_probe(self.policy.scheduler):
            probe = Probe.of(self.group.size(), probe_sizes(size), range(links))
            self._probing = self.connect("probe", probe.lanes, (), probe.rails)  # a peer may still be using them
            return None, measure_curves(probe, self.group.rank(), self._probing)
        return measure_costs(self.group, size) if SCHEDULERS[self.policy.scheduler.name].knows else None, ()

    def _statistics(self) -> GradientStatistics | None:
        if self._sample is None:
            return None
        samples = [torch.empty_like(self._sample) for _ in range(self.group.size())]
        self.group.allgather([samples], [self._sample]).wait()
        found = measuring.gradient_statistics(samples, self.optimizer)
        if found is None:
            self.caution(
                "deft plans without its convergence guard, which needs a positive loss and finite gradients: "
                "call model.report_loss(loss) before loss.backward()."
            )
        return found
