"""One comparison among its predicted neighbours."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from testbed.analysis.verdict import PolicyRoles
from testbed.report import words
from testbed.report.curves import NoCurveError, curve_around, ratio_of
from testbed.report.page import Block, Chart, Paragraph
from testbed.report.plots.gain import draw_gain
from testbed.report.plots.looks import Look, Named, looks_of
from testbed.report.sections.times import is_bounded
from testbed.report.trends import Sample, Trend
from testbed.schema.result import Prediction, Result

BOUNDS = (
    "The shading begins at the most that any schedule with the same update can gain over the predicted time. "
    "The bounds are closed forms, which leave out delay."
)
NO_BASE = Paragraph("There is no gain to draw, which needs serial or overlap and another policy.", "aside")
_SAME = 0.01


def gain(stored: Result | Prediction) -> Iterator[Block]:
    scenario, ratio = stored.scenario, ratio_of(stored)
    if scenario.jobs[0].parallel:  # its curves and bounds are those of data parallelism
        return
    cast, looks = PolicyRoles(scenario.policies), without_controls(stored.policies)
    if not (
        bases := [base for base in (cast.serial, cast.baseline) if base and looks.keys() - {base, cast.serial}]
    ):
        yield NO_BASE
        return
    try:
        curve = curve_around(stored, {*looks, *bases})
    except NoCurveError as reason:
        yield Paragraph(f"There are no predicted curves: {reason}.", "aside")
        return
    samples = []
    if isinstance(stored, Result):
        measured = {policy.name: policy.iteration_ms for policy in stored.policies if policy.iteration_ms}
        samples = [Sample(ratio, measured, frozenset(policy.name for policy in stored.policies if policy.trusted))]
    servers = scenario.jobs[0].servers > 0
    trends = [
        Trend(
            curve=curve,
            samples=samples,
            over=base,
            serial=cast.serial,
            servers=servers,
            bounded=is_bounded(scenario),
            own_ratio=ratio,
        )
        for base in bases
    ]
    caption = (
        f"This scenario's ratio is {ratio:.3g}. The curves join {len(curve.ratios)} predictions for the same "
        "model and network, with faster or slower compute."
        + " Only the points were measured." * bool(samples)
        + f" {BOUNDS}" * is_bounded(scenario)
        + " Controls are left out." * (len(looks) < len(stored.policies))
    )
    yield Chart("gain", caption, partial(draw_gain, trends=trends, looks=looks, columns=len(trends), alike=False))
    at = curve.ratios.index(ratio)
    now_ms = {name: times_ms[at] for name, times_ms in curve.predicted_ms.items()}
    then_ms = {policy.name: policy.predicted_ms for policy in stored.policies}
    if changed := [name for name in now_ms if abs(now_ms[name] / then_ms[name] - 1) > _SAME]:
        text = "The curves are from this release's model, which differs from the stored prediction for"
        yield Paragraph(f"{text} {words.listed(changed)}.", "notice")


def without_controls(policies: Iterable[Named]) -> Mapping[str, Look]:
    """A control's curve lies on that of the policy that it is the control for."""
    roles = {policy.name: policy for policy in policies}
    looks = looks_of(roles.values())
    if not any(policy.role == "network" for policy in roles.values()):
        return looks
    return {name: look for name, look in looks.items() if roles[name].role != "control"}
