"""A page's full form: one HTML document that has no script and asks for no other file, and exported figures.

A reader never sees half of a file, and a report is never written over anything but an earlier report.
"""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from testbed.analysis.store import RESULT
from testbed.core.errors import InputError, suggest
from testbed.core.text import write_whole
from testbed.report import words
from testbed.report.bench import bench_page
from testbed.report.comparison import comparison_page
from testbed.report.page import Chart, Full, Page, select
from testbed.report.read import Reported, read
from testbed.report.sheet import Width, check_width, render
from testbed.report.sweep import sweep_page
from testbed.report.traffic import traffic_charts
from testbed.schema.capture import Analyses
from testbed.schema.result import BenchResult
from testbed.schema.sweep import SweepResult

REPORT = "report.html"
ANALYSIS = "analysis.json"
FORMATS = ("svg", "pdf", "png")
SIGNATURE = '<meta name="generator" content="allreduce-testbed">'
_HEAD_BYTES = 512
"""How much of a file is searched for a report's signature."""

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Written:
    reports: list[Path] = field(default_factory=list)
    figures: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """A sentence for each result that was left out, with the reason."""


def write_report(folder: PathLike, **options: Any) -> Path:
    """Write the report of one result, with the options of `write_reports`, and return its path."""
    written = write_reports([folder], **options)
    if written.problems:
        raise InputError(written.problems[0])
    return written.reports[0]


def write_reports(
    folders: Sequence[PathLike],
    *,
    out: PathLike | None = None,
    figures: PathLike | None = None,
    formats: Sequence[str] = ("svg",),
    width: str = "page",
    against: str | None = None,
) -> Written:
    """Write one report of all results to `out`, or else one beside each. A bad result does not stop the others.

    If `figures` names a folder, each figure is also written there in each of the formats, at this `width`.
    `against` is the axis that a sweep is drawn against.
    """
    formats = [formats] if isinstance(formats, str) else list(dict.fromkeys(formats))
    if "" in folders:
        raise InputError("a result's folder is empty text: name it, or give . for the current one")
    for flag, path in (("--out", out), ("--figures", figures)):
        if path == "":
            raise InputError(f"{flag} is empty: give a path, or leave it out")
    _check_formats(formats)
    exported = check_width(width)
    sources = list(dict.fromkeys(Path(folder).expanduser() for folder in folders))
    together = None if out is None else Path(out).expanduser()
    if together:
        _check_replaceable(together)
    written, pages = Written(), {}
    for number, source in enumerate(sources, 1):
        report = _beside(source)
        prefix = f"{number}-{words.slug(report.absolute().parent.name)}-" if len(sources) > 1 else ""
        try:
            page = _page(source, together or report, against)
            if not together:
                _check_replaceable(report)
                _replace(report, document([page]).encode(), "--out")
                written.reports.append(report)
            pages[prefix] = page
        except InputError as error:
            written.problems.append(str(error))
    if together and pages:
        _replace(together, document(list(pages.values()), written.problems).encode(), "--out")
        written.reports.append(together)
    if figures is not None:
        for prefix, page in pages.items():
            charts = _files(page.charts, Path(figures).expanduser(), prefix, formats)
            written.figures.extend(_export(charts, "--figures", exported))
    return written


def document(pages: Sequence[Page], problems: Sequence[str] = ()) -> str:
    """The HTML of these pages, under a warning for each result that was left out."""
    return from_template("report.html.j2", pages=pages, problems=problems)


def from_template(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("testbed.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Full=Full, in_form=select, signature=Markup(SIGNATURE))
    environment.filters.update(kind=lambda block: type(block).__name__, svg=_inline, prose=_prose)
    return words.printable(environment.get_template(name).render(values))


def _prose(text: str) -> Markup:
    """A sentence in which words between backticks, as the terminal shows them, are set as code."""
    return Markup(re.sub(r"(?<![\w`])`([^`\s][^`]*)`(?![\w`])", r"<code>\1</code>", str(escape(text))))


def _inline(chart: Chart, page: int) -> Markup:
    """A chart as SVG, whose text matplotlib has escaped, and without the groups' ids, which would repeat."""
    svg = render(chart.draw, "svg", salt=f"{page}/{chart.name}").decode()
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]))


def check_analysis_folder(folder: Path, formats: Sequence[str]) -> None:
    """Refuse what `write_analysis` would refuse, before the analysis, which may take long."""
    _check_formats(formats)
    if os.path.lexists(folder) and not os.path.isdir(folder):  # noqa: PTH112
        raise InputError(f"{folder} is no folder: choose another --out")
    _check_free([folder / ANALYSIS])


def write_analysis(folder: Path, found: Analyses, formats: Sequence[str], width: Width = "page") -> list[Path]:
    """Write what `analyze` found as JSON and as figures, and return the figures' paths."""
    charts: dict[Path, Chart] = {}
    for number, seen in enumerate(found.captures, 1):
        prefix = f"{number}-{words.slug(seen.policy or Path(seen.file).stem)}-" if found.captures[1:] else ""
        charts |= _files(traffic_charts(seen), folder, prefix, formats)
    _check_free(list(charts))
    _replace(folder / ANALYSIS, f"{found.model_dump_json(indent=1)}\n".encode(), "--out")
    return _export(charts, "--out", width)


def _check_formats(formats: Sequence[str]) -> None:
    if unknown := [format for format in formats if format not in FORMATS]:
        raise InputError(f"--format: unknown format {unknown[0]!r}. {suggest(unknown[0], FORMATS)}")


def _beside(source: Path) -> Path:
    if os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        return source / REPORT
    return source.parent / (REPORT if source.name == RESULT else f"{source.stem}.html")


def _page(source: Path, report: Path, against: str | None) -> Page:
    stored = read(source)
    try:
        where = Path(os.path.relpath(source.resolve(), report.parent.resolve())).as_posix()
    except ValueError:  # on another drive
        where = str(source.resolve())
    return page_of(stored, where, against)


def page_of(stored: Reported, where: str = ".", against: str | None = None) -> Page:
    """The page of any kind of result. Only a sweep has a use for `against`."""
    if isinstance(stored, SweepResult):
        return sweep_page(stored, where, against)
    return bench_page(stored, where) if isinstance(stored, BenchResult) else comparison_page(stored, where)


def _files(charts: Sequence[Chart], folder: Path, prefix: str, formats: Sequence[str]) -> dict[Path, Chart]:
    return {folder / f"{prefix}{chart.name}.{format}": chart for chart in charts for format in formats}


def _export(charts: Mapping[Path, Chart], flag: str, width: Width) -> list[Path]:
    for path, chart in charts.items():
        _replace(path, render(chart.draw, path.suffix[1:], chart.name, width), flag)
    return list(charts)


def _check_free(paths: Sequence[Path]) -> None:
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} already exists: choose another --out")


def _check_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    try:
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if not head or SIGNATURE.encode() in head:
                return
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Choose another --out") from None
    raise InputError(f"{path} exists and is no report, so it is left as it is: name another file with --out")


def _replace(path: Path, data: bytes, flag: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data, path.with_name(f".partial-report-{secrets.token_hex(4)}"))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place with {flag}") from None
