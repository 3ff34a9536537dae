"""One rank's process in real training, from its serialised plan to its report."""

import hashlib
import math
import os
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from testbed.backends import rank as ranks
from testbed.backends.member import Member, give_way, reserve_heap
from testbed.backends.store import get, put
from testbed.core import linux
from testbed.core.errors import InputError
from testbed.core.timeline import Timeline
from testbed.runtime.lanes import Lanes
from testbed.runtime.training import ddp
from testbed.runtime.training.exchange import Checkpoints, Exchange
from testbed.runtime.training.guard import device_for, trainable
from testbed.runtime.training.replica import ModuleBuffers, Replica, pack, unpack
from testbed.runtime.training.task import Evaluation, Task, users_code
from testbed.runtime.training.tracer import Clock, Stamp
from testbed.runtime.training.updates import can_defer, defer_steps
from testbed.runtime.trial import Owner, TrainingReport


def run(member: Member, *, job: int, rank: int, namespace: str, address: str, yielding: bool) -> None:
    """If `yielding`, compute runs only while nothing else wants its core. On a busy machine it would starve."""
    ranks.enter(rank, namespace)
    linux.keep_one_heap(for_any_size=True)
    if owner := member.trial.owner:
        _run_as(owner, member.folder)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # there is no route out, and profiling has filled the cache
    member.progress = lambda: int(4 * time.process_time())  # until there are steps to count
    training = member.trial.jobs[job].training
    assert training is not None
    reserve_heap(training.memory_bytes - psutil.Process().memory_info().rss)
    with users_code(training.model):
        trainer = _Trainer(member, job, rank, address, yielding)
        member.channel.send("ready")
        trainer.train(member.channel.receive()["at"])
    member.channel.send("done")
    member.channel.receive()  # the others have finished too, so this work disturbs nobody
    with users_code(training.model):
        trainer.evaluate()
    trainer.report()


