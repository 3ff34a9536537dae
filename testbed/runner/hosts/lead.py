"""What rank 0 does besides its own part: it plans, gives the orders, checks and stores."""

import time
from datetime import UTC, datetime

from testbed.backends.hosts.backend import Cluster
from testbed.backends.trial import Trial, TrialReport
from testbed.results.format import Calibration, Result
from testbed.results.hosts_format import HostsEvidence, RealHosts
from testbed.results.predicted import predict
from testbed.results.store import ResultFolder
from testbed.runner.calibrate import calibrate
from testbed.runner.clocks import Say
from testbed.runner.comparison import run_and_store
from testbed.runner.hosts.judge import Judge
from testbed.runner.scaling import IDEAL_MACHINE, Scaler
from testbed.runner.session import Session
from testbed.runner.trust import Doubt
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Policy, Scenario
from testbed.spec.units import format_duration


class _Session(Session):
    def __init__(self, scaler: Scaler, cluster: Cluster, calibration: Calibration, say: Say) -> None:
        super().__init__(scaler, cluster, calibration, say)
        self.judge = Judge(scaler.scenario, cluster.surveys, calibration)

    def _announce(self, runs: int, duration_s: float) -> None:
        duration = format_duration(max(1, round(duration_s)))
        self._say(f"Expected duration: {duration} for {runs} run{'s' * (runs != 1)}.")

    def _check(self, policy: Policy, trial: Trial, report: TrialReport) -> tuple[HostsEvidence, list[Doubt]]:
        return self.judge.check(policy, trial, report, self._scaler.load)


def lead(scenario: Scenario, cluster: Cluster, out: str | None, say: Say) -> Result:
    surveys = cluster.surveys
    scaler = Scaler(scenario, len(surveys) * min(each.free_memory_bytes for each in surveys))
    scaler.span_s = 0.0  # running on would need all ranks to agree, through files that they do not share
    scaler.check(Scaling(), IDEAL_MACHINE)
    prediction = predict(scenario)
    with ResultFolder(out, scenario.jobs[0].workload.name) as folder:
        began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
        say(f"Measuring what the network carries between these {len(surveys)} hosts.")
        calibration = calibrate(cluster, scenario)
        session = _Session(scaler, cluster, calibration, say)
        hosts = RealHosts(
            shaped=surveys[0].shaping,
            ranks=tuple(each.host for each in surveys),
            carried_bps=session.judge.carried_bps,
            limits=tuple(session.judge.limits()),
        )
        machine = surveys[0].host.machine
        return run_and_store(session, prediction, folder, say, began, started=started, machine=machine, hosts=hosts)
