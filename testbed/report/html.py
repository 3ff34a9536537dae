"""Pages in their full form, as one HTML document that has no script and asks for no other file."""

import re
from collections.abc import Sequence
from functools import cache

import jinja2
from markupsafe import Markup

from testbed.report.page import Chart, Full, Page, select
from testbed.report.sheet import render
from testbed.report.words import printable

SIGNATURE = '<meta name="generator" content="allreduce-testbed">'


def document(pages: Sequence[Page], problems: Sequence[str]) -> str:
    template = _environment().get_template("report.html.j2")
    return printable(template.render(pages=pages, problems=problems, signature=Markup(SIGNATURE)))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("testbed.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Full=Full, in_form=select)
    environment.filters.update(kind=lambda block: type(block).__name__, svg=_inline)
    return environment


def _inline(chart: Chart, page: int) -> Markup:
    """A chart as SVG, whose text matplotlib has escaped, and without the groups' ids, which would repeat."""
    svg = render(chart.draw, "svg", salt=f"{page}/{chart.name}").decode()
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]))
