"""Run trials on the emulated network. This is inside the sandbox."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from testbed.network import tcp
from testbed.network.build import build
from testbed.network.sandbox import SCRATCH
from testbed.queues import make_queue
from testbed.queues.attachment import Attachment, attached
from testbed.queues.tree import Shaper
from testbed.runner.cpu import CpuMeter
from testbed.runner.nursery import Nursery
from testbed.runner.trial import PortReport, RankReport, Trial, TrialReport
from testbed.runner.watchdog import Watchdog
from testbed.spec.topology import Topology

_DEEP_BYTES = 2**28
_START_S_PER_RANK = 0.001


class Stage:
    def __init__(self, topology: Topology, nursery: Nursery) -> None:
        self._topology = topology
        self._nursery = nursery
        self._network = build(topology)

    def run(self, trial: Trial) -> TrialReport:
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=SCRATCH)))
            (folder / "trial.json").write_text(trial.model_dump_json())
            settings = {host.name: tcp.configure(host, trial.tcp, trial.scaling) for host in self._network.hosts}
            queues = self._queues(trial)
            cleanup.enter_context(attached(queues.values()))
            ranks = cleanup.enter_context(Watchdog(self._nursery, trial.stall_s))
            for name in trial.hosts:
                host = self._network[name]
                ranks.spawn(folder, name, host.namespace, host.defaultIntf().name)

            def start() -> float:
                at = time.monotonic() + _START_S_PER_RANK * len(trial.hosts)
                ranks.tell("go", at=at)
                return at

            ranks.wait_for("ready")
            start()
            ranks.wait_for("paused")
            _wait_until(lambda: all(queue.settled for queue in queues.values()))
            settled = {name: queue.count() for name, queue in queues.items()}
            meter = CpuMeter()
            resumed_at = start()
            ranks.wait_for("done", meanwhile=meter.sample)
            timed_s, cpu = time.monotonic() - resumed_at, meter.finish()
            ranks.tell("report")
            ranks.wait_for("reported")

            ports = {}
            for name, queue in queues.items():
                final = queue.read()
                ports[name] = PortReport(
                    settled=settled[name],
                    final=final,
                    as_asked=queue.matches(final),
                    watcher_failure=queue.failure,
                )
            reports = [
                RankReport.model_validate_json((folder / f"{rank}.json").read_bytes())
                for rank in range(len(trial.hosts))
            ]
            return TrialReport(ranks=reports, ports=ports, tcp=settings, cpu=cpu, timed_s=timed_s)

    def _queues(self, trial: Trial) -> dict[str, Attachment]:
        queue, queues = make_queue(trial.queue), {}
        for port in self._topology.ports:
            buffer = port.link.buffer_bytes
            shaper = Shaper(
                rate_bps=trial.rate_bps or trial.scaling.rate_bps(port.link.rate_bps),
                buffer_bytes=_DEEP_BYTES if buffer is None else round(buffer / trial.scaling.thin),
            )
            namespace = self._network[port.node].namespace
            queues[port.name] = Attachment(queue, shaper, port.interface, namespace)
        return queues


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.005)
