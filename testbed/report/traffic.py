"""Write what `analyze` found into a folder, as JSON and as figures."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from testbed.core.errors import InputError, suggest
from testbed.report import files, words
from testbed.report.plots.sheet import Sheet, render
from testbed.report.plots.traffic import draw_flows, draw_matrix, draw_throughput
from testbed.report.write import FORMATS
from testbed.schema.capture import Analyses

ANALYSIS = "analysis.json"
_FIGURES = {"matrix": draw_matrix, "flows": draw_flows, "throughput": draw_throughput}


def check(folder: Path, formats: Sequence[str]) -> None:
    """Before the work, which may be long."""
    if unknown := [format for format in formats if format not in FORMATS]:
        raise InputError(f"--format: unknown format {unknown[0]!r}. {suggest(unknown[0], FORMATS)}")
    if os.path.lexists(folder) and not os.path.isdir(folder):  # noqa: PTH112
        raise InputError(f"{folder} is no folder: choose another --out")
    _check_free([folder / ANALYSIS])


def write(folder: Path, found: Analyses, formats: Sequence[str]) -> list[Path]:
    figures: dict[Path, Callable[[Sheet], None]] = {}
    for number, seen in enumerate(found.captures, 1):
        prefix = f"{number}-{words.slug(seen.policy or Path(seen.file).stem)}-" if found.captures[1:] else ""
        for name, draw in _FIGURES.items():
            figures |= {folder / f"{prefix}{name}.{format}": partial(draw, seen=seen) for format in formats}
    _check_free(list(figures))
    files.replace(folder / ANALYSIS, f"{found.model_dump_json(indent=1)}\n".encode(), "--out")
    for path, figure in figures.items():
        files.replace(path, render(figure, path.suffix[1:], salt=path.stem), "--out")
    return list(figures)


def _check_free(paths: Sequence[Path]) -> None:
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} already exists: choose another --out")
