"""`testbed.wrap`: a policy's scheduler in an ordinary torchrun script.

The first steps have a barrier, while the model is traced. All ranks then agree on a plan, and follow it.
`wrap` installs no queue, but it warns if the policy's is not on the interface that its lanes use.
"""

import atexit
import hashlib
import itertools
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from testbed.core.errors import InputError
from testbed.queues import make_queue
from testbed.queues.base import LEVELS, tos_of
from testbed.queues.fifo import Fifo
from testbed.runtime.lanes import Lanes, connections, interfaces
from testbed.runtime.training.exchange import Checkpoints, GradientExchange
from testbed.runtime.training.parameters import check_model, pack, trainable, unpack
from testbed.runtime.training.planning import JointPlanner
from testbed.runtime.training.replica import ModuleBuffers, Replica
from testbed.runtime.training.tracer import Tracer
from testbed.runtime.training.updates import can_defer, defer_steps
from testbed.scenario.policies import load_policy
from testbed.scenario.presets import locate
from testbed.schedulers import links_to_probe, scheduler_of
from testbed.schedulers.base import Plan, reference_to
from testbed.schedulers.baselines import Serial
from testbed.schedulers.buckets import Bucket, check_rule
from testbed.schedulers.driver import REMEMBERED_ITERATIONS
from testbed.schema.scenario import Policy

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

TRACED_STEPS = 2
"""The first steps have a barrier. The last of them gives the order and the times of the layers."""
_TIMEOUT = timedelta(minutes=30)
_PATIENCE_AT_EXIT_S = 60
_LAST_CALLBACK_S = 0.1
# A queue that watches flows looks like a FIFO until it has seen them.
_LEARNING_S = 0.5
_CHANCES = 3
_wrapped = itertools.count()
_taken: set[nn.Parameter] = set()


def wrap(
    model: nn.Module,
    optimizer: AnyOptimizer,
    policy: str | os.PathLike[str] | None = None,
    *,
    buckets: str | int = "default",
    broadcast_buffers: bool = True,
) -> tuple[Replica | DistributedDataParallel, AnyOptimizer]:
    """Use it in place of DistributedDataParallel, on every rank. Raises InputError for what it cannot support.

    `policy` is a preset or a file: by default that of `testbed exec`, or else net-fair.
    """
    chosen = load_policy(locate("policy", os.fspath(policy or os.environ.get("TESTBED_POLICY") or "net-fair")))
    try:
        rule = check_rule(str(buckets))
    except ValueError as error:
        raise InputError(f"buckets: {error}") from None
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    stock_ddp = scheduler_of(chosen.scheduler).stock_ddp
    if not stock_ddp:
        check_model(model)
        if any(each in _taken for each in model.parameters()):
            raise InputError("this model has been wrapped before, and its gradients would be exchanged twice")
    if (links := links_to_probe(chosen.scheduler)) > 1:
        interfaces(links)
    older = _open_sockets()
    _join()
    if stock_ddp:
        QueueCheck(chosen, older)
        options: dict[str, Any] = {} if broadcast_buffers else {"broadcast_buffers": False}  # newer releases warn
        return DistributedDataParallel(model, **options), optimizer
    if dist.get_world_size() == 1:
        return Replica(model, None), optimizer
    return _Rank(model, optimizer, chosen, rule, broadcast_buffers).wrap(), optimizer


def _join() -> None:
    if dist.is_initialized():
        return
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"{missing[0]} is not set: start the script with torchrun or `testbed exec`, "
            "or call torch.distributed.init_process_group first"
        )
    dist.init_process_group("gloo")


