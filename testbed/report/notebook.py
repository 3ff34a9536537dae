"""The results that the Python API returns: the stored records, which can also show themselves.

The records of `schema` import no behaviour, so each public class is a subclass here with the same fields. Their
methods import what they need, since a script that only reads a figure should not wait for a page.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, cast

from testbed.core.errors import InputError, suggest
from testbed.core.record import Record
from testbed.report import words
from testbed.report.page import Block, Chart, Full, Page, Paragraph, Table, select
from testbed.report.read import Reported
from testbed.report.sheet import check_width, make_figure
from testbed.schema import result as stored
from testbed.schema import sweep as swept

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ANSWERS = ("warning", "notice", "advice", "answer")
"""The paragraphs of a verdict that a notebook shows."""
_NAMES_SHOWN = 3


class _Shown(Record):
    """What all kinds of result can do."""

    @classmethod
    def _of(cls, record: Record) -> Self:
        return cast(Self, cls.model_construct(record.model_fields_set, **dict(record)))

    def to_dataframe(self) -> Any:
        """The result as a tidy `pandas.DataFrame`. Filter measured rows on `trusted`. This needs pandas."""
        from testbed.report.frames import data_frame

        return data_frame(cast(Reported, self))

    def figure(self, name: str | None = None, *, width: str = "page", against: str | None = None) -> "Figure":
        """One of the report's figures as a new matplotlib figure, by default the first. Raises InputError.

        `width` is "page" or "column". `against` is the axis that a sweep is drawn against. The figure's `caption`
        explains its marks.
        """
        names = []
        for chart in self._page(against).each_chart():
            if name in (None, chart.name):
                return _drawn(chart, width)
            names.append(chart.name)
        raise InputError(
            f"this result has no figure {name!r}. {suggest(name, names)}" if name else "there is no figure"
        )

    def figures(self, *, width: str = "page", against: str | None = None) -> dict[str, "Figure"]:
        """All of the report's figures by their names, with the options of `figure`."""
        return {chart.name: _drawn(chart, width) for chart in self._page(against).each_chart()}

    def _page(self, against: str | None = None) -> Page:
        from testbed.report.write import page_of

        if against is not None and not isinstance(self, SweepResult):
            raise InputError("only a sweep has axes to be drawn against")
        return page_of(cast(Reported, self), against=against)

    def _repr_html_(self) -> str:
        """For Jupyter: the answer with all that limits it, and the tables of times."""
        from testbed.report.write import from_template

        page, folder = self._page(), getattr(self, "folder", "")
        return from_template("notebook.html.j2", page=page, blocks=_in_brief(page), stored=folder and repr(folder))

    def _facts(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return words.printable(f"<{type(self).__name__}: {'; '.join(filter(None, self._facts()))}>")

    __str__ = __repr__


class Prediction(_Shown, stored.Prediction):
    """What the simulator predicts. Nothing in it was measured."""

    def _facts(self) -> list[str]:
        return [*_compared(self), _span([policy.predicted_ms for policy in self.policies], "predicted")]


class Result(_Shown, stored.Result):
    """A measured comparison."""

    def _facts(self) -> list[str]:
        ran = [(policy, policy.iteration_ms) for policy in self.policies if policy.iteration_ms]
        times = _span([times.median for policy, times in ran if policy.trusted], "measured")
        return [*_compared(self), times, *_flaws(self.status, [each.name for each, _ in ran if not each.trusted])]


class BenchResult(_Shown, stored.BenchResult):
    """One collective, measured at several sizes."""

    def _facts(self) -> list[str]:
        doubted = sum(not row.trusted for row in self.rows)
        return [
            f"{self.collective} on {self.workers} workers",
            words.count(len(self.rows), "size"),
            _span([row.ms for row in self.rows if row.trusted], "measured"),
            *_flaws(self.status, [words.count(doubted, "size")] * bool(doubted)),
        ]


class SweepResult(_Shown, swept.SweepResult):
    """Comparisons over a grid of settings, measured or predicted."""

    def _facts(self) -> list[str]:
        from testbed.report.overview import axes_in_words

        doubted = sum(point.trusted is False for point in self.points)
        flaws = _flaws(self.status, [words.count(doubted, "point")] * bool(doubted))
        return [f"{words.count(len(self.points), 'point')}, {self.basis}", axes_in_words(self), *flaws]


_PUBLIC: dict[type, type[_Shown]] = {
    kind.__bases__[1]: kind for kind in (Prediction, Result, BenchResult, SweepResult)
}


def public(record: object) -> Any:
    """A record as its public class, if it has one."""
    kind = _PUBLIC.get(type(record))
    return kind._of(cast(Record, record)) if kind else record


def _drawn(chart: Chart, width: str) -> "Figure":
    figure = make_figure(chart.draw, check_width(width), chart.name)
    figure.caption = chart.caption
    return figure


def _in_brief(page: Page) -> Iterator[Block]:
    """The blocks of the sections that a page marks for notebooks. Of a verdict, only its leading lines are kept."""
    sections = select(page.sections, Full)
    for section in (section for section in sections if section.in_notebook):
        blocks: list[Block] = select(section.blocks, Full)
        for block in blocks:
            if section.in_notebook == "answer":
                if isinstance(block, Paragraph) and block.style in _ANSWERS:
                    yield block
            elif isinstance(block, Paragraph | Table):
                yield block


def _compared(record: stored.Prediction | stored.Result) -> list[str]:
    job, *others = record.scenario.jobs
    subject = f"{len(others) + 1} jobs" if others else f"{job.workload.name:.40} on {job.workers} workers"
    return [subject, f"{len(record.policies)} polic{'ies' if record.policies[1:] else 'y'}"]


def _span(times_ms: list[float], basis: str) -> str:
    return f"{words.span(times_ms, words.ms)} ms, {basis}" if times_ms else ""


def _flaws(status: stored.Status, untrusted: list[str]) -> list[str]:
    names = ", ".join(f"{name:.30}" for name in untrusted[:_NAMES_SHOWN])
    more = f" and {len(untrusted) - _NAMES_SHOWN} more" * (len(untrusted) > _NAMES_SHOWN)
    return [status.upper() * (status != "complete"), f"UNTRUSTED: {names}{more}" * bool(untrusted)]
