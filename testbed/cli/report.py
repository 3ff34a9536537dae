"""testbed report"""

import json
from typing import Annotated

import typer

from testbed.cli.console import say, show
from testbed.cli.options import flag
from testbed.core.errors import InputError


def report(
    folders: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="Results of compare, predict, bench or sweep.")
    ],
    out: Annotated[
        str | None, flag("--out", "FILE", "One report of all the results (report.html in each folder).")
    ] = None,
    figures: Annotated[str | None, flag("--figures", "DIR", "Also write each figure into this folder.")] = None,
    formats: Annotated[
        list[str] | None, flag("--format", "svg|pdf|png", "Of those figures. Give it once for each (svg).")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the files' names as one JSON document.")] = False,
) -> None:
    """Write stored results as one HTML file that needs no network, and export its figures."""
    if formats and figures is None:
        raise InputError("--format is that of exported figures: name a folder for them with --figures")
    from testbed.report.write import write_reports  # no other command should wait for matplotlib

    written = write_reports(folders, out=out, figures=figures, formats=formats or ["svg"])
    if as_json:
        print(json.dumps({name: list(map(str, items)) for name, items in vars(written).items()}, indent=1))
    else:
        for path in written.reports:
            show(f"Wrote {path}")
        if written.figures:
            show(f"Wrote {len(written.figures)} figure{'s' * (len(written.figures) != 1)} into {figures}")
    for problem in written.problems:
        say(f"error: {problem}")
    if written.problems:
        raise typer.Exit(InputError.exit_status)
