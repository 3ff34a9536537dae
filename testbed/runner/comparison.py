"""Run every policy of a scenario, repeatedly and in shuffled order, and store what comes of it."""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from testbed.errors import InputError, MachineError, RunError
from testbed.model.predict import iteration_times_s
from testbed.results.format import Calibration, JobRun, Prediction, Result, Run, Status
from testbed.results.measured import summarise
from testbed.results.predicted import predict
from testbed.results.store import ResultFolder
from testbed.runner import trust
from testbed.runner.calibrate import calibrate
from testbed.runner.lab import Lab
from testbed.runner.lock import machine_lock
from testbed.runner.machine import describe_machine, free_memory_bytes
from testbed.runner.scaling import IDEAL_MACHINE, Scaler
from testbed.runner.trial import Trial
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Policy, Scenario
from testbed.spec.units import format_duration, format_rate

MAX_RESCALINGS = 2

Say = Callable[[str], None]


def compare(scenario: Scenario, out: str | os.PathLike[str] | None, say: Say) -> Result:
    if sys.platform != "linux":
        raise MachineError("the emulation needs Linux. `testbed predict` works anywhere.")
    if any(link.delay_s for link in scenario.topology.links):
        raise InputError("links with a delay cannot be emulated: drop the delay, or use `testbed predict`")
    scaler = Scaler(scenario, free_memory_bytes())
    scaler.check(scaler.choose(IDEAL_MACHINE), IDEAL_MACHINE)
    prediction = predict(scenario)
    with ResultFolder(out, scenario.jobs[0].workload.name) as folder, machine_lock(say):
        began = time.monotonic()
        say("Building the network and calibrating this machine.")
        with Lab(say) as lab:
            lab.build(scenario.topology)
            comparison = _Comparison(prediction, scaler, lab, calibrate(lab, scenario), folder, say, began)
            return comparison.run()