class _Trainer:
    def __init__(self, member: Member, job: int, rank: int, address: str, yielding: bool) -> None:
        self._member = member
        self._yielding = yielding
        trial = member.trial
        plan, training = trial.jobs[job].plan, trial.jobs[job].training
        assert training is not None
        self._slow = trial.scaling.slow
        self._device = device_for(training.model.device, sum(len(each.hosts) for each in trial.jobs[:job]) + rank)
        self._clock, self._stamps = Clock(self._device), list[Stamp]()
        self._losses: list[torch.Tensor] = []
        self._task = task = Task(
            training.model, self._device, rank=rank, workers=len(plan.workers), seed=trial.training_seed
        )
        named = trainable(task.model)
        if set(named) != {name for layer in training.parameters for name in layer}:
            raise InputError("its model has other parameters than the one that was profiled")
        layers = [[named[name] for name in layer] for layer in training.parameters]
        store = ranks.store_of(member, job)
        program = ranks.program_of(member, job, rank, lambda: self._walker.now_s - self._walker.timeline.marks_s[0])
        walking: dict[str, Any] = {"slow": self._slow, "pause": self._pause, "after_compute": self._after_compute}
        self._onlooker, self._buffers, self._lane_order = None, None, [0]
        self._exchange: Exchange | None = None
        self._evaluation = Evaluation(task.model, task.accuracy) if task.accuracy and rank == 0 else None
        self._accuracies: list[tuple[int, float]] = []
        self._model: nn.Module
        if trial.jobs[job].plan.scheduler_class.stock_ddp:
            self._onlooker = ddp.DdpObserver(plan, rank, layers, program, **walking)
            self._walker = self._onlooker.walker
            self._model = ddp.distribute(
                task.model, store=store, address=address, rank=rank, workers=len(plan.workers),
                has_unused=training.has_unused,
            )  # fmt: skip
        else:
            _start_alike(task.model, member.folder / f"model{job}", store, rank, member.meeting_place is None)
            lanes = ranks.lanes_of(member, job, rank, store, address)
            checkpoints = Checkpoints(task.model, task.optimizer, task.schedule)
            self._exchange = exchange = Exchange(
                plan, rank, layers, lanes, program, checkpoints=checkpoints, **walking
            )
            if can_defer(task.optimizer):
                defer_steps(task.optimizer, lambda: exchange.pending, lambda: None)
            if list(task.model.buffers()):
                side = Lanes([plan.workers], rank, store=dist.PrefixStore("side", store), address=address, seed=0)
                self._buffers = ModuleBuffers(task.model, side.group(0))
            self._walker, self._lane_order = exchange.walker, lanes.order
            self._model = Replica(task.model, lambda: exchange, self._buffers)

    def train(self, origin: float) -> None:
        if self._yielding:
            # gloo's threads, made before this, then get a core at once, as a host's do beside a GPU. Waiting out
            # compute's time slices would slow a scheduler with many small transfers by a fifth.
            give_way(os.SCHED_IDLE)
        self._member.progress = lambda: self._walker.progress
        self._walker.start(origin)
        self._began, self._began_s = self._clock.stamp(), self._walker.now_s
        last_bucket = len(self._walker.buckets) - 1
        while True:
            if self._exchange:
                self._exchange.between_steps()
            loss = self._task.loss(self._model)
            if self._exchange:  # a bucket that this pass did not use
                self._exchange.pending.settle_all()
            if self._evaluation:
                self._evaluation.keep(len(self._losses))
            self._losses.append(loss.detach())
            if not self._walker.reach("backward", last_bucket):
                break
            loss.backward()  # type: ignore[no-untyped-call]
            if self._onlooker:
                self._onlooker.after_backward()
            self._task.update()
        if self._exchange:
            self._exchange.flush(self._task.update)

    def evaluate(self) -> None:
        if self._evaluation:
            self._evaluation.keep(len(self._losses) - 1, last=True)
            self._member.progress = lambda: len(self._accuracies)
            for judged in self._evaluation.judge():
                self._accuracies.append(judged)

    def report(self) -> None:
        model, timeline = self._task.model, self._on_device(self._walker.timeline)
        steps, buffer_bytes = len(self._losses), sum(buffer.nbytes for buffer in model.buffers())
        broadcast_bytes = steps * buffer_bytes
        if self._onlooker:  # DDP begins by broadcasting the whole model
            broadcast_bytes += buffer_bytes + sum(parameter.nbytes for parameter in model.parameters())
        forward_ends_s = {step.iteration: step.end_s for step in timeline.computes if step.phase == "forward"}
        training = TrainingReport(
            losses=[loss if math.isfinite(loss) else None for loss in map(float, self._losses)],
            losses_at_s=list(forward_ends_s.values()),
            digest=hashlib.sha256(pack(list(trainable(model).values())).numpy().data).hexdigest(),
            device=str(self._device),
            yielded=self._yielding,
            broadcasts=(steps + 3, broadcast_bytes),
            accuracies=self._accuracies,
        )
        ranks.report(
            self._member,
            timeline=timeline,
            late_s=self._walker.late_s,
            updates_checked=len(timeline.updates_s),
            lane_order=self._lane_order,
            training=training,
        )

    def _pause(self) -> None:
        self._member.channel.send("paused")
        time.sleep(max(0.0, self._member.channel.receive()["at"] - time.monotonic()))

    def _after_compute(self) -> None:
        if self._slow > 1:
            self._clock.catch_up()  # or a late GPU would not show
        elif self._device.type == "cuda":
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
        ends_s = list({step.iteration: step.end_s for step in computes if step.phase == "forward"}.values())
        marks_s = list(map(max, timeline.marks_s, ends_s[-len(timeline.marks_s) :]))
        return timeline.model_copy(update={"computes": computes, "marks_s": marks_s})


def _start_alike(model: nn.Module, file: Path, store: Any, rank: int, one_machine: bool) -> None:
    """Through a file, since a connection that carried the model would take a class in the queues."""
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.numel()]
    if rank == 0:
        torch.save(pack(tensors), file)
        put(store, "model", b"saved" if one_machine else file.read_bytes())
    else:
        saved = get(store, "model")
        if not one_machine:
            file.write_bytes(saved)
        unpack(torch.load(file), tensors)


def _run_as(owner: Owner, folder: Path) -> None:
    if int(Path("/proc/self/uid_map").read_text().split()[1]) != owner.user and owner.user != 0:
        os.chown(folder, owner.user, owner.group)
        linux.become(owner.user, owner.group, owner.groups)
        os.environ.update({name: value for name, value in owner.environment.items() if "_NUM_THREADS" not in name})