class _Rank:
    """Trains with a barrier while it traces the model, and from then on by the plan that the first rank makes."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, policy: Policy, rule: str, broadcast_buffers: bool
    ) -> None:
        self._model, self._optimizer, self._policy, self._rule = model, optimizer, policy, rule
        self._rank, self._workers = dist.get_rank(), dist.get_world_size()
        self._parameters = trainable(model)
        self._broadcast_buffers = broadcast_buffers
        shared = dict(model.named_parameters()) | (dict(model.named_buffers()) if broadcast_buffers else {})
        self._store = dist.PrefixStore(f"testbed{next(_wrapped)}", dist.distributed_c10d._get_default_store())
        self._check_alike(shared)
        _taken.update(self._parameters.values())
        older, plan = _open_sockets(), _tracing_plan(self._workers)
        lanes = self._connect("first", plan)
        self._queue_check = QueueCheck(policy, older)
        self._group = lanes.group(0)
        for tensor in shared.values():
            if tensor.numel():
                self._group.broadcast(values := pack([tensor]).clone(), 0).wait()
                unpack(values, [tensor])
        self._planner = JointPlanner(
            policy, rule, self._parameters, optimizer, self._group, self._store, self._connect, self._caution
        )
        self._warned: set[str] = set()
        self._sockets: set[int] = set()
        self._process = os.getpid()
        self._tracer: Tracer | None = Tracer(model)
        self._start(plan, [tuple(self._parameters)], lanes, self._trace)
        atexit.register(self._drain)

    def wrap(self) -> Replica:
        if can_defer(optimizer := self._optimizer):
            defer_steps(optimizer, lambda: self._exchange.pending, self._before_step)
        else:
            self._warn(f"{type(optimizer).__name__} is not known to treat each parameter on its own")
        buffers = ModuleBuffers(self._model, self._group) if self._broadcast_buffers else None
        if buffers:
            buffers.after_forward()  # they may change before the first pass too
        return Replica(
            self._model,
            lambda: self._exchange,
            buffers,
            before_forward=self._before_forward,
            step=self._step,
            on_loss=self._planner.note_loss,
        )

    def _step(self) -> None:
        self._optimizer.step()
        self._model.zero_grad()

    def _check_alike(self, shared: Mapping[str, torch.Tensor]) -> None:
        state = [(name, each.shape, each.dtype) for name, each in shared.items()]
        own = repr((state, list(self._parameters), self._policy.scheduler, self._rule, self._broadcast_buffers))
        self._store.set(f"model{self._rank}", digest := hashlib.sha256(own.encode()).hexdigest())
        for rank in range(self._workers):
            if self._store.get(f"model{rank}").decode() != digest:
                raise InputError(f"ranks {rank} and {self._rank} have different models, policies or buckets")

    def _connect(self, name: str, plan: Plan, marks: Sequence[int] = ()) -> Lanes:
        store, tos = dist.PrefixStore(name, self._store), [tos_of(level) for level in marks]
        with _batch_threads():
            return Lanes(
                plan.lanes,
                self._rank,
                store=store,
                address=None,
                seed=0,
                tos=tos,
                rails=plan.rails,
                timeout=_TIMEOUT,
            )

    def _start(self, plan: Plan, names: Sequence[Sequence[str]], lanes: Lanes, after: Callable[[], None]) -> None:
        layers = [[self._parameters[name] for name in layer] for layer in names]
        program = plan.program(self._rank, warmup=sys.maxsize, iterations=1)
        self._exchange = GradientExchange(
            plan,
            self._rank,
            layers,
            lanes,
            program,
            checkpoints=Checkpoints(self._model, self._optimizer),
            after_backward=after,
        )
        self._exchange.executor.start(time.monotonic())

    def _before_forward(self) -> None:
        if self._tracer:
            self._tracer.begin_forward()

    def _trace(self) -> None:
        """End a traced backward pass. After the last one, agree on the plan and change over to it."""
        assert self._tracer is not None
        seen = self._tracer.end_backward()
        last = self._exchange.executor.iteration >= TRACED_STEPS
        if last:
            self._planner.sample()
        self._exchange.pending.settle_all()
        if not last:
            return
        tracer, self._tracer = self._tracer, None
        tracer.close()
        self._exchange.backward.close()
        plan, names = self._planner.agree(tracer.layers([seen]) if self._rank == 0 else None)
        marks = plan.marks(make_queue(self._policy.queue).hint, LEVELS) if sys.platform == "linux" else ()
        origin = self._exchange.backward.origin
        older = _open_sockets()
        self._start(plan, names, self._connect("planned", plan, marks), self._tidy)
        self._sockets = _open_sockets() - older
        self._exchange.backward.origin = origin

    def _tidy(self) -> None:
        self._queue_check.after_step()
        if self._exchange.executor.iteration % REMEMBERED_ITERATIONS == 0:
            self._exchange.executor.forget()

    def _before_step(self) -> None:
        """Warn if the script has made this step wait, though the plan has no barrier."""
        executor, pending = self._exchange.executor, self._exchange.pending
        if self._tracer or executor.iteration < 2 or executor.has_barrier:
            return
        if pending.aliased:
            self._warn("a view, a state_dict or a reference shares a parameter's or a gradient's memory")
        elif not pending:
            self._warn("all gradients were read before the step, as global clipping does")

    def _warn(self, reason: str) -> None:
        self._caution(
            f"{reason}, so the step waits for the exchange. The training is correct, but the exchange "
            "no longer overlaps the next forward pass."
        )

    def _caution(self, text: str) -> None:
        if text not in self._warned and self._rank == 0:
            self._warned.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=3)

    def _drain(self) -> None:
        """Finish the last exchange at exit. The other ranks need it, and gloo must not call back afterwards."""
        if os.getpid() != self._process:
            return
        executor = self._exchange.executor
        if not executor.drain(1 if hasattr(sys, "last_value") else _PATIENCE_AT_EXIT_S) and self._sockets:
            for descriptor, connection in connections():
                if descriptor in self._sockets:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)  # so the rest fail now
            executor.drain(1, despite_failure=True)
        # A thread that has reported still needs the interpreter to let go of its callback, or the process aborts.
        time.sleep(_LAST_CALLBACK_S)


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
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _open_sockets() -> set[int]:
    return {descriptor for descriptor, _ in connections()} if sys.platform == "linux" else set()


class QueueCheck:
    """Warns if a policy's queue is not on the interface that its lanes use."""

    def __init__(self, policy: Policy, older_sockets: set[int]) -> None:
        """The lanes' sockets are those that are not among the older ones."""
        self._policy = policy
        self._queue = make_queue(policy.queue)
        self._chances, self._due = 0, 0.0
        if type(self._queue) is Fifo or self._queue.at == "switches":
            return
        if sys.platform != "linux":
            self._warn("this system has no tc")
            return
        from testbed.queues.tc import htb

        addresses = {connection.getsockname()[0] for _, connection in connections(older_sockets)}
        named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        self._interface = named or htb.interface_with(addresses)
        if not self._interface:
            self._warn("its interface is unknown (set GLOO_SOCKET_IFNAME)")
        elif not htb.is_on(self._queue, self._interface, learnt=False):
            self._warn(f"it is absent from the interface {self._interface}")
        elif self._queue.watches:
            self._chances = _CHANCES

    def after_step(self) -> None:
        if not self._chances or time.monotonic() < self._due:
            return
        from testbed.queues.tc import htb

        self._chances, self._due = self._chances - 1, time.monotonic() + _LEARNING_S
        if htb.is_on(self._queue, self._interface, learnt=True) and self._chances < _CHANCES - 1:
            self._chances = 0
        elif not self._chances:
            self._warn(f"it is absent from the interface {self._interface}, which has another")

    def _warn(self, problem: str) -> None:
        warnings.warn(
            f"the policy {self._policy.name} needs the queue {self._policy.queue.name!r}, and {problem}. "
            "testbed.wrap installs none. The training is correct, but its speed is not this policy's. "
            f"`testbed exec --policy {self._policy.name}` runs a script with the queue in place.",
            RuntimeWarning,
            stacklevel=2,
        )