class _Comparison:
    def __init__(
        self,
        prediction: Prediction,
        scaler: Scaler,
        lab: Lab,
        calibration: Calibration,
        folder: ResultFolder,
        say: Say,
        began: float,
    ) -> None:
        self._prediction = prediction
        self._scenario = prediction.scenario
        self._scaler = scaler
        self._lab = lab
        self._calibration = calibration
        self._folder = folder
        self._say = say
        self._began = began
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._machine = describe_machine()
        self._random = random.Random(self._scenario.run.seed)
        self._scaling = scaler.choose(calibration)
        scaler.check(self._scaling, calibration)
        self._runs: list[Run] = []
        self._discarded: list[Run] = []
        self._tcp: dict[str, dict[str, str]] = {}
        self._setup_s = time.monotonic() - began

    def run(self) -> Result:
        try:
            for rescalings in range(MAX_RESCALINGS + 1):
                more = self._more_scaling() if rescalings < MAX_RESCALINGS else None
                if self._run_all(may_rescale=more is not None) or more is None:
                    break
                # All policies share one scaling, so those that have run must run again.
                self._say("Starting again with more scaling.")
                self._discarded += self._runs
                self._runs, self._scaling = [], more
        except RunError as error:
            if self._runs or self._discarded:
                error.result = self._save("failed", str(error))
            raise
        except KeyboardInterrupt:
            if self._runs or self._discarded:
                self._save("interrupted")
                self._say(f"The runs that finished are kept in {self._folder.path}")
            raise
        return self._save("complete")

    def _more_scaling(self) -> Scaling | None:
        more = self._scaler.more(self._scaling)
        try:
            if more:
                self._scaler.check(more, self._calibration)
        except InputError:
            return None
        return more

    def _run_all(self, *, may_rescale: bool) -> bool:
        """False if it stopped at a run that needs more scaling."""
        policies, repeats = self._scenario.policies, self._scenario.run.repeats
        order = [
            (repeat, policy)
            for repeat in range(1, repeats + 1)
            for policy in self._random.sample(policies, len(policies))
        ]
        costs_s = [self._scaler.run_s(policy.name, self._scaling, self._calibration) for _, policy in order]
        self._announce(len(order), sum(costs_s))
        width = max(len(policy.name) for policy in policies)
        worth_retrying = True
        for done, (repeat, policy) in enumerate(order, 1):
            run, causes = self._run_once(policy, repeat)
            if causes == {"load"} and worth_retrying:
                self._say(f"{policy.name}: {run.doubts[0]}. Trying once more.")
                self._discarded.append(run)
                run, causes = self._run_once(policy, repeat)
                worth_retrying = not causes
            self._runs.append(run)
            self._save("unfinished")
            median_ms = statistics.median(run.jobs[0].iterations_ms)
            left = f"  {format_duration(round(sum(costs_s[done:])))} left" if done < len(order) else ""
            self._say(
                f"[{done:{len(str(len(order)))}}/{len(order)}] {policy.name:{width}} {median_ms:9.1f} ms{left}"
                + (f"  untrusted: {run.doubts[0]}" if run.doubts else "")
            )
            if may_rescale and causes - {"fault"}:
                return False
        return True

    def _announce(self, runs: int, duration_s: float) -> None:
        fixed = [self._scenario.run.slow is not None, self._scenario.run.thin is not None]
        how = "as given" if all(fixed) else "partly automatic" if any(fixed) else "automatic"
        rate = format_rate(self._scaling.rate_bps(self._scenario.topology.links[0].rate_bps))
        self._say(
            f"Scaling ({how}): {self._scaling}, so the links really run at {rate}. "
            f"Expected duration: {format_duration(round(duration_s))} for {runs} run{'s' * (runs != 1)}."
        )

    def _run_once(self, policy: Policy, repeat: int) -> tuple[Run, set[str]]:
        scenario, job = self._scenario, self._scenario.jobs[0]
        plan = self._scaler.forecasts[policy.name].plan
        trial = Trial(
            plan=plan,
            hosts=tuple(rank.host for rank in job.ranks),
            queue=policy.queue,
            tcp=scenario.tcp,
            scaling=self._scaling,
            warmup=scenario.run.warmup,
            iterations=scenario.run.iterations,
            seed=self._random.randrange(2**31),
            stall_s=self._stall_s(policy),
        )
        try:
            report = self._lab.run(trial)
        except RunError as error:
            raise RunError(f"{policy.name}, repeat {repeat}: {error}") from None
        evidence, doubts = trust.check(scenario, trial, report, self._calibration)
        timelines = [rank.timeline for rank in report.ranks]
        worker = timelines[plan.workers[0]]
        first_s, last_s = worker.marks_s[0], worker.marks_s[-1]
        position = len(self._runs) + len(self._discarded) + 1
        times_s = iteration_times_s([timelines[rank] for rank in plan.workers])
        job_run = JobRun(
            name=job.name,
            iterations_ms=tuple(1000 * seconds for seconds in times_s),
            updates_per_s=sum(first_s < at_s <= last_s for at_s in worker.updates_s) / (last_s - first_s),
            timelines=tuple(self._folder.save_timelines(position, policy.name, repeat, timelines)),
        )
        self._tcp = report.tcp
        for host, rank in zip(trial.hosts, report.ranks, strict=True):
            self._tcp[host]["congestion_control"] = " ".join(rank.congestion_controls)
        run = Run(
            policy=policy.name,
            repeat=repeat,
            position=position,
            scaling=self._scaling,
            jobs=(job_run,),
            doubts=tuple(doubt.text for doubt in doubts),
            evidence=evidence,
            lane_order=tuple(report.ranks[0].lane_order),
            queues={name: port.final for name, port in report.ports.items()},
        )
        return run, {doubt.cause for doubt in doubts}

    def _stall_s(self, policy: Policy) -> float:
        """No step takes longer than an iteration. The rest is for connecting lanes, and for a busy machine."""
        plan = self._scaler.forecasts[policy.name].plan
        connecting_s = 0.002 * len(plan.lanes) * len(plan.roles) ** 2
        return 10 + connecting_s + 4 * self._scaler.iteration_s(policy.name, self._scaling, self._calibration)

    def _save(self, status: Status, error: str | None = None) -> Result:
        speedup_over, policies, verdict = summarise(self._prediction, self._runs)
        result = Result(
            status=status,
            error=error,
            started=self._started,
            folder=str(self._folder.path),
            workload=self._prediction.workload,
            closed_forms=self._prediction.closed_forms,
            speedup_over=speedup_over,
            policies=policies,
            verdict=verdict,
            scaling=self._scaling,
            discarded=tuple(self._discarded),
            tcp=self._tcp,
            calibration=self._calibration,
            machine=self._machine,
            setup_s=self._setup_s,
            wall_s=time.monotonic() - self._began,
            scenario=self._scenario,
        )
        self._folder.save(result)
        return result
