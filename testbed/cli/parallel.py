"""The formulas and the traffic matrix of a parallel job, for people."""

from testbed.analysis.sentences import NO_CLAIMS
from testbed.analysis.split import TERM_HEADERS, against_formulas, term_rows, terms_caption, total_bytes
from testbed.cli.console import show, show_table
from testbed.core.units import format_rate
from testbed.schema.result import Prediction, Result
from testbed.schema.sweep import PointPolicy, SweepResult

_MOST_HOSTS = 8


def show_times(sweep: SweepResult) -> None:
    """Strategies differ in their times, where the usual table has only gains."""
    measured = sweep.basis == "measured"
    names = list(dict.fromkeys(policy.name for point in sweep.points for policy in point.policies))

    def cell(policy: PointPolicy) -> str:
        if not measured:
            return f"{policy.predicted_ms:.1f}"
        return f"{policy.iteration_ms.median:.1f}{'?' * (not policy.trusted)}" if policy.iteration_ms else "-"

    rows = []
    for point in sweep.points:
        cells = {policy.name: cell(policy) for policy in point.policies}
        rows.append(
            [point.id, point.series, format_rate(point.rate_bps), *(cells.get(name, "-") for name in names)]
        )
    show_table(["point", "series", "rate", *names], rows, numeric=range(2, 3 + len(names)))
    show()
    show(f"These are {sweep.basis} ms for an iteration.{' A question mark is untrusted.' * measured} {NO_CLAIMS}")


def show_parallel(stored: Prediction | Result) -> None:
    if not (summary := stored.workload.parallel):
        return
    show()
    show(terms_caption(summary))
    show_table(TERM_HEADERS, term_rows(summary), numeric=range(1, 5))
    hosts, totals = stored.scenario.jobs[0].hosts, total_bytes(summary)
    if isinstance(stored, Result):
        if text := against_formulas(stored):
            show(text)
    elif len(hosts) > _MOST_HOSTS:
        show(f"The predicted traffic between {len(totals)} pairs of hosts is in --json, and in the report.")
    else:
        show()
        show("Predicted TCP payload in one iteration, in MB, from each row's host to each column's:")
        rows = [[a, *(f"{totals[a, b] / 1e6:,.1f}" if (a, b) in totals else "-" for b in hosts)] for a in hosts]
        show_table(["", *hosts], rows, numeric=range(1, len(hosts) + 1))
