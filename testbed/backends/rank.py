"""One rank's process in replay, from its plan to its report. `trainer` uses the same steps for real training."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from testbed.backends.member import EmulatedHost, Member, give_way
from testbed.backends.rendezvous import connect
from testbed.collectives import algorithm_of
from testbed.core import linux
from testbed.core.program import Step
from testbed.queues.base import tos_of
from testbed.runtime.buffers import Buffers
from testbed.runtime.lanes import Lanes, connections
from testbed.runtime.replay import Replay
from testbed.runtime.trial import RankReport


def run(member: Member, *, job: int, rank: int, namespace: str, address: str, **emulated: Any) -> None:
    """Replay as one rank of a job. Only an emulation gives the fields of an `EmulatedHost`."""
    enter(rank, namespace)
    host = EmulatedHost(**emulated)
    trial, channel = member.trial, member.channel
    plan = trial.jobs[job].plan
    buffers = Buffers(plan, rank, trial.scaling.thin)
    lanes = lanes_of(member, job, rank, store_of(member, job), address)

    def pause() -> None:
        channel.send("paused")
        resuming.start()

    program = program_of(member, job, rank, lambda: replay.timed_s)
    replay: Replay = Replay(
        program, plan.start(rank), lanes, buffers, slow=trial.scaling.slow, on_pause=pause, host=host.model
    )
    host.limit(each for _, each in connections())
    member.progress = lambda: replay.progress
    resuming = threading.Thread(target=lambda: replay.resume(resumes_at(member, job)), daemon=True)
    channel.send("ready")
    timeline = replay.run(channel.receive()["at"])
    channel.send("done")

    channel.receive()  # the others have finished too, so this work disturbs nobody
    report(
        member,
        tensor_bytes=buffers.bytes + lanes.pool.bytes,
        timeline=timeline,
        late_s=replay.late_s,
        updates_checked=buffers.checked,
        wrong_sums=buffers.wrong[:10],
        lane_order=lanes.order,
    )


def enter(rank: int, namespace: str) -> None:
    """Make this process a rank on the host that has this network namespace."""
    linux.name_process(f"testbed-rank{rank}")
    if namespace:  # on a real host there is none
        linux.join_network(namespace)
    # gloo's poll thread spins on a lock that the thread it has just preempted holds. Batch threads do not
    # preempt on waking, which makes a small all-reduce three times faster and removes its outliers.
    give_way(os.SCHED_BATCH)


def store_of(member: Member, job: int) -> dist.Store:
    if member.store_address:
        return connect(member.store_address)
    return dist.FileStore(str(member.folder / f"store{job}"), len(member.trial.jobs[job].plan.roles))


def lanes_of(member: Member, job: int, rank: int, store: dist.Store, address: str) -> Lanes:
    trial, own = member.trial, member.trial.jobs[job]
    return Lanes(
        own.plan.lanes,
        rank,
        store=store,
        address=address,
        seed=trial.seed,
        tos=[tos_of(level) for level in own.marks],
        rails=own.plan.rails,
        channels=algorithm_of(own.plan.algorithm).channels,
        thin=trial.scaling.thin,
    )


def program_of(member: Member, job: int, rank: int, timed_s: Callable[[], float]) -> Iterator[Step]:
    trial = member.trial

    def keep_going(iteration: int) -> bool:
        alone = len(trial.jobs) == 1 and not trial.span_s
        return not alone and _agree(member.folder, job, len(trial.jobs), iteration, timed_s() >= trial.span_s)

    own = trial.jobs[job]
    return own.plan.program(
        rank, warmup=trial.warmup, iterations=trial.iterations, pace=own.pace, keep_going=keep_going
    )


def resumes_at(member: Member, job: int) -> float:
    """Wait until all ranks have paused, and return the time of the monotonic clock at which this job goes on."""
    trial = member.trial
    return float(member.channel.receive()["at"]) + trial.jobs[job].late_s * trial.scaling.slow


def report(member: Member, *, tensor_bytes: int = 0, **fields: Any) -> None:
    """Send the rank's report. Its private memory is counted without the `tensor_bytes`."""
    private_bytes = _private_bytes() - tensor_bytes
    names = {each.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16) for _, each in connections()}
    used = sorted({name.split(b"\0")[0].decode() for name in names})
    member.report(RankReport(private_bytes=private_bytes, congestion_controls=used, **fields))


def _agree(folder: Path, job: int, jobs: int, iteration: int, long_enough: bool) -> bool:
    """Say whether to go on, as a job does until every job has been timed.

    The first of a job's ranks to ask decides for all of them.
    """
    (folder / f"timed{job}").touch()
    answer = folder / f"answer{job}-{iteration}"
    stop = long_enough and all((folder / f"timed{other}").exists() for other in range(jobs))
    with suppress(FileExistsError):
        answer.symlink_to("stop" if stop else "go")
    return answer.readlink().name == "go"


def _private_bytes() -> int:
    with suppress(FileNotFoundError):  # a kernel may be built without it
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))
    return 0
