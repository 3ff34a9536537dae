"""One rank's process in real training, from its serialised plan to its report.

The gradients are exchanged by the plan's own scheduler or by stock DDP. Either way an executor follows the model,
so both are paced and timed alike.
"""

import hashlib
import math
import os
import time
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from testbed.backends import rank as ranks
from testbed.backends.member import EmulatedHost, Member, give_way, reserve_heap
from testbed.backends.rendezvous import get, put
from testbed.core import linux
from testbed.core.actions import Transfer
from testbed.core.errors import InputError
from testbed.core.program import Step
from testbed.core.timeline import ComputeSpan, Timeline
from testbed.runtime.lanes import Gloo, Heard, Lanes, connections, gloo_options
from testbed.runtime.training.backward import BackwardHooks
from testbed.runtime.training.exchange import GradientExchange
from testbed.runtime.training.executor import Carrier, Pacing, TrainingExecutor
from testbed.runtime.training.module_buffers import ModuleBuffers
from testbed.runtime.training.parameters import TORCH_TYPES, exchanged_type, in_buckets, pack, trainable, unpack
from testbed.runtime.training.profiler import DeviceClock, Stamp
from testbed.runtime.training.replica import Replica
from testbed.runtime.training.staging import RUNTIMES
from testbed.runtime.training.task import Evaluation, Task, device_for, users_code
from testbed.runtime.trial import Owner, TrainingJob, TrainingReport
from testbed.schema.workload import Dtype

_BACKEND = "addressed_gloo"


def run(member: Member, *, job: int, rank: int, namespace: str, address: str, **emulated: Any) -> None:
    """Train as one rank of a job. Only an emulation gives the fields of an `EmulatedHost`."""
    ranks.enter(rank, namespace)
    linux.keep_one_heap(for_any_size=True)
    if owner := member.trial.owner:
        _run_as(owner, member.folder)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # there is no route out, and profiling has filled the cache
    member.progress = lambda: int(4 * time.process_time())  # until there are steps to count
    own = member.trial.jobs[job]
    assert isinstance(own, TrainingJob)
    training = own.training
    reserve_heap(training.memory_bytes - _resident_bytes())
    with users_code(training.model):
        kind = _DdpObserver if own.plan.scheduler_class.stock_ddp else _Scheduled
        trainer = kind(member, own, job, rank, address, EmulatedHost(**emulated))
        member.channel.send("ready")
        trainer.train(member.channel.receive()["at"])
    member.channel.send("done")
    member.channel.receive()  # the others have finished too, so this work disturbs nobody
    with users_code(training.model):
        trainer.evaluate()
    trainer.report()


