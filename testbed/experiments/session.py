"""Run every policy of a scenario, repeatedly and in shuffled order, and retry what is untrusted.

A trial's report as a stored run, in the scenario's own time and bytes.
"""

import bisect
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from testbed.analysis.statistics import first_repeats, import_scipy, repeats_needed
from testbed.analysis.store import ResultFolder
from testbed.analysis.summary import summary_ms
from testbed.backends.base import Backend
from testbed.core.concurrency import side_by_side
from testbed.core.errors import InputError, RunError
from testbed.core.timeline import Timeline, trim_marks
from testbed.core.units import format_duration, format_rate
from testbed.experiments.calibration import jobs_to_probe, probe
from testbed.experiments.capturing import run_captured
from testbed.experiments.clocks import Say
from testbed.queues import make_queue
from testbed.queues.base import LEVELS
from testbed.runtime.trial import PING_GAP_S, FlowReport, Owner, RankReport, Trial, TrialJob, TrialReport
from testbed.schedulers.driver import match_ends
from testbed.schedulers.hints import lane_marks
from testbed.schema.capture import Capture
from testbed.schema.costs import CostCurve
from testbed.schema.machine import HostsEvidence
from testbed.schema.result import Calibration, Evidence, FlowRun, JobRun, PortLoad, Run
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Policy, Scenario
from testbed.simulator.predict import Simulator, iteration_times_s
from testbed.validity.check import Remedy
from testbed.validity.evidence import EmulatedRun
from testbed.validity.judge import Judgement, judge
from testbed.validity.scaling import Scaler

SaveTimelines = Callable[[str, Sequence[Timeline]], Sequence[str]]
"""Takes a title and one job's timelines, and returns their files."""


def record(
    scenario: Scenario,
    trial: Trial,
    report: TrialReport,
    which: tuple[str, int, int],
    evidence: Evidence | HostsEvidence,
    doubts: tuple[str, ...],
    save_timelines: SaveTimelines | None,
) -> Run:
    """`which` is the policy, the repeat and the position."""
    policy, repeat, position = which
    jobs = []
    for number, (job, ranks) in enumerate(zip(trial.jobs, report.jobs, strict=True)):
        title = f"{position:02}-{policy}-repeat{repeat}" + (f"-job{number + 1}" if len(trial.jobs) > 1 else "")
        files = save_timelines(title, [rank.timeline for rank in ranks]) if save_timelines else ()
        jobs.append(_job(scenario.jobs[number].name, job, ranks, tuple(files)))
    thin = trial.scaling.thin
    return Run(
        policy=policy,
        repeat=repeat,
        position=position,
        scaling=trial.scaling,
        jobs=tuple(jobs),
        background=tuple(
            _flow(flow.name, seen, trial.scaling) for flow, seen in zip(trial.background, report.flows, strict=True)
        ),
        doubts=doubts,
        evidence=evidence,
        lane_order=tuple(report.jobs[0][0].lane_order),
        ports={
            name: PortLoad(
                drops=port.final.drops,
                peak_backlog_bytes=round(port.peak_backlog_bytes * thin),
                mean_backlog_bytes=round(port.mean_backlog_bytes * thin),
            )
            for name, port in report.ports.items()
        },
        queues={name: port.final for name, port in report.ports.items()},
        wire=report.wire,
        capture=_capture(trial, report),
    )


def _capture(trial: Trial, report: TrialReport) -> Capture | None:
    if not report.capture:
        return None
    marks_s = zip(*(report.jobs[0][rank].timeline.marks_s for rank in trial.jobs[0].plan.workers), strict=True)
    return report.capture.model_copy(update={"marks_s": tuple(map(max, marks_s))})


def _flow(name: str, seen: FlowReport, scaling: Scaling) -> FlowRun:
    trips_s, to_ms = seen.round_trips_s, 1000 / scaling.slow
    return FlowRun(
        name=name,
        goodput_gbit=8 * seen.timed_bytes_per_s * scaling.slow * scaling.thin / 1e9,
        round_trip_ms=to_ms * usual_round_trip_s(trips_s) if trips_s else None,
        longest_round_trip_ms=to_ms * max(trips_s) if trips_s else None,
    )


def usual_round_trip_s(trips_s: Sequence[float]) -> float:
    """The median over time. Each ping waits for the last, so quick ones are many, the more so with `slow`."""
    ordered = sorted(trips_s)
    elapsed_s = list(itertools.accumulate(trip_s + PING_GAP_S for trip_s in ordered))
    return ordered[bisect.bisect_left(elapsed_s, elapsed_s[-1] / 2)]


