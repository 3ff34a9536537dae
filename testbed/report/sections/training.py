"""The loss and the accuracy, where a real model was trained."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from testbed.analysis.training import Point, accuracies, losses, targets
from testbed.report import words
from testbed.report.page import Block, Cell, Chart, Table
from testbed.report.plots.looks import looks_of
from testbed.report.plots.loss import Training, draw_training
from testbed.report.sections.lossy import marked
from testbed.schema.result import JobRun, Result


def training(result: Result) -> Iterator[Block]:
    jobs = result.scenario.jobs
    draw = partial(draw_training, looks=looks_of(result.policies))
    for number, job in enumerate(jobs):
        if not (trainings := _trainings(result, number, losses)):
            continue
        of_job, suffix = (f" of {job.name}", f"-job{number + 1}") if len(jobs) > 1 else ("", "")
        caption = f"Training loss{of_job}. Step 0 is before any update."
        if any(each.repeats[1:] for each in trainings):
            caption += " Faint lines are the later repeats, which have other seeds."
        if any(math.isnan(point.value) for each in trainings for point in each.repeats[0]):
            caption += " A gap is a loss that was not finite."
        if any(run.jobs[number].fronts for policy in result.policies for run in policy.runs):
            caption += " Steps that were explored and undone are left out, but their time is not."
        yield Chart(f"loss{suffix}", caption, partial(draw, trainings=trainings, label="Training loss"))
        headers = ["Policy", "Steps", "First loss", "Last loss", "Reached at (s)"]
        yield Table(headers, [_row(each) for each in trainings], numeric=range(1, 5))
        if judged := _trainings(result, number, accuracies):
            caption = f"Accuracy{of_job}, judged on copies of the model after the timing had ended."
            yield Chart(f"accuracy{suffix}", caption, partial(draw, trainings=judged, label="Accuracy"))
        if number == 0 and (reached := targets(result)):
            yield Table(reached.headers, marked(result, reached.rows, (1, 2)), numeric=(1, 2, 3, 4))


def _trainings(result: Result, job: int, curve: Callable[[JobRun], list[Point]]) -> list[Training]:
    found = [
        Training(policy.name, [points for run in policy.runs if (points := curve(run.jobs[job]))], policy.trusted)
        for policy in result.policies
    ]
    return [each for each in found if each.repeats]


def _row(training: Training) -> list[Cell]:
    first, last = training.repeats[0][0], training.repeats[0][-1]
    figures = ["not finite" if math.isnan(loss) else f"{loss:.6g}" for loss in (first.value, last.value)]
    figures.append(f"{last.at_s:.4g}")
    return [training.policy, str(last.step), *(words.figure(text, training.trusted) for text in figures)]
