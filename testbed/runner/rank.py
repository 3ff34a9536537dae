"""One rank's process, from its serialised plan to its report."""

import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from testbed import linux
from testbed.executors.buffers import Buffers
from testbed.executors.lanes import Lanes, connections
from testbed.executors.replay import Replay
from testbed.queues.base import tos_of
from testbed.runner.member import Member
from testbed.runner.trial import RankReport
from testbed.schedulers.program import data_parallel


def run(member: Member, *, job: int, rank: int, namespace: str, address: str) -> None:
    linux.name_process(f"testbed-rank{rank}")
    linux.join_network(namespace)
    # gloo's poll thread spins on a lock that the thread it has just preempted holds. Batch threads do not
    # preempt on waking, which makes a small all-reduce three times faster and removes its outliers.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    trial, channel = member.trial, member.channel
    plan = trial.jobs[job].plan
    buffers = Buffers(plan, rank, trial.scaling.thin)
    store = dist.FileStore(str(member.folder / f"store{job}"), len(plan.roles))
    tos = [tos_of(level) for level in trial.jobs[job].marks]
    lanes = Lanes(plan.lanes, rank, store=store, address=address, seed=trial.seed, tos=tos)

    def pause() -> None:
        channel.send("paused")
        resuming.start()

    def keep_going(iteration: int) -> bool:
        alone = len(trial.jobs) == 1 and not trial.span_s
        return not alone and _agree(member.folder, job, len(trial.jobs), iteration, replay.timed_s >= trial.span_s)

    program = data_parallel(plan, rank, warmup=trial.warmup, iterations=trial.iterations, keep_going=keep_going)
    replay: Replay = Replay(program, plan.start(rank), lanes, buffers, slow=trial.scaling.slow, on_pause=pause)
    member.progress = lambda: replay.progress
    resuming = threading.Thread(target=lambda: replay.resume(channel.receive()["at"]), daemon=True)
    channel.send("ready")
    timeline = replay.run(channel.receive()["at"])
    channel.send("done")

    channel.receive()  # the others have finished too, so this work disturbs nobody
    report = RankReport(
        private_bytes=_private_bytes() - buffers.bytes,
        timeline=timeline,
        late_s=replay.late_s,
        updates_checked=buffers.checked,
        wrong_sums=buffers.wrong[:10],
        congestion_controls=sorted({_congestion_control(connection) for _, connection in connections()}),
        lane_order=lanes.order,
    )
    member.report(report)


def _agree(folder: Path, job: int, jobs: int, iteration: int, long_enough: bool) -> bool:
    """Go on until every job has been timed. The first of a job's ranks to ask decides for all of them."""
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


def _congestion_control(connection: socket.socket) -> str:
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).split(b"\0")[0].decode()