def _job(name: str, job: TrialJob, ranks: Sequence[RankReport], files: tuple[str, ...]) -> JobRun:
    workers = [ranks[rank].timeline for rank in job.plan.workers]
    began_s = workers[0].marks_s[0]
    trained = [rank.training for rank in ranks if rank.training]
    return JobRun(
        name=name,
        iterations_ms=tuple(1000 * seconds for seconds in iteration_times_s(workers)),
        updates_per_s=workers[0].updates_per_s,
        timelines=files,
        losses=tuple(map(_mean_loss, zip(*(each.losses for each in trained), strict=True))),
        losses_at_s=tuple(map(max, zip(*(each.losses_at_s for each in trained), strict=True))),
        digest=trained[0].digest if trained else None,
        accuracies=tuple(trained[0].accuracies) if trained else (),
        plan=job.plan.summary,
        began_s=began_s,
        choices=tuple(workers[0].choices),
        fronts=tuple(workers[0].fronts),
    )


def _mean_loss(losses: Sequence[float | None]) -> float | None:
    return None if None in losses else math.fsum(filter(None, losses)) / len(losses)


MAX_RESCALINGS = 2


class _Turn(NamedTuple):
    """A run that is to be made."""

    policy: Policy
    repeat: int
    retries: int = 0


class _Made(NamedTuple):
    turn: _Turn
    position: int
    trial: Trial
    report: TrialReport


