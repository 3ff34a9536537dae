"""The exchange behind `wrap`, which makes its own plan.

The first steps have a barrier, while the model is traced. All ranks then measure what all-reduces cost, agree on a
plan, and follow it. It installs no queue, but it warns if the policy's is not on the interface of its lanes.
"""

import functools
import hashlib
import os
import socket
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.util import Finalize
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from testbed.collectives import algorithm_of
from testbed.collectives.costs import fit
from testbed.core.errors import InputError
from testbed.core.record import Record
from testbed.queues import make_queue
from testbed.queues.base import LEVELS, tos_of
from testbed.runtime.lanes import Lanes, connections
from testbed.runtime.training import guard
from testbed.runtime.training.exchange import GradientExchange
from testbed.runtime.training.module_buffers import ModuleBuffers
from testbed.runtime.training.optimizers import defer_steps, parameters_of
from testbed.runtime.training.parameters import Layers, exchanged_type, ignored_names, pack, unpack
from testbed.runtime.training.probing import fastest_plan, measure_bucket_s, measure_costs, measure_curves
from testbed.runtime.training.profiler import TracedLayers, Tracer, gradient_statistics, sample_gradient
from testbed.runtime.training.queue_check import QueueCheck, open_sockets
from testbed.runtime.training.state_views import note_state_dicts
from testbed.runtime.training.transport import lane_address
from testbed.runtime.vetting import rehearse_plugins
from testbed.schedulers import links_to_probe, scheduler_of, settings_of
from testbed.schedulers.base import Plan, reference_to
from testbed.schedulers.baselines import Serial
from testbed.schedulers.buckets import AUTO, Bucket
from testbed.schedulers.driver import REMEMBERED_ITERATIONS
from testbed.schedulers.measuring import Probe
from testbed.schema.costs import CostCurve, Costs, probe_sizes
from testbed.schema.scenario import Job, Policy, Rank, RunSettings, Scenario, Tcp
from testbed.schema.topology import Link, Topology
from testbed.schema.workload import CompressionTime, GradientStatistics, ModelChoice, Training, Workload
from testbed.simulator.predict import Simulator

TRACED_STEPS = 2
"""The first steps have a barrier. The last of them gives the order and the times of the layers."""
_MOST_TRACED = 64
_HABIT = 3
_TIMEOUT = timedelta(minutes=30)
_PATIENCE_AT_EXIT_S = 60
_LAST_CALLBACK_S = 0.1
_wrapped = Counter[str]()
"""The number of models that each group of ranks has wrapped."""
_exchange_of: dict[int, "SelfPlanning"] = {}
"""By its id, the exchange of each parameter that has been wrapped."""


class Sharing(NamedTuple):
    """What all ranks take from the first: at the start, and before each forward pass."""

    first_parameters: bool = True
    first_buffers: bool = True
    later_buffers: bool = True


@guard.uncompiled
def _after_any_step(optimizer: Optimizer, *_: object) -> None:
    for exchange in _exchanges_of(parameters_of(optimizer)):
        exchange.after_step(optimizer)


def retire_exchanges(model: nn.Module) -> None:
    """Free a model's parameters for a new wrapper, as a second stage of training makes one."""
    for exchange in _exchanges_of(model.parameters()):
        exchange.retire()


def _exchanges_of(parameters: Iterable[torch.Tensor]) -> Iterable["SelfPlanning"]:
    return dict.fromkeys(filter(None, (_exchange_of.get(id(each)) for each in parameters)))


@functools.cache
def _hear_of_steps() -> None:
    register_optimizer_step_post_hook(_after_any_step)


