"""Checks on the machine and its ranks: whether it had the time for the run, and whether they computed rightly."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from testbed.runtime.trial import SATURATED
from testbed.validity.check import Check, FaultCheck, Remedy
from testbed.validity.evidence import AnyRun, EmulatedRun, TrialRun


class Saturated(Check[TrialRun]):
    id, title = "cpu_saturated", "CPU saturated"
    limit, remedy = 0.15, Remedy.EASE
    doubt = "{run.cpu_name} was saturated for {value:.0%} of the time"

    def measure(self, run: TrialRun) -> float:
        return statistics.mean(share > SATURATED for share in run.report.cpu.busy or [0.0])

    def applies(self, run: TrialRun) -> bool:
        """Other load cannot reach a virtual clock, and unpaced compute is meant to fill its cores."""
        return run.clock == "real" and not run.unpaced


class Steal(Check[AnyRun]):
    id, title = "cpu_steal", "CPU stolen"
    limit, remedy = 0.03, Remedy.WAIT
    doubt = "other virtual machines stole {value:.0%} of {run.cpu_name}"

    def measure(self, run: AnyRun) -> float:
        return run.report.cpu.steal

    def applies(self, run: AnyRun) -> bool:
        return run.clock == "real"


class ShortIteration(Check[EmulatedRun]):
    id, title, unit = "real_iteration_s", "Real time of an iteration", "s"
    limit, at_least, remedy = 0.05, True, Remedy.SLOW
    doubt = "an iteration really took {ms:.0f} ms, too short for the shaper's bursts"

    def measure(self, run: EmulatedRun) -> float:
        return run.real_iteration_s

    def applies(self, run: EmulatedRun) -> bool:
        """The virtual clock's timers are never late, so its shapers need next to no burst."""
        return run.clock == "real"


class Paused(Check[TrialRun]):
    id, title, unit = "paused_s", "Whole run paused", "s"
    limit, remedy = 0, Remedy.WAIT
    doubt = "the whole run was paused for {value:.0f} s"

    def measure(self, run: TrialRun) -> float:
        return run.report.paused_s


class LateTimers(Check[TrialRun]):
    """How late the latest worker handed over a gradient, in the median iteration of the worst job."""

    id, title = "timers_late", "Timers late"
    limit, remedy = 0.02, Remedy.EASE
    doubt = "compute timers were late by {value:.1%} of an iteration"

    def measure(self, run: TrialRun) -> float:
        return max(
            statistics.median(max(worker.late_s.get(number, 0.0) for worker in job.workers) for number in job.timed)
            / job.iteration_s
            for job in run.jobs
        )


class Crowded(FaultCheck[EmulatedRun]):
    id, title = "crowded", "Unpaced ranks that share a core or GPU"
    remedy = Remedy.SLOW

    def faults(self, run: EmulatedRun) -> Iterator[str]:
        if run.load.crowding > 1:
            yield f"{run.load.crowding:.2g} ranks computed on each core or GPU, and --slow 1 does not pace them"

    def applies(self, run: EmulatedRun) -> bool:
        return run.unpaced


class ComputeDrift(Check[EmulatedRun]):
    """How much longer than its profile the slowest trainer computed, in the worst job's median iteration."""

    id, title = "compute_drift", "Compute against its profile"
    limit, remedy = 0.1, Remedy.EASE
    doubt = "compute differed from its profile by {value:+.0%} of an iteration"

    def measure(self, run: EmulatedRun) -> float | None:
        drifts = []
        for job in (job for job in run.jobs if job.trainers):
            spent_s: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
            for rank, worker in enumerate(job.workers):
                for step in worker.timeline.computes:
                    if step.phase != "compress":
                        spent_s[step.iteration - (step.phase == "forward")][rank] += step.end_s - step.start_s
            slowest_s = statistics.median(max(spent_s[number].values(), default=0.0) for number in job.timed)
            profiled_s = sum(bucket.forward_s + bucket.backward_s for bucket in job.plan.buckets)
            drifts.append((slowest_s - profiled_s) / job.iteration_s)
        return max(drifts, key=abs, default=None)

    def applies(self, run: EmulatedRun) -> bool:
        """Crowded ranks are sure to drift, and no retry would change that."""
        return not (run.unpaced and run.load.crowding > 1)


class GlooKeptWaiting(FaultCheck[EmulatedRun]):
    id, title = "gloo_waited", "Jobs whose compute held up gloo"
    remedy = Remedy.EASE

    def faults(self, run: EmulatedRun) -> Iterator[str]:
        for job in run.jobs:
            if job.trainers and not job.trainers[0].yielded:
                yield "the machine was busy, so gloo had to wait for the cores behind compute"

    def applies(self, run: EmulatedRun) -> bool:
        return run.load.trains


class DifferentParameters(FaultCheck[TrialRun]):
    id, title = "different_parameters", "Jobs whose replicas differ"

    def faults(self, run: TrialRun) -> Iterator[str]:
        for job in run.jobs:
            if len({trainer.digest for trainer in job.trainers}) > 1:
                yield "the ranks ended with different parameters"

    def applies(self, run: TrialRun) -> bool:
        return run.load.trains


class WrongSums(FaultCheck[TrialRun]):
    id, title = "wrong_sums", "Ranks with a wrong or unchecked sum"

    def faults(self, run: TrialRun) -> Iterator[str]:
        for position, job in enumerate(run.jobs, 1):
            for number, rank in enumerate(job.ranks):
                name = f"rank {number}{f' of job {position}' if len(run.jobs) > 1 else ''}"
                if rank.wrong_sums:
                    yield f"{name} had a wrong sum for {rank.wrong_sums[0]}"
                elif number in job.plan.workers and not rank.updates_checked:
                    yield f"{name} applied no update, so no sum was checked"
