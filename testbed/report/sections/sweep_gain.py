"""A sweep's speed-ups against the ratio of compute to communication."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from testbed.report.page import Block, Chart, Paragraph
from testbed.report.plots.gain import draw_gain, draw_pooled
from testbed.report.plots.listed import draw_listed
from testbed.report.sections.gain import BOUNDS, NO_BASE, without_controls
from testbed.report.series import Base, arranged, trends_of
from testbed.schema.sweep import Point, SweepResult

MOST_PANELS = 24
_CHARTS: dict[str, Base] = {"gain": "serial", "gain-over-overlap": "baseline"}
_MEASURED = "Points are measured, with bars from the opposite ends of both times' intervals. Lines are predicted."
_APART = " Predictions that lie far apart are not joined by lines, since a peak may lie between them."


def gain(sweep: SweepResult, points: Sequence[Point]) -> Iterator[Block]:
    policies = [policy for point in points for policy in point.policies]
    looks = without_controls(policies)
    controls = " Controls are left out." * any(policy.name not in looks for policy in policies)
    found = {
        name: [trend for trend in trends_of(sweep, points, over) if looks.keys() & trend.policies]
        for name, over in _CHARTS.items()
    }
    if not any(found.values()) and any(point.policies and point.ratio for point in points):
        yield NO_BASE
    for name, trends in found.items():
        if not trends:
            continue
        measured = any(trend.samples for trend in trends)
        lone = all(len(trend.curve.ratios) == 1 for trend in trends)
        if len(trends) > MOST_PANELS:
            kind = "measured" if measured else "predicted"
            caption = f"The {kind} speed-up over {trends[0].over} at every point of all {len(trends):,} series."
            pooled = trends_of(sweep, points, _CHARTS[name], curves=False)
            yield Chart(f"{name}-all", caption + controls, partial(draw_pooled, trends=pooled, looks=looks))
        elif lone:
            kind = "Measured" if measured else "Predicted"
            caption = f"{kind} speed-up over {trends[0].over}, with a row for each series.{controls}"
            yield Chart(name, caption, partial(draw_listed, trends=trends, looks=looks))
        if not lone:
            panels, columns = arranged(trends[:: math.ceil(len(trends) / MOST_PANELS)])
            caption = f"Speed-up over {trends[0].over}. {_MEASURED if measured else 'All of it is predicted.'}"
            caption += f" {BOUNDS}" * any(panel.bounded and panel.joined for panel in panels) + controls
            caption += _APART * any(not panel.joined for panel in panels)
            if len(trends) > MOST_PANELS:
                caption += f" These are {len(panels)} of the {len(trends):,} series, at even steps."
            yield Chart(name, caption, partial(draw_gain, trends=panels, looks=looks, columns=columns, alike=True))
    if idle := sum(not point.ratio for point in points):
        yield Paragraph(f"Points without any compute have no place on this axis: {idle:,}.", "aside")
