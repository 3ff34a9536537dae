"""`testbed.wrap`: a policy's scheduler in an ordinary torchrun script.

The first steps have a barrier, while the model is traced. All ranks then measure what all-reduces cost, agree on a
plan, and follow it. `wrap` installs no queue, but it warns if the policy's is not on the interface of its lanes.
"""

import atexit
import hashlib
import itertools
import math
import os
import socket
import statistics
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from testbed.collectives import algorithm_of
from testbed.collectives.costs import fit
from testbed.core.errors import InputError
from testbed.core.record import Record
from testbed.queues import make_queue
from testbed.queues.base import LEVELS, tos_of
from testbed.runtime.buffers import Buffers
from testbed.runtime.lanes import Lanes, connections, interfaces
from testbed.runtime.rehearsal import rehearse_plugins
from testbed.runtime.replay import Replay
from testbed.runtime.training.parameters import Layers, check_model, exchanged_type, pack, unpack
from testbed.runtime.training.profiler import TracedLayers, Tracer, gradient_statistics, sample_gradient
from testbed.runtime.training.queue_check import QueueCheck, open_sockets
from testbed.runtime.training.replica import GradientExchange, ModuleBuffers, Replica
from testbed.scenario.policies import load_policy
from testbed.scenario.source import locate
from testbed.schedulers import links_to_probe, scheduler_of, settings_of
from testbed.schedulers.base import Plan, reference_to
from testbed.schedulers.baselines import Serial
from testbed.schedulers.buckets import Bucket, check_rule
from testbed.schedulers.driver import REMEMBERED_ITERATIONS
from testbed.schedulers.measuring import PASSES, Probe, ProbePlan, fit_curves
from testbed.schema.costs import CostCurve, Costs, probe_sizes
from testbed.schema.scenario import Job, Policy, Rank, RunSettings, Scenario, Tcp
from testbed.schema.topology import Link, Topology
from testbed.schema.workload import CompressionTime, GradientStatistics, ModelChoice, Training, Workload
from testbed.simulator.predict import Simulator

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

TRACED_STEPS = 2
"""The first steps have a barrier. The last of them gives the order and the times of the layers."""
_TIMEOUT = timedelta(minutes=30)
_PATIENCE_AT_EXIT_S = 60
_LAST_CALLBACK_S = 0.1
_SMALL_BYTES, _LARGE_BYTES = 1024, 2**23
_PROBES = 3
_wrapped = itertools.count()
_taken: set[nn.Parameter] = set()


def wrap(
    model: nn.Module,
    optimizer: AnyOptimizer,
    policy: str | os.PathLike[str] | None = None,
    *,
    buckets: str | int = "default",
    broadcast_buffers: bool = True,
    clip: float | None = None,
) -> tuple[Replica | DistributedDataParallel, AnyOptimizer]:
    """Use it in place of DistributedDataParallel, on every rank. Raises InputError for what it cannot support.

    `policy` is a preset or a file: by default that of `testbed exec`, or else net-fair. `clip` takes the place
    of `clip_grad_norm_` with that norm, so that app-split and net-split can clip without a barrier.
    """
    chosen = load_policy(locate("policy", os.fspath(policy or os.environ.get("TESTBED_POLICY") or "net-fair")))
    try:
        rule = check_rule(str(buckets))
    except ValueError as error:
        raise InputError(f"buckets: {error}") from None
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if clip is not None and (
        isinstance(clip, bool) or not isinstance(clip, int | float) or not 0 < clip < math.inf
    ):
        raise InputError(f"clip must be a norm above 0, such as 1.0, not {clip!r:.40}")
    stock_ddp = scheduler_of(chosen.scheduler).stock_ddp
    if stock_ddp and chosen.algorithm:
        raise InputError(
            f"the policy {chosen.name} has an all-reduce of its own, and DDP trains with gloo's own ring"
        )
    if not stock_ddp:
        check_model(model)
        if any(each in _taken for each in model.parameters()):
            raise InputError("this model has been wrapped before, and its gradients would be exchanged twice")
    if (links := links_to_probe(chosen.scheduler)) > 1:
        interfaces(links)
    older = open_sockets()
    _join()
    if clip and (stock_ddp or dist.get_world_size() == 1):
        optimizer.register_step_pre_hook(partial(_clip_before_step, model, clip))
    if stock_ddp:
        QueueCheck(chosen, older)
        options: dict[str, Any] = {} if broadcast_buffers else {"broadcast_buffers": False}  # newer releases warn
        return DistributedDataParallel(model, **options), optimizer
    if dist.get_world_size() == 1:
        return Replica(model, None), optimizer
    return Replica(model, _SelfPlanning(model, optimizer, chosen, rule, broadcast_buffers, clip)), optimizer


