"""The loss, where a real model was trained."""

from collections.abc import Iterator
from functools import partial

from testbed.report import words
from testbed.report.page import Block, Chart, Table
from testbed.report.plots.looks import looks_of
from testbed.report.plots.loss import Training, draw_loss
from testbed.results.format import Result


def training(result: Result) -> Iterator[Block]:
    jobs = result.scenario.jobs
    for number, job in enumerate(jobs):
        firsts = [(policy, policy.runs[0].jobs[number]) for policy in result.policies if policy.runs]
        trainings = [
            Training(policy.name, losses, getattr(run, "losses_at_s", ()), policy.trusted)
            for policy, run in firsts
            if (losses := getattr(run, "losses", ()))
        ]
        if not trainings:
            continue
        of_job, suffix = (f" of {job.name}", f"-job{number + 1}") if len(jobs) > 1 else ("", "")
        caption = f"Training loss{of_job} in each policy's first repeat. Time is the scenario's own."
        yield Chart(
            f"loss{suffix}", caption, partial(draw_loss, trainings=trainings, looks=looks_of(result.policies))
        )
        rows = [
            [
                name,
                str(len(losses)),
                words.figure(f"{losses[0]:.6g}", trusted),
                words.figure(f"{losses[-1]:.6g}", trusted),
                words.figure(f"{at_s[-1]:.4g}" if at_s else words.NONE, trusted),
            ]
            for name, losses, at_s, trusted in trainings
        ]
        yield Table(["Policy", "Steps", "First loss", "Last loss", "Reached at (s)"], rows, numeric=range(1, 5))
