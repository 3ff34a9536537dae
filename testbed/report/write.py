"""From stored results to report.html and exported figures."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from testbed.analysis.store import RESULT
from testbed.core.errors import InputError, suggest
from testbed.report import files, words
from testbed.report.bench import bench_page
from testbed.report.comparison import comparison_page
from testbed.report.html import document
from testbed.report.page import Page
from testbed.report.plots.sheet import render
from testbed.report.read import read
from testbed.report.sweep import sweep_page
from testbed.schema.result import BenchResult
from testbed.schema.sweep import SweepResult

REPORT = "report.html"
FORMATS = ("svg", "pdf", "png")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Written:
    reports: list[Path] = field(default_factory=list)
    figures: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Each names a result that was left out, and says why."""


def write_report(
    folder: PathLike,
    *,
    out: PathLike | None = None,
    figures: PathLike | None = None,
    formats: Sequence[str] = ("svg",),
) -> Path:
    """Write the report of a stored result to `out`, or into its folder, and return its path.

    If `figures` names a folder, each figure is also written there in each of the formats. Raises InputError.
    """
    written = write_reports([folder], out=out, figures=figures, formats=formats)
    if written.problems:
        raise InputError(written.problems[0])
    return written.reports[0]


def write_reports(
    folders: Sequence[PathLike],
    *,
    out: PathLike | None = None,
    figures: PathLike | None = None,
    formats: Sequence[str] = ("svg",),
) -> Written:
    """All go into `out`, or else each into its own folder. One that cannot be read does not stop the others."""
    formats = [formats] if isinstance(formats, str) else list(dict.fromkeys(formats))
    _check(folders, out, figures, formats)
    sources = list(dict.fromkeys(Path(folder).expanduser() for folder in folders))
    together = None if out is None else Path(out).expanduser()
    if together:
        files.check_replaceable(together)
    written, pages = Written(), {}
    for number, source in enumerate(sources, 1):
        prefix = f"{number}-{words.slug(_beside(source).absolute().parent.name)}-" if len(sources) > 1 else ""
        try:
            page = _page(source, together or _beside(source))
            if not together:
                files.check_replaceable(_beside(source))
                files.replace(_beside(source), document([page], []).encode(), "--out")
                written.reports.append(_beside(source))
            pages[prefix] = page
        except InputError as error:
            written.problems.append(str(error))
    if together and pages:
        files.replace(together, document(list(pages.values()), written.problems).encode(), "--out")
        written.reports.append(together)
    if figures is not None:
        for prefix, page in pages.items():
            written.figures.extend(_export(page, Path(figures).expanduser(), prefix, formats))
    return written


def _check(
    folders: Sequence[PathLike], out: PathLike | None, figures: PathLike | None, formats: Sequence[str]
) -> None:
    if "" in folders:
        raise InputError("a result's folder is empty text: name it, or give . for the current one")
    for flag, path in (("--out", out), ("--figures", figures)):
        if path == "":
            raise InputError(f"{flag} is empty: give a path, or leave it out")
    if unknown := [format for format in formats if format not in FORMATS]:
        raise InputError(f"--format: unknown format {unknown[0]!r}. {suggest(unknown[0], FORMATS)}")


def _beside(source: Path) -> Path:
    if os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        return source / REPORT
    return source.parent / (REPORT if source.name == RESULT else f"{source.stem}.html")


def _page(source: Path, report: Path) -> Page:
    stored = read(source)
    try:
        where = Path(os.path.relpath(source.resolve(), report.parent.resolve())).as_posix()
    except ValueError:  # on another drive
        where = str(source.resolve())
    if isinstance(stored, SweepResult):
        return sweep_page(stored, where)
    return bench_page(stored, where) if isinstance(stored, BenchResult) else comparison_page(stored, where)


def _export(page: Page, folder: Path, prefix: str, formats: Sequence[str]) -> list[Path]:
    paths = []
    for chart in page.charts:
        for format in formats:
            paths.append(folder / f"{prefix}{chart.name}.{format}")
            files.replace(paths[-1], render(chart.draw, format, salt=chart.name), "--figures")
    return paths
