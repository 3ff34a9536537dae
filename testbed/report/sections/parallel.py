"""Where a parallel job's time and bytes go."""

from collections.abc import Iterator
from functools import partial

from testbed.analysis.split import TERM_HEADERS, against_formulas, term_rows, terms_caption
from testbed.report.page import Block, Chart, Paragraph, Table
from testbed.report.plots.matrix import draw_matrix
from testbed.schema.result import Prediction, Result

_CAPTION = "TCP payload between each pair of hosts in one iteration, predicted from the strategy and the placement."


def parallel(stored: Result | Prediction) -> Iterator[Block]:
    if not (summary := stored.workload.parallel):
        return
    yield Paragraph(terms_caption(summary))
    yield Table([header.capitalize() for header in TERM_HEADERS], term_rows(summary), range(1, 5))
    if isinstance(stored, Result) and (text := against_formulas(stored)):
        yield Paragraph(text)
    yield Chart("matrix", _CAPTION, partial(draw_matrix, summary=summary, hosts=stored.scenario.jobs[0].hosts))
