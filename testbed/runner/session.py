"""Run every policy of a scenario, repeatedly and in shuffled order, and retry what is untrusted."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from testbed.backends.emulation.features import WITHOUT_LINUX
from testbed.backends.sandbox import Sandbox
from testbed.backends.trial import Owner, Trial, TrialJob, TrialReport
from testbed.errors import InputError, MachineError, RunError
from testbed.model.predict import Model
from testbed.queues import make_queue
from testbed.queues.base import LEVELS
from testbed.results.format import Calibration, Evidence, Run
from testbed.results.hosts_format import HostsEvidence
from testbed.results.measured import summary_ms
from testbed.results.store import ResultFolder
from testbed.runner import trust
from testbed.runner.calibrate import calibrate
from testbed.runner.capturing import run_captured
from testbed.runner.probing import jobs_to_probe, probe
from testbed.runner.record import SaveTimelines, record
from testbed.runner.scaling import Scaler
from testbed.schedulers.hints import lane_marks
from testbed.spec.curve import CostCurve
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Policy, Scenario
from testbed.spec.timeline import match_ends, trim_marks
from testbed.spec.units import format_duration, format_rate

MAX_RESCALINGS = 2
MAX_RETRIES_FOR_LOAD = 1
MAX_RETRIES_FOR_STEAL = 4

Say = Callable[[str], None]


def require_linux() -> None:
    if sys.platform != "linux":
        raise MachineError(f"the emulation needs Linux. {WITHOUT_LINUX}")


@contextmanager
def calibrated_lab(scenario: Scenario, say: Say) -> Iterator[tuple[Sandbox, Calibration]]:
    """Call it with the machine's lock."""
    say("Building the network and calibrating this machine.")
    with Sandbox(say) as lab:
        lab.build(scenario)
        yield lab, calibrate(lab, scenario)


