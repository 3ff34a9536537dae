"""The loss, where a real model was trained."""

import math
from collections.abc import Iterator
from functools import partial

from testbed.report import words
from testbed.report.page import Block, Cell, Chart, Table
from testbed.report.plots.looks import looks_of
from testbed.report.plots.loss import Training, draw_loss
from testbed.results.format import PolicyResult, Result


def training(result: Result) -> Iterator[Block]:
    jobs, looks = result.scenario.jobs, looks_of(result.policies)
    for number, job in enumerate(jobs):
        trainings = [found for policy in result.policies if (found := _first_repeat(policy, number))]
        if not trainings:
            continue
        of_job, suffix = (f" of {job.name}", f"-job{number + 1}") if len(jobs) > 1 else ("", "")
        caption = f"Training loss{of_job} in each policy's first repeat. Step 0 is before any update."
        if any(math.isnan(loss) for each in trainings for loss in each.losses):
            caption += " A gap is a loss that was not finite."
        yield Chart(f"loss{suffix}", caption, partial(draw_loss, trainings=trainings, looks=looks))
        headers = ["Policy", "Steps", "First loss", "Last loss", "Reached at (s)"]
        yield Table(headers, [_row(each) for each in trainings], numeric=range(1, 5))


def _first_repeat(policy: PolicyResult, job: int) -> Training | None:
    if not policy.runs:
        return None
    run = policy.runs[0].jobs[job]
    losses = [math.nan if loss is None else loss for loss in run.losses]
    return Training(policy.name, losses, run.losses_at_s, policy.trusted) if losses else None


def _row(training: Training) -> list[Cell]:
    name, losses, at_s, trusted = training
    figures = ["not finite" if math.isnan(loss) else f"{loss:.6g}" for loss in (losses[0], losses[-1])]
    figures.append(f"{at_s[-1]:.4g}" if at_s else words.NONE)
    return [name, str(len(losses) - 1), *(words.figure(text, trusted) for text in figures)]