class SelfPlanning(GradientExchange):
    """Trains with a barrier while it traces the model, and from then on by the plan that the first rank makes.

    It adopts each optimizer that steps any of its parameters, after that one's first step.
    """

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup | None, policy: Policy, rule: str, sharing: Sharing
    ) -> None:
        super().__init__(model, None, dist.get_rank(group))
        self._policy, self._rule, self._workers = policy, rule, dist.get_world_size(group)
        self._warned: set[str] = set()
        self._sockets: set[int] = set()
        self._exchanged = False
        """Whether gradients have been exchanged since the last step."""
        self._deferred = False
        """Whether a step has been deferred since the last forward pass."""
        self._caught_up = 0
        """The number of deferred steps in a row that were applied before the next forward pass all the same."""
        ranks = _digest(dist.get_process_group_ranks(group or dist.group.WORLD))
        _wrapped[ranks] += 1
        self._store = dist.PrefixStore(
            f"testbed{ranks}.{_wrapped[ranks]}", dist.distributed_c10d._get_default_store()
        )
        ignored = ignored_names(model)
        parameters = {name: each for name, each in model.named_parameters() if name not in ignored}
        buffers = {name: each for name, each in model.named_buffers() if name not in ignored}
        self._check_alike(parameters | (buffers if sharing.first_buffers or sharing.later_buffers else {}), sharing)
        _exchange_of.update(dict.fromkeys(map(id, self.parameters.values()), self))
        _hear_of_steps()
        note_state_dicts(model)
        self._address = lane_address(group, next(iter(self.parameters.values())).device, self._store)
        older, plan = open_sockets(), _tracing_plan(self._workers)
        lanes = self._connect("first", plan)
        self._queue_check = QueueCheck(policy, older)
        self._group = lanes.group(0)
        shared = (parameters if sharing.first_parameters else {}) | (buffers if sharing.first_buffers else {})
        for tensor in shared.values():
            if tensor.numel():
                self._group.broadcast(values := pack([tensor]).clone(), 0).wait()
                unpack(values, [tensor])
        self._tracer: Tracer | None = Tracer(model)
        self._start(plan, [tuple(self.parameters)], lanes)
        Finalize(None, self._drain, exitpriority=1)  # unlike atexit, also in a rank that multiprocessing forked
        if sharing.later_buffers and buffers:
            self._buffer_lanes = self._connect("buffers", plan)
            self.buffers = ModuleBuffers(model, self._buffer_lanes.group(0), ignored)
            self.buffers.after_forward()  # they may change before the first pass too

    def before_forward(self, at_once: Sequence[torch.Tensor]) -> None:
        deferred, self._deferred = self._deferred, False
        if self._tracer and self.executor.iteration:  # the first pass is not typical, and may compile the model
            self._tracer.begin_forward()
            guard.withhold(self.parameters.values())
        if {*map(id, at_once)}.issuperset(map(id, self.parameters.values())):
            self.pending.settle_all()
            if self._overlaps:
                self._warn("the model is compiled as a whole, and not block by block")
        elif deferred:
            self.deferred_steps += self.pending.holds_step
            self._caught_up = 0 if self.pending.holds_step else self._caught_up + 1
            if self._caught_up >= _HABIT and self._overlaps:
                self._warn("all parameters are read after every step, as a moving average does")
        super().before_forward(at_once)

    def after_backward(self) -> None:
        self._exchanged = True
        if self._tracer:
            self._trace(self._tracer)
            return
        self.pending.after_backward()
        self._queue_check.after_step()
        if self.executor.iteration % REMEMBERED_ITERATIONS == 0:
            self.executor.forget()

    def after_step(self, optimizer: Optimizer) -> None:
        """Adopt the optimizer. Warn if the script has made this step wait, though the plan has no barrier."""
        self.steps += self._exchanged
        exchanged, self._exchanged = self._exchanged, False
        self._deferred |= self.pending.holds_step
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        if not defer_steps(optimizer):
            self._warn(
                f"the step of this {type(optimizer).__name__} is not known to treat each parameter on its own"
            )
        elif not exchanged or not self._overlaps:
            return
        elif self.pending.aliased:
            self._warn("a view or an array shares a parameter's or a gradient's memory")
        elif not self.pending and self.pending.norm_asked and not scheduler_of(self._policy.scheduler).clips:
            self._warn("unlike app-split and net-split, this policy needs all gradients in order to clip them")
        elif not self.pending:
            self._warn("all gradients were read before the step had ended, as a GradScaler does and a logger may")

    def retire(self) -> None:
        """Apply what is in flight, and take all guards and hooks off the parameters."""
        self.pending.close()
        self.backward.close()
        if self._tracer:
            self._tracer.close()
        for parameter in self.parameters.values():
            del _exchange_of[id(parameter)]
        self.retired, self.buffers = True, None

    @property
    def _overlaps(self) -> bool:
        """Whether a plan is under way that would let the exchange overlap the next forward pass."""
        return not self._tracer and self.executor.iteration >= 2 and not self.executor.has_barrier

    def _check_alike(self, shared: Mapping[str, torch.Tensor], sharing: Sharing) -> None:
        state = [(name, each.shape, each.dtype) for name, each in shared.items()]
        policy = self._policy.scheduler, self._policy.algorithm
        digest = _digest((state, list(self.parameters), policy, self._rule, sharing))
        self._store.set(f"model{self.rank}", digest)
        for rank in range(self._workers):
            if self._store.get(f"model{rank}").decode() != digest:
                raise InputError(
                    f"ranks {rank} and {self.rank} have different models, policies, buckets or options"
                )

    def _connect(self, name: str, plan: Plan, marks: Sequence[int] = ()) -> Lanes:
        connect = partial(Lanes, store=dist.PrefixStore(name, self._store), tos=[*map(tos_of, marks)])
        connect = partial(connect, channels=algorithm_of(plan.algorithm).channels)
        with _batch_threads():
            return connect(plan.lanes, self.rank, address=self._address, seed=0, rails=plan.rails, timeout=_TIMEOUT)

    def _start(self, plan: Plan, layers: Layers, lanes: Lanes) -> None:
        self.follow(plan, layers, lanes, plan.program(self.rank, warmup=sys.maxsize, iterations=1))
        self.executor.start(time.monotonic())

    def _trace(self, tracer: Tracer) -> None:
        """End a traced backward pass. After the last one, agree on the plan and change over to it."""
        choice, sample, passes = self._policy.scheduler, None, self.executor.iteration
        kind, seen = scheduler_of(choice), tracer.end_backward()
        # Only a whole step shows whether the script clips.
        last = passes >= (_MOST_TRACED if kind.clips and not self.steps else TRACED_STEPS)
        if last and kind.needs_statistics(settings_of(choice)):
            sample = sample_gradient([*self.parameters.values()], float(self.loss))  # `.grad` is still this rank's
        self.pending.watching = kind.clips and not last
        self.pending.after_backward()
        self.pending.settle_all()
        if not last:
            return
        self._tracer = None
        tracer.close()
        self.backward.close()
        plan, layers = self._agree(tracer.layers([seen]) if self.rank == 0 else None, sample)
        marks = plan.marks(make_queue(self._policy.queue).hint, LEVELS) if sys.platform == "linux" else ()
        older = open_sockets()
        self._start(plan, layers, self._connect("planned", plan, marks))
        self._sockets = open_sockets() - older
        self.pending.watching, self.pending.batching = bool(plan.clip), True

    def _agree(self, traced: TracedLayers | None, sample: torch.Tensor | None) -> tuple[Plan, Layers]:
        """All ranks measure what the scheduler needs to know. The first, which passes what it traced, plans."""
        costs, curves = self._measure_network()
        noise = None if sample is None else self._measure_noise(sample)
        bucket_s = measure_bucket_s(self._group) if self._rule == AUTO else 0.0
        if traced:

            def simulator(rule: str) -> Simulator:
                scenario = self._scenario(traced, rule, costs, noise)
                own = Simulator(scenario, {0: curves} if curves else None, bucket_s=bucket_s)
                rehearse_plugins(own)
                return own

            try:
                if self._rule == AUTO:
                    plan = fastest_plan(simulator, self._policy, len(traced.layers), bucket_s)
                else:
                    plan = simulator(self._rule).plans_of(self._policy)[0]
                agreed = _Agreement(plan=plan, layers=traced.parameters)
            except InputError as error:
                agreed = _Agreement(refusal=str(error))
            self._store.set("plan", agreed.model_dump_json())
        agreed = _Agreement.model_validate_json(self._store.get("plan"))
        if agreed.plan is None:
            raise InputError(agreed.refusal)
        for text in agreed.plan.cautions:
            self._caution(text)
        return agreed.plan, agreed.layers

    def _measure_network(self) -> tuple[Costs | None, tuple[CostCurve, ...]]:
        """What all-reduces cost, measured as closely as the scheduler needs."""
        size = sum(parameter.nbytes for parameter in self.parameters.values())
        if not (links := links_to_probe(self._policy.scheduler)):
            needed = scheduler_of(self._policy.scheduler).knows or self._rule == AUTO
            return measure_costs(self._group, size) if needed else None, ()
        probe = Probe.of(self._workers, probe_sizes(size), range(links))
        self._probing = self._connect("probe", probe)  # kept, since a peer may still be using them
        curves = measure_curves(probe, self.rank, self._probing)
        points = list(zip(curves[0].bytes, curves[0].alone_s, strict=True))
        return fit("all-reduce", self._workers, points, "probes"), curves

    def _measure_noise(self, sample: torch.Tensor) -> GradientStatistics | None:
        samples = [torch.empty_like(sample) for _ in range(self._workers)]
        self._group.allgather([samples], [sample]).wait()
        found = gradient_statistics(samples, self.optimizers[0]) if self.optimizers else None
        if found is None:
            self._caution(
                f"{self._policy.scheduler.name} plans without its convergence guard, which needs a positive loss "
                "and finite gradients: call model.report_loss(loss) before loss.backward()."
            )
        return found

    def _scenario(
        self, traced: TracedLayers, rule: str, costs: Costs | None, noise: GradientStatistics | None
    ) -> Scenario:
        """This job as the simulator needs it. The links only give it a ring, and `costs` replace their speed."""
        hosts = tuple(f"h{number}" for number in range(self._workers))
        links = tuple(Link(a=host, b="s0", rate_bps=1e10) for host in hosts)
        # What `compare` learns by profiling. Compression takes the time that it takes.
        training = Training(
            model=ModelChoice(reference="model"),
            parameters=traced.parameters,
            has_unused=False,
            gpus=0,
            memory_bytes=0,
            value_bytes=exchanged_type(self.parameters.values()).itemsize,
            statistics=noise,
            compression=CompressionTime(fixed_s=0),
        )
        workload = Workload(name="model", source="traced", layers=traced.layers)
        ranks = tuple(Rank(host=host) for host in hosts)
        # The plan then exchanges the norms, and the script itself says what to clip them to.
        clip = 1.0 if self.pending.norm_asked and scheduler_of(self._policy.scheduler).clips else None
        job = Job(name="job", workload=workload, ranks=ranks, buckets=rule, training=training, clip=clip)
        return Scenario(
            name="wrap",
            jobs=(job,),
            topology=Topology(name="ring", hosts=hosts, switches=("s0",), links=links),
            tcp=Tcp(congestion_control="reno", backlog_bytes=2**20),
            policies=(self._policy,),
            run=RunSettings(iterations=1, warmup=1, repeats=1, seed=0),
            costs=costs,
        )

    def _warn(self, reason: str) -> None:
        self.last_barrier = reason
        self._caution(
            f"{reason}, so the step waits for the exchange. The training is correct, but the exchange "
            "no longer overlaps the next forward pass."
        )

    def _caution(self, text: str) -> None:
        if text not in self._warned and self.rank == 0:
            self._warned.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=3)

    def _drain(self) -> None:
        """Finish the last exchange at exit. The other ranks need it, and gloo must not call back afterwards."""
        failed = hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
        if not self.executor.drain(1 if failed else _PATIENCE_AT_EXIT_S) and self._sockets:
            for descriptor, connection in connections():
                if descriptor in self._sockets:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)  # so the rest fail now
            self.executor.drain(1, despite_failure=True)
        # A thread that has reported still needs the interpreter to let go of its callback, or the process aborts.
        time.sleep(_LAST_CALLBACK_S)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class _Agreement(Record):
    """What the first rank tells the others: the plan, or why there is none."""

    plan: Plan | None = None
    layers: tuple[tuple[str, ...], ...] = ()
    refusal: str = ""


def _tracing_plan(workers: int) -> Plan:
    """The plan for the traced steps, which sends the whole model as one bucket after the backward pass."""
    whole, everyone = Bucket(layers=1, bytes=1, forward_s=0, backward_s=0), tuple(range(workers))
    return Plan(scheduler=reference_to(Serial), roles=("worker",) * workers, buckets=(whole,), lanes=(everyone,))


@contextmanager
def _batch_threads() -> Iterator[None]:
    """Threads that are made within this do not preempt others.

    gloo's poll thread spins on a lock that the thread it has just preempted holds, which takes a busy core from the
    model for every bucket.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # as under gVisor
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