class Session:
    def __init__(
        self,
        scaler: Scaler,
        backend: Backend,
        calibration: Calibration,
        say: Say,
        captures: ResultFolder | None = None,
    ) -> None:
        self._captures = captures
        self._scenario = scaler.scenario
        self._scaler = scaler
        self.backend = backend
        self.calibration = calibration
        self._say = say
        self._random = random.Random(self._scenario.run.seed)
        self.scaling = scaler.choose(calibration)
        scaler.check(self.scaling, calibration)
        self.runs: list[Run] = []
        self.discarded: list[Run] = []
        self.tcp: dict[str, dict[str, str]] = {}
        self.probed: dict[int, tuple[CostCurve, ...]] = {}
        self._planner = scaler.simulator
        self._runs_s: dict[str, float] = {}
        """How long one run of each policy is expected to take, at the present scaling."""
        self._positions = itertools.count(1)

    def run(
        self, save_timelines: SaveTimelines | None = None, after_each: Callable[[], object] = lambda: None
    ) -> None:
        import_scipy()
        for rescalings in range(MAX_RESCALINGS + 1):
            with closing(self._run_all(save_timelines)) as runs:
                for causes in runs:
                    after_each()
                    if rescalings < MAX_RESCALINGS and (more := self._more_scaling(causes)):
                        break
                else:
                    return
            # All policies share one scaling, so those that have run must run again.
            self._say("Starting again with more scaling.")
            self.discarded += self.runs
            self.runs, self.scaling = [], more

    def _more_scaling(self, causes: set[Remedy]) -> Scaling | None:
        more = self._scaler.more(self.scaling, causes)
        try:
            if more:
                self._scaler.check(more, self.calibration)
        except InputError:
            return None
        return more

    def _run_all(self, save_timelines: SaveTimelines | None) -> Generator[set[Remedy], None, None]:
        """Yields the causes of each kept run's doubts."""
        scenario, clock = self._scenario, self.backend.clock
        planned = dict.fromkeys((policy.name for policy in scenario.policies), first_repeats(scenario, clock))
        waiting = deque(
            _Turn(policy, repeat)
            for repeat in range(1, first_repeats(scenario, clock) + 1)
            for policy in self._random.sample(scenario.policies, len(scenario.policies))
        )
        self._runs_s = {name: self._scaler.run_s(name, self.scaling, self.calibration) for name in planned}
        # Side by side, the order changes no figure, and long runs at the end would leave cores idle.
        if self.backend.width > 1:
            waiting = deque(sorted(waiting, key=lambda turn: -self._runs_s[turn.policy.name]))
        self._announce(len(waiting), self._left_s(planned))
        self._probe()
        worth_retrying = clock == "real"  # on a virtual clock, no trouble passes by itself
        with closing(side_by_side(self._make, waiting, self.backend.width)) as all_made:
            for made in all_made:
                (policy, repeat, retries), (run, found) = made.turn, self._judge(made, save_timelines)
                if worth_retrying and found.retries:
                    worth_retrying = retries < found.retries
                    if worth_retrying:
                        self._say(f"{policy.name}: {run.doubts[0]}. Trying once more.")
                        self.discarded.append(run)
                        waiting.appendleft(_Turn(policy, repeat, retries + 1))
                        continue
                bisect.insort(self.runs, run, key=lambda run: run.position)
                needed = repeats_needed(scenario, clock, [each for each in self.runs if each.policy == policy.name])
                waiting.extend(_Turn(policy, more + 1) for more in range(planned[policy.name], needed))
                planned[policy.name] = max(planned[policy.name], needed)
                self._tell(run, planned)
                # Steal makes timers late too, and no scaling keeps other virtual machines away.
                yield found.remedies

    def _left_s(self, planned: Mapping[str, int]) -> float:
        """`planned` has each policy's number of runs."""
        left = Counter(planned) - Counter(run.policy for run in self.runs)
        runs_s = [self._runs_s[policy] for policy in left.elements()]
        return max([*runs_s, sum(runs_s) / self.backend.width]) * (2 if self._captures else 1)

    def _tell(self, run: Run, planned: Mapping[str, int]) -> None:
        done, total, width = len(self.runs), sum(planned.values()), max(map(len, planned))
        times = ", ".join(f"{summary_ms(job, self._scenario.steady_under(run.policy)):9.5g}" for job in run.jobs)
        left = f"  {format_duration(max(1, round(self._left_s(planned))))} left" if done < total else ""
        self._say(
            f"[{done:{len(str(total))}}/{total}] {run.policy:{width}} {times} ms{left}"
            + (f"  untrusted: {run.doubts[0]}" if run.doubts else "")
        )

    def _probe(self) -> None:
        if numbers := jobs_to_probe(self._scenario):
            self._say("Measuring what all-reduces cost on these links, for the schedulers that plan from that.")
            sizes = self.scaling, self._scaler.largest_packet_bytes(self.scaling)
            self.probed = {number: probe(self.backend, self._scenario, number, *sizes) for number in numbers}
            self._planner = Simulator(self._scenario, self.probed)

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
            f"Scaling ({how}): {self.scaling}, so the fastest link runs at {rate}. "
            + note
            + f"Expected duration: {format_duration(max(1, round(duration_s)))} for {runs} run{'s' * (runs != 1)}."
        )

    def _make(self, turn: _Turn) -> _Made:
        """Several threads may be here at once."""
        position, trial, name = next(self._positions), self._trial(turn), turn.policy.name
        try:
            if self._captures:
                title, steady = f"{position:02}-{name}-repeat{turn.repeat}", self._scenario.steady_under(name)
                report = run_captured(self.backend, trial, self._captures, title, steady=steady)
            else:
                report = self.backend.run(trial)
        except RunError as error:
            raise RunError(f"{name}, repeat {turn.repeat}: {error}") from None
        return _Made(turn, position, trial, report)

    def _trial(self, turn: _Turn) -> Trial:
        policy, repeat, retries = turn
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
        return Trial(
            jobs=jobs,
            background=scenario.background,
            queue=policy.queue,
            tcp=scenario.tcp,
            scaling=self.scaling,
            largest_packet_bytes=self._scaler.largest_packet_bytes(self.scaling),
            warmup=warmup,
            iterations=iterations,
            span_s=self._scaler.span_s,
            seed=random.Random(f"{scenario.run.seed}/{policy.name}/{repeat}/{retries}").randrange(2**31),
            owner=Owner.current() if self._scaler.load.trains else None,
            training_seed=scenario.run.seed + 1000 * repeat,
            stall_s=self._stall_s(policy, jobs),
            window_s=self._scaler.window_s(self.scaling),
            work_s=self._runs_s[policy.name],
            memory_bytes=self._scaler.memory_bytes(self.scaling),
            capture=bool(self._captures),
        )

    def _judge(
        self, made: _Made, save_timelines: SaveTimelines | None
    ) -> tuple[Run, Judgement[Evidence | HostsEvidence]]:
        """The run as it is stored, and the causes of its doubts."""
        (policy, repeat, _), position, trial, report = made
        scenario, jobs = self._scenario, trial.jobs
        workers = [
            [ranks[rank].timeline for rank in job.plan.workers]
            for job, ranks in zip(jobs, report.jobs, strict=True)
        ]
        for ranks in report.jobs:
            match_ends([rank.timeline for rank in ranks])
        trim_marks(workers, trial.iterations, trial.span_s)
        found = self._check(policy, trial, report)
        self.tcp = report.tcp
        for job, ranks in zip(jobs, report.jobs, strict=True):
            for host, rank in zip(job.hosts, ranks, strict=True):
                self.tcp[host]["congestion_control"] = " ".join(rank.congestion_controls)
        run = record(
            scenario, trial, report, (policy.name, repeat, position), found.evidence, found.doubts, save_timelines
        )
        return run.model_copy(update={"checks": found.checks}), found

    def _check(self, policy: Policy, trial: Trial, report: TrialReport) -> Judgement[Evidence | HostsEvidence]:
        return judge(
            EmulatedRun(
                scenario=self._scenario,
                trial=trial,
                report=report,
                load=self._scaler.load,
                calibration=self.calibration,
                clock=self.backend.clock,
            )
        )

    def _stall_s(self, policy: Policy, jobs: Sequence[TrialJob]) -> float:
        """No step takes longer than an iteration. The rest is for connecting lanes, and for a busy machine."""
        connecting_s = sum(0.002 * len(job.plan.lanes) * len(job.hosts) ** 2 for job in jobs)
        # The model knows neither loss nor how badly a competitor can crowd a job out.
        margin = 100 if self._scaler.load.why_not_thin or make_queue(policy.queue).drops_by_design else 4
        # Progress is heard of only with each heartbeat.
        return (
            100 * self._scaler.window_s(self.scaling)
            + connecting_s
            + margin * self._scaler.iteration_s(policy.name, self.scaling, self.calibration)
        )