def _clip_before_step(model: nn.Module, norm: float, *_: object) -> None:
    clip_grad_norm_(model.parameters(), norm)


def _join() -> None:
    if dist.is_initialized():
        return
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"{missing[0]} is not set: start the script with torchrun or `testbed exec`, "
            "or call torch.distributed.init_process_group first"
        )
    dist.init_process_group("gloo")


class _SelfPlanning(GradientExchange):
    """Trains with a barrier while it traces the model, and from then on by the plan that the first rank makes."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        policy: Policy,
        rule: str,
        broadcast_buffers: bool,
        clip: float | None,
    ) -> None:
        super().__init__(model, optimizer, dist.get_rank())
        self._policy, self._rule, self._workers = policy, rule, dist.get_world_size()
        self._norm = clip
        self._clipped = False
        """Whether gradients have been clipped since the optimizer's last step."""
        if clip:
            optimizer.register_step_post_hook(lambda *_: setattr(self, "_clipped", False))
        self._warned: set[str] = set()
        self._sockets: set[int] = set()
        self._process = os.getpid()
        shared = dict(model.named_parameters()) | (dict(model.named_buffers()) if broadcast_buffers else {})
        self._store = dist.PrefixStore(f"testbed{next(_wrapped)}", dist.distributed_c10d._get_default_store())
        self._check_alike(shared, broadcast_buffers)
        _taken.update(self.parameters.values())
        older, plan = open_sockets(), _tracing_plan(self._workers, clip)
        lanes = self._connect("first", plan)
        self._queue_check = QueueCheck(policy, older)
        self._group = lanes.group(0)
        for tensor in shared.values():
            if tensor.numel():
                self._group.broadcast(values := pack([tensor]).clone(), 0).wait()
                unpack(values, [tensor])
        self._tracer: Tracer | None = Tracer(model)
        self._start(plan, [tuple(self.parameters)], lanes)
        atexit.register(self._drain)
        if not self.defer_steps():
            self._warn(f"{type(optimizer).__name__} is not known to treat each parameter on its own")
        if broadcast_buffers:
            self.buffers = ModuleBuffers(model, self._group)
            self.buffers.after_forward()  # they may change before the first pass too

    def before_forward(self) -> None:
        if self._tracer:
            self._tracer.begin_forward()

    def before_backward(self) -> set[int]:
        outdated = super().before_backward()
        if self._clipped and any(each.grad is not None and each.grad.any() for each in self.parameters.values()):
            raise InputError(
                "this backward pass would add to gradients that `clip` has already clipped, and only their sum "
                "should be. Run all micro-batches but the last within model.no_sync()."
            )
        self._clipped = False
        return outdated

    def after_backward(self) -> None:
        self._clipped = bool(self._norm)
        if self._tracer:
            self.pending.after_backward()
            self._trace(self._tracer)
            return
        super().after_backward()
        self._queue_check.after_step()
        if self.executor.iteration % REMEMBERED_ITERATIONS == 0:
            self.executor.forget()

    def before_step(self) -> None:
        """Warn if the script has made this step wait, though the plan has no barrier."""
        if self._tracer or self.executor.iteration < 2 or self.executor.has_barrier:
            return
        if self.pending.aliased:
            self._warn("a view, a state_dict or a reference shares a parameter's or a gradient's memory")
        elif not self.pending and self._clip:
            self._warn("unlike app-split and net-split, this policy needs all gradients in order to clip")
        elif not self.pending:
            self._warn("all gradients were read before the step, as global clipping does (but see wrap's `clip`)")

    def _check_alike(self, shared: Mapping[str, torch.Tensor], broadcast_buffers: bool) -> None:
        state = [(name, each.shape, each.dtype) for name, each in shared.items()]
        own = repr(
            (
                state,
                list(self.parameters),
                self._policy.scheduler,
                self._policy.algorithm,
                self._rule,
                broadcast_buffers,
                self._norm,
            )
        )
        self._store.set(f"model{self.rank}", digest := hashlib.sha256(own.encode()).hexdigest())
        for rank in range(self._workers):
            if self._store.get(f"model{rank}").decode() != digest:
                raise InputError(f"ranks {rank} and {self.rank} have different models, policies, buckets or clips")

    def _connect(self, name: str, plan: Plan, marks: Sequence[int] = ()) -> Lanes:
        connect = partial(Lanes, store=dist.PrefixStore(name, self._store), tos=[*map(tos_of, marks)])
        connect = partial(connect, channels=algorithm_of(plan.algorithm).channels)
        with _batch_threads():
            return connect(plan.lanes, self.rank, address=None, seed=0, rails=plan.rails, timeout=_TIMEOUT)

    def _start(self, plan: Plan, layers: Layers, lanes: Lanes) -> None:
        self.follow(plan, layers, lanes, plan.program(self.rank, warmup=sys.maxsize, iterations=1))
        self.executor.start(time.monotonic())

    def _trace(self, tracer: Tracer) -> None:
        """End a traced backward pass. After the last one, agree on the plan and change over to it."""
        seen, last = tracer.end_backward(), self.executor.iteration >= TRACED_STEPS
        choice, sample = self._policy.scheduler, None
        if last and scheduler_of(choice).needs_statistics(settings_of(choice)):
            with torch._C.DisableTorchFunctionSubclass():  # past the guards, `.grad` is still this rank's own
                sample = sample_gradient([*self.parameters.values()], float(self.loss))
        self.pending.settle_all()
        self._clip_at_barrier()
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

    def _agree(self, traced: TracedLayers | None, sample: torch.Tensor | None) -> tuple[Plan, Layers]:
        """All ranks measure what the scheduler needs to know. The first, which passes what it traced, plans."""
        costs, curves = self._measure_network()
        noise = None if sample is None else self._measure_noise(sample)
        if traced:
            try:
                simulator = Simulator(self._scenario(traced, costs, noise), {0: curves} if curves else None)
                rehearse_plugins(simulator)
                agreed = _Agreement(plan=simulator.plans_of(self._policy)[0], layers=traced.parameters)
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
            return _measure_costs(self._group, size) if scheduler_of(self._policy.scheduler).knows else None, ()
        probe = Probe.of(self._workers, probe_sizes(size), range(links))
        self._probing = self._connect("probe", probe)  # kept, since a peer may still be using them
        curves = _measure_curves(probe, self.rank, self._probing)
        points = list(zip(curves[0].bytes, curves[0].alone_s, strict=True))
        return fit("all-reduce", self._workers, points, "probes"), curves

    def _measure_noise(self, sample: torch.Tensor) -> GradientStatistics | None:
        samples = [torch.empty_like(sample) for _ in range(self._workers)]
        self._group.allgather([samples], [sample]).wait()
        if (found := gradient_statistics(samples, self.optimizer)) is None:
            self._caution(
                f"{self._policy.scheduler.name} plans without its convergence guard, which needs a positive loss "
                "and finite gradients: call model.report_loss(loss) before loss.backward()."
            )
        return found

    def _scenario(self, traced: TracedLayers, costs: Costs | None, noise: GradientStatistics | None) -> Scenario:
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
        job = Job(
            name="job", workload=workload, ranks=ranks, buckets=self._rule, training=training, clip=self._norm
        )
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
        if os.getpid() != self._process:
            return
        if not self.executor.drain(1 if hasattr(sys, "last_value") else _PATIENCE_AT_EXIT_S) and self._sockets:
            for descriptor, connection in connections():
                if descriptor in self._sockets:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)  # so the rest fail now
            self.executor.drain(1, despite_failure=True)
        # A thread that has reported still needs the interpreter to let go of its callback, or the process aborts.
        time.sleep(_LAST_CALLBACK_S)


class _Agreement(Record):
    """What the first rank tells the others: the plan, or why there is none."""

    plan: Plan | None = None
    layers: tuple[tuple[str, ...], ...] = ()
    refusal: str = ""


def _tracing_plan(workers: int, clip: float | None) -> Plan:
    """The plan for the traced steps, which sends the whole model as one bucket after the backward pass."""
    whole, everyone = Bucket(layers=1, bytes=1, forward_s=0, backward_s=0), tuple(range(workers))
    return Plan(
        scheduler=reference_to(Serial), roles=("worker",) * workers, buckets=(whole,), lanes=(everyone,), clip=clip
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


@contextmanager
def _batch_threads() -> Iterator[None]:
    """Threads that are made within this do not preempt others.

    gloo's poll thread spins on a lock that the thread it has just preempted holds, which takes a busy core from the
    model for every bucket.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