class _Trainer:
    """The training loop and its report. A subclass joins the other ranks, and exchanges the gradients."""

    _model: Replica | DistributedDataParallel
    _executor: TrainingExecutor
    _lane_order: list[int]
    _initial_broadcast_bytes = 0

    def __init__(
        self, member: Member, own: TrainingJob, job: int, rank: int, address: str, host: EmulatedHost
    ) -> None:
        self._member, self._job, self._rank, self._yielding = member, job, rank, host.yielding
        trial, plan, training = member.trial, own.plan, own.training
        self._plan, self._training, self._slow, self._passes = plan, training, trial.scaling.slow, own.passes
        self._device = device_for(training.model.device, sum(len(each.hosts) for each in trial.jobs[:job]) + rank)
        self._clock, self._stamps = DeviceClock(self._device), list[Stamp]()
        self._losses: list[torch.Tensor] = []
        self._task = task = Task(training.model, self._device, rank=rank, workers=len(plan.workers), seed=own.seed)
        self._evaluation = Evaluation(task.model, task.accuracy) if task.accuracy and rank == 0 else None
        self._accuracies: list[tuple[int, float]] = []
        if set(trainable(task.model)) != {name for layer in training.parameters for name in layer}:
            raise InputError("its model has other parameters than the one that was profiled")
        store, program = ranks.store_of(member, job), ranks.program_of(member, job, rank, self._timed_s)
        self._join(store, address, program, Pacing(self._slow, self._pause, self._after_compute, host.model))
        host.limit(each for _, each in connections())

    def _join(self, store: dist.Store, address: str, program: Iterable[Step], pacing: Pacing) -> None:
        raise NotImplementedError

    def _forward(self) -> torch.Tensor:
        return self._task.loss(self._model)

    def _micro_batch(self, number: int) -> torch.Tensor:
        """The loss of one of a step's micro-batches. Only the last one's backward pass exchanges gradients."""
        with nullcontext() if number == self._passes - 1 else self._model.no_sync():
            return self._forward()

    def _backward(self, loss: torch.Tensor, number: int) -> None:
        loss.backward()  # type: ignore[no-untyped-call]

    def _update(self) -> None:
        self._task.update()

    def train(self, origin: float) -> None:
        """Begin at this time of the monotonic clock, and take steps until the program ends."""
        if self._yielding:
            # gloo's threads, made before this, then get a core at once, as a host's do beside a GPU. Waiting out
            # compute's time slices would slow a scheduler with many small transfers by a fifth.
            give_way(os.SCHED_IDLE)
        executor = self._executor
        self._member.progress = lambda: executor.progress
        executor.start(origin)
        self._began, self._began_s = self._clock.stamp(), executor.now_s
        while True:
            loss = self._micro_batch(0)
            if self._evaluation:
                self._evaluation.keep(len(self._losses))
            self._losses.append(loss.detach())
            if not executor.reach("backward", len(executor.buckets) - 1):
                break
            for number in range(self._passes):
                self._backward((self._micro_batch(number) if number else loss) / self._passes, number)
            self._update()

    def evaluate(self) -> None:
        if self._evaluation:
            self._evaluation.keep(len(self._losses) - 1, last=True)
            self._member.progress = lambda: len(self._accuracies)
            for judged in self._evaluation.judge():
                self._accuracies.append(judged)

    def report(self) -> None:
        model, timeline = self._task.model, self._on_device(self._executor.timeline)
        steps, buffer_bytes = len(self._losses), sum(buffer.nbytes for buffer in model.buffers())
        training = TrainingReport(
            losses=[loss if math.isfinite(loss) else None for loss in map(float, self._losses)],
            losses_at_s=_forward_ends_s(timeline.computes),
            digest=hashlib.sha256(pack(list(trainable(model).values())).numpy().data).hexdigest(),
            device=str(self._device),
            yielded=self._yielding,
            broadcasts=(steps + 3, steps * buffer_bytes + self._initial_broadcast_bytes),
            accuracies=self._accuracies,
        )
        ranks.report(
            self._member,
            timeline=timeline,
            late_s=self._executor.late_s,
            updates_checked=len(timeline.updates_s),
            lane_order=self._lane_order,
            training=training,
        )

    def _timed_s(self) -> float:
        return self._executor.now_s - self._executor.timeline.marks_s[0]

    def _pause(self) -> None:
        self._member.channel.send("paused")
        time.sleep(max(0.0, ranks.resumes_at(self._member, self._job) - time.monotonic()))

    def _after_compute(self) -> None:
        if self._slow > 1:
            self._clock.catch_up()  # or a late GPU would not show
        elif self._device.type in RUNTIMES:
            self._stamps.append(self._clock.stamp())

    def _on_device(self, timeline: Timeline) -> Timeline:
        """An unpaced GPU runs behind the thread that feeds it, so its own events give the times."""
        if not self._stamps:
            return timeline
        computes, free_s = [], 0.0
        for step, stamp in zip(timeline.computes, self._stamps, strict=True):
            start_s = max(step.start_s, free_s)
            free_s = max(step.end_s, self._began_s + self._clock.between_s(self._began, stamp))
            computes.append(step._replace(start_s=start_s, end_s=free_s))
        marks_s = list(map(max, timeline.marks_s, _forward_ends_s(computes)[-len(timeline.marks_s) :]))
        return timeline.model_copy(update={"computes": computes, "marks_s": marks_s})