class Session:
    def __init__(
        self, scaler: Scaler, lab: Sandbox, calibration: Calibration, say: Say, captures: ResultFolder | None = None
    ) -> None:
        self._captures = captures
        self._scenario = scaler.scenario
        self._scaler = scaler
        self._lab = lab
        self.calibration = calibration
        self._say = say
        self._random = random.Random(self._scenario.run.seed)
        self.scaling = scaler.choose(calibration)
        scaler.check(self.scaling, calibration)
        self.runs: list[Run] = []
        self.discarded: list[Run] = []
        self.tcp: dict[str, dict[str, str]] = {}
        self.probed: dict[int, tuple[CostCurve, ...]] = {}
        self._planner = scaler.model

    def run(
        self, save_timelines: SaveTimelines | None = None, after_each: Callable[[], object] = lambda: None
    ) -> None:
        for rescalings in range(MAX_RESCALINGS + 1):
            for causes in self._run_all(save_timelines):
                after_each()
                if rescalings < MAX_RESCALINGS and (more := self._more_scaling(causes)):
                    break
            else:
                return
            # All policies share one scaling, so those that have run must run again.
            self._say("Starting again with more scaling.")
            self.discarded += self.runs
            self.runs, self.scaling = [], more

    def _more_scaling(self, causes: set[str]) -> Scaling | None:
        more = self._scaler.more(self.scaling, causes)
        try:
            if more:
                self._scaler.check(more, self.calibration)
        except InputError:
            return None
        return more

    def _run_all(self, save_timelines: SaveTimelines | None) -> Iterator[set[str]]:
        """Yields the causes of each kept run's doubts."""
        policies, repeats = self._scenario.policies, self._scenario.run.repeats
        order = [
            (repeat, policy)
            for repeat in range(1, repeats + 1)
            for policy in self._random.sample(policies, len(policies))
        ]
        costs_s = [self._scaler.run_s(policy.name, self.scaling, self.calibration) for _, policy in order]
        costs_s = [2 * cost_s for cost_s in costs_s] if self._captures else costs_s
        self._announce(len(order), sum(costs_s))
        self._probe()
        width = max(len(policy.name) for policy in policies)
        worth_retrying = True
        for done, (repeat, policy) in enumerate(order, 1):
            run, causes = self._run_once(policy, repeat, save_timelines)
            retries = 0
            while worth_retrying and causes and causes <= {"steal", "load"}:
                if retries >= (MAX_RETRIES_FOR_STEAL if "steal" in causes else MAX_RETRIES_FOR_LOAD):
                    worth_retrying = False
                    break
                self._say(f"{policy.name}: {run.doubts[0]}. Trying once more.")
                self.discarded.append(run)
                run, causes = self._run_once(policy, repeat, save_timelines)
                retries += 1
            self.runs.append(run)
            times = ", ".join(
                f"{summary_ms(job, self._scenario.steady_under(policy.name)):9.5g}" for job in run.jobs
            )
            left = f"  {format_duration(round(sum(costs_s[done:])))} left" if done < len(order) else ""
            self._say(
                f"[{done:{len(str(len(order)))}}/{len(order)}] {policy.name:{width}} {times} ms{left}"
                + (f"  untrusted: {run.doubts[0]}" if run.doubts else "")
            )
            # Steal makes timers late too, and no scaling keeps other virtual machines away.
            yield causes - {"load"} if "steal" in causes else causes

    def _probe(self) -> None:
        if numbers := jobs_to_probe(self._scenario):
            self._say("Measuring what all-reduces cost on these links, for the schedulers that plan from that.")
            sizes = self.scaling, self._scaler.largest_packet_bytes(self.scaling)
            self.probed = {number: probe(self._lab, self._scenario, number, *sizes) for number in numbers}
            self._planner = Model(self._scenario, self.probed)

    def _announce(self, runs: int, duration_s: float) -> None:
        fixed = [self._scenario.run.slow is not None, self._scenario.run.thin is not None]
        how = "as given" if all(fixed) else "partly automatic" if any(fixed) else "automatic"
        rate = format_rate(self.scaling.rate_bps(max(link.rate_bps for link in self._scenario.topology.links)))
        unthinned, note = self._scaler.load.why_not_thin, ""
        if self._scaler.load.trains:
            note = "Compute is paced to its profiled times. " if self.scaling.slow > 1 else ""
        elif unthinned:
            note = f"Thinning would change the physics of {unthinned}. "
        self._say(
            f"Scaling ({how}): {self.scaling}, so the fastest link really runs at {rate}. "
            + note
            + f"Expected duration: {format_duration(max(1, round(duration_s)))} for {runs} run{'s' * (runs != 1)}."
        )

    def _run_once(self, policy: Policy, repeat: int, save_timelines: SaveTimelines | None) -> tuple[Run, set[str]]:
        scenario, plans = self._scenario, self._planner.plans_of(policy)
        warmup, iterations = self._planner.lengths(plans)
        jobs = tuple(
            TrialJob(
                plan=plan,
                hosts=job.hosts,
                rail=job.rail,
                marks=lane_marks(plan, make_queue(policy.queue).hint, LEVELS),
                pace=scenario.pace(number, repeat),
                training=job.training,
                stock_ddp=policy.scheduler.name == "ddp",
            )
            for number, (job, plan) in enumerate(zip(scenario.jobs, plans, strict=True))
        )
        trial = Trial(
            jobs=jobs,
            background=scenario.background,
            queue=policy.queue,
            tcp=scenario.tcp,
            scaling=self.scaling,
            largest_packet_bytes=self._scaler.largest_packet_bytes(self.scaling),
            warmup=warmup,
            iterations=iterations,
            span_s=self._scaler.span_s,
            seed=self._random.randrange(2**31),
            owner=Owner.current() if self._scaler.load.trains else None,
            training_seed=scenario.run.seed + 1000 * repeat,
            stall_s=self._stall_s(policy, jobs),
            capture=bool(self._captures),
        )
        try:
            if self._captures:
                title = f"{len(self.runs) + len(self.discarded) + 1:02}-{policy.name}-repeat{repeat}"
                report = run_captured(
                    self._lab, trial, self._captures, title, steady=scenario.steady_under(policy.name)
                )
            else:
                report = self._lab.run(trial)
        except RunError as error:
            raise RunError(f"{policy.name}, repeat {repeat}: {error}") from None
        workers = [
            [ranks[rank].timeline for rank in job.plan.workers]
            for job, ranks in zip(jobs, report.jobs, strict=True)
        ]
        for ranks in report.jobs:
            match_ends([rank.timeline for rank in ranks])
        trim_marks(workers, trial.iterations, trial.span_s)
        evidence, doubts = self._check(policy, trial, report)
        self.tcp = report.tcp
        for job, ranks in zip(jobs, report.jobs, strict=True):
            for host, rank in zip(job.hosts, ranks, strict=True):
                self.tcp[host]["congestion_control"] = " ".join(rank.congestion_controls)
        position = len(self.runs) + len(self.discarded) + 1
        texts = tuple(doubt.text for doubt in doubts)
        run = record(scenario, trial, report, (policy.name, repeat, position), evidence, texts, save_timelines)
        return run, {doubt.cause for doubt in doubts}

    def _check(
        self, policy: Policy, trial: Trial, report: TrialReport
    ) -> tuple[Evidence | HostsEvidence, list[trust.Doubt]]:
        return trust.check(self._scenario, trial, report, self._scaler.load, self.calibration)

    def _stall_s(self, policy: Policy, jobs: Sequence[TrialJob]) -> float:
        """No step takes longer than an iteration. The rest is for connecting lanes, and for a busy machine."""
        connecting_s = sum(0.002 * len(job.plan.lanes) * len(job.hosts) ** 2 for job in jobs)
        # The model knows neither loss nor how badly a competitor can crowd a job out.
        margin = 100 if self._scaler.load.why_not_thin or make_queue(policy.queue).drops_by_design else 4
        return 10 + connecting_s + margin * self._scaler.iteration_s(policy.name, self.scaling, self.calibration)
