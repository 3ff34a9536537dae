"""Where each policy's time goes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from testbed.report import words
from testbed.report.iterations import NoTimelineError, typical_iteration
from testbed.report.page import Block, Chart, Paragraph
from testbed.report.plots.timeline import Strip, draw_timeline
from testbed.schema.result import Result

_JOBS_DRAWN = 4
_CAPTION = (
    "One typical iteration of the first worker{job}. Each upper strip is its compute, which stalls while it waits "
    "for the network. Below are its transfers, a row for each lane and more where a lane holds several at once. "
    "Each runs from its hand-off to its end, so it includes the wait for the link."
)


def timelines(result: Result) -> Iterator[Block]:
    jobs = result.scenario.jobs
    for number, job in enumerate(jobs[:_JOBS_DRAWN]):
        strips, gaps = [], dict[str, list[str]]()
        for policy in result.policies:
            try:
                iteration = typical_iteration(Path(result.folder), result.scenario, policy, number)
                strips.append(Strip(policy.name, iteration, policy.trusted))
            except NoTimelineError as reason:
                gaps.setdefault(str(reason), []).append(policy.name)
        of_job, suffix = (f" of {job.name}", f"-job{number + 1}") if len(jobs) > 1 else ("", "")
        if strips:
            yield Chart(f"timeline{suffix}", _CAPTION.format(job=of_job), partial(draw_timeline, strips=strips))
        if gaps:
            reasons = "; ".join(f"{words.listed(names)}, as {reason}" for reason, names in gaps.items())
            yield Paragraph(f"No timeline{of_job} for {reasons}.", "aside")
    if len(jobs) > _JOBS_DRAWN:
        yield Paragraph(f"These are the first {_JOBS_DRAWN} of {len(jobs)} jobs.", "aside")