class _Scheduled(_Trainer):
    """The plan's own scheduler exchanges the gradients, as under `wrap`."""

    def _join(self, store: dist.Store, address: str, program: Iterable[Step], pacing: Pacing) -> None:
        task, rank = self._task, self._rank
        self._start_alike(store)
        lanes = ranks.lanes_of(self._member, self._job, rank, store, address)
        self._exchange = exchange = GradientExchange(task.model, task.optimizer, rank, task.schedule)
        exchange.follow(self._plan, self._training.parameters, lanes, program, pacing)
        exchange.defer_steps()
        if list(task.model.buffers()):
            side = Lanes([self._plan.workers], rank, store=dist.PrefixStore("side", store), address=address, seed=0)
            exchange.buffers = ModuleBuffers(task.model, side.group(0))
        self._model, self._executor = Replica(task.model, exchange), exchange.executor
        self._lane_order = lanes.order

    def _start_alike(self, store: dist.Store) -> None:
        """Give all ranks the first one's model through a file. A connection would take a class in the queues."""
        model, file = self._task.model, self._member.folder / f"model{self._job}"
        tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.numel()]
        one_machine = self._member.store_address is None
        if self._rank == 0:
            torch.save(pack(tensors), file)
            put(store, "model", b"saved" if one_machine else file.read_bytes())
        else:
            saved = get(store, "model")
            if not one_machine:
                file.write_bytes(saved)
            unpack(torch.load(file), tensors)

    def train(self, origin: float) -> None:
        super().train(origin)
        self._exchange.flush()

    def _forward(self) -> torch.Tensor:
        self._exchange.between_steps()  # before the batch is drawn
        loss = super()._forward()
        self._exchange.pending.settle_all()  # the buckets that this pass did not use
        return loss


class _DdpObserver(_Trainer, Carrier):
    """DistributedDataParallel exchanges the gradients, and the executor only paces it and notes its timeline.

    DDP does not tell when its transfers end, so each is taken to last from its bucket's gradient to the barrier.
    """

    def _join(self, store: dist.Store, address: str, program: Iterable[Step], pacing: Pacing) -> None:
        model, plan = self._task.model, self._plan
        self._in_flight: list[Heard] = []
        self._executor, self._lane_order = TrainingExecutor(program, plan.start(self._rank), self, pacing), [0]
        self._initial_broadcast_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        # These hooks run just before DDP's own.
        buckets = in_buckets(plan, self._training.parameters, trainable(model))
        self._hooks = BackwardHooks(buckets, lambda bucket, _: self._executor.hand_over(bucket))

        def connect(own_store: Any, rank: int, size: int, _: object) -> Any:
            return Gloo(own_store, rank, size, gloo_options(address))

        # The process group is gloo's own. It has another name only because it must listen on the job's address.
        dist.Backend.register_backend(_BACKEND, connect, devices=["cpu", "cuda"])
        dist.init_process_group(_BACKEND, store=store, rank=self._rank, world_size=len(plan.workers))
        self._model = _in_type(model, plan.dtype, find_unused_parameters=self._training.has_unused)

    def send(self, transfer: Transfer, done: Heard) -> None:
        self._in_flight.append(done)

    def _backward(self, loss: torch.Tensor, number: int) -> None:
        self._hooks.exchanging = number == self._passes - 1
        super()._backward(loss, number)

    def _update(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)(None)
        if self._plan.clip:
            clip_grad_norm_(self._model.parameters(), self._plan.clip)
        super()._update()


def _in_type(model: torch.nn.Module, dtype: Dtype | None, **options: Any) -> DistributedDataParallel:
    """DDP, whose gradients travel in this type. Its buckets keep their usual sizes on the links."""
    own = exchanged_type(trainable(model).values())
    if (kind := TORCH_TYPES[dtype] if dtype else own) == own:
        return DistributedDataParallel(model, **options)

    def convert(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        sent = (bucket.buffer() / dist.get_world_size()).to(kind)
        summed: torch.futures.Future[Any] = dist.all_reduce(sent, async_op=True).get_future()
        return summed.then(lambda done: bucket.buffer().copy_(done.value()[0]))

    wrapped = DistributedDataParallel(model, bucket_cap_mb=25 * own.itemsize // kind.itemsize, **options)
    wrapped.register_comm_hook(None, convert)
    return wrapped


def _forward_ends_s(computes: Iterable[ComputeSpan]) -> list[float]:
    return list({step.iteration: step.end_s for step in computes if step.phase == "forward"}.values())


def _resident_bytes() -> int:
    """psutil is compiled, and scripts/test-gpu must run this module without it."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _run_as(owner: Owner, folder: Path) -> None:
    """Drop to the user who asked for the run, if the sandbox was started through sudo."""
    if int(Path("/proc/self/uid_map").read_text().split()[1]) != owner.user and owner.user != 0:
        os.chown(folder, owner.user, owner.group)
        linux.become(owner.user, owner.group, owner.groups)
        os.environ.update({name: value for name, value in owner.environment.items() if "_NUM_THREADS" not in name})
