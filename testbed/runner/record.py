"""A trial's report as a stored run, in the scenario's own time and bytes."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

from testbed.backends.trial import PING_GAP_S, FlowReport, RankReport, Trial, TrialJob, TrialReport
from testbed.model.predict import iteration_times_s
from testbed.results.capture_format import Capture
from testbed.results.format import Evidence, FlowRun, JobRun, PortLoad, Run
from testbed.results.hosts_format import HostsEvidence
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Scenario
from testbed.spec.timeline import Timeline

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
