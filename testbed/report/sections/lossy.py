"""The policies that change the arithmetic: their updates per second, and what they chose as they ran."""

from collections.abc import Iterator, Sequence
from functools import partial

from testbed.analysis import training
from testbed.collectives.routes import Routes
from testbed.report import words
from testbed.report.page import Block, Cell, Chart, Paragraph, Table
from testbed.report.plots.choices import Links, draw_choices, draw_front
from testbed.schema.result import Prediction, Result
from testbed.schema.scenario import Scenario


def lossy(stored: Result | Prediction) -> Iterator[Block]:
    if not (rates := training.rates(stored.policies)):
        return
    yield Paragraph(
        "These change the arithmetic, so a shorter iteration need not mean quicker training."
        + " Only real training can tell." * (not stored.scenario.jobs[0].training)
    )
    if not isinstance(stored, Result):
        yield Table(*rates, numeric=(1,))
        return
    yield Table(rates.headers, marked(stored, rates.rows, (1,)), numeric=(1, 2))
    for number, policy in enumerate(stored.policies, 1):
        if not policy.runs or not (run := policy.runs[0].jobs[0]).choices:
            continue
        yield Chart(
            f"choices{number}-{words.slug(policy.name)}",
            f"{policy.name} in its first repeat: the network as it sensed it, and what it chose. It is never "
            "told of the links. Goodput is rough where latency takes most of the time.",
            partial(
                draw_choices,
                choices=run.choices,
                links=_links(stored.scenario, run.began_s),
                trusted=policy.trusted,
            ),
        )
        if run.fronts:
            front, real = run.fronts[-1], any(choice.gain is not None for choice in run.choices)
            yield Chart(
                f"front{number}-{words.slug(policy.name)}",
                f"The ratios among which {policy.name} last chose, at {front.at_s:.3g} s. Exchange times are its "
                f"predictions, and gains are {'measured at five ratios' if real else 'assumed'}.",
                partial(draw_front, front=front),
            )


def marked(result: Result, rows: Sequence[Sequence[str]], measured: Sequence[int]) -> list[list[Cell]]:
    """With the measured columns of untrusted policies marked."""
    trusted = {policy.name: policy.trusted for policy in result.policies}
    return [
        [words.figure(text, at not in measured or trusted[row[0]]) for at, text in enumerate(row)] for row in rows
    ]


def _links(scenario: Scenario, began_s: float) -> list[Links]:
    job, found = scenario.jobs[0], []
    for at_s, topology in scenario.topology.phases:
        ring = Routes(topology, job.hosts, job.rail).ring()
        found.append(
            Links(at_s and began_s + at_s, ring.round_trip_s / 2, 8 * ring.payload / ring.seconds_per_byte)
        )
    return found
