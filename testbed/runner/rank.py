"""One rank's process, from its serialised plan to its report."""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from testbed import linux
from testbed.executors.buffers import Buffers
from testbed.executors.lanes import Lanes
from testbed.executors.replay import Replay
from testbed.runner.channel import Channel
from testbed.runner.trial import RankReport, Trial
from testbed.schedulers.program import data_parallel

HEARTBEAT_S = 0.5


def run(rank: int, folder: Path, namespace: str, interface: str, channel: Channel) -> None:
    linux.name_process(f"testbed-rank{rank}")
    linux.join_network(namespace)
    # gloo's poll thread spins on a lock that the thread it has just preempted holds. Batch threads do not
    # preempt on waking, which makes a small all-reduce three times faster and removes its outliers.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    replay: Replay | None = None

    def beat() -> None:
        with suppress(OSError):
            while True:
                channel.send("alive", progress=replay.progress if replay else 0)
                time.sleep(HEARTBEAT_S)

    threading.Thread(target=beat, daemon=True).start()
    trial = Trial.model_validate_json((folder / "trial.json").read_bytes())
    plan = trial.plan
    buffers = Buffers(plan, rank, trial.scaling.thin)
    store = dist.FileStore(str(folder / "store"), len(plan.roles))
    lanes = Lanes(plan.lanes, rank, store=store, interface=interface, seed=trial.seed)

    def pause() -> None:
        channel.send("paused")
        resuming.start()

    program = data_parallel(plan, rank, warmup=trial.warmup, iterations=trial.iterations)
    replay = Replay(program, plan.start(rank), lanes, buffers, slow=trial.scaling.slow, on_pause=pause)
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
        congestion_controls=_congestion_controls(),
        lane_order=lanes.order,
    )
    (folder / f"{rank}.json").write_text(report.model_dump_json())
    channel.send("reported")
    channel.receive()


def _private_bytes() -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))


def _congestion_controls() -> list[str]:
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(entry.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                    connection.getpeername()
                    name = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
                    found.add(name.split(b"\0")[0].decode())
    return sorted(found)
