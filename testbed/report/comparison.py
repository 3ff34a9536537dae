"""The page of a comparison, measured or predicted: its list of sections, its verdict and its times."""

from collections.abc import Mapping, Sequence
from functools import partial

from testbed.analysis.statistics import TIE
from testbed.analysis.verdict import PolicyRoles
from testbed.report import words
from testbed.report.page import (
    Blocks,
    Brief,
    Bullets,
    Cell,
    Chart,
    Full,
    InForms,
    Page,
    Paragraph,
    Section,
    Table,
    marked,
)
from testbed.report.sections.gain import gain, is_bounded
from testbed.report.sections.lossy import lossy
from testbed.report.sections.setup import network, real_hosts, reproduce, setup
from testbed.report.sections.shares import shares
from testbed.report.sections.sharing import sharing
from testbed.report.sections.split import split_model
from testbed.report.sections.timelines import packets, timelines
from testbed.report.sections.training import training
from testbed.report.sections.trust import NOT_MEASURED, caveats, trust
from testbed.report.sheet import ALARM, INK, MUTED, PREDICTED, Entry, Sheet, Style, key, swatch
from testbed.schema.result import Interval, PolicyPrediction, PolicyResult, Prediction, Result, Verdict
from testbed.workloads import workload_of

_INTERVALS = (
    "Intervals are over independent repeats. They cover noise from run to run, and not a bias of the set-up."
)
_LOWER_BOUND = " The lower bound is a closed form: no policy that computes the same update can be faster."
_MEASURED: Style = {"facecolor": "#a9c4de", "edgecolor": "none"}
_UNTRUSTED: Style = {"facecolor": "white", "edgecolor": ALARM, "hatch": "xxxx", "linewidth": 0.6}
_SIMULATED: Style = {"facecolor": "white", "edgecolor": MUTED, "linestyle": "--", "linewidth": 0.7}
_INTERVAL: Style = {"color": INK, "linewidth": 1.0, "marker": "|", "markersize": 5, "zorder": 4}
_BOUND: Style = {"color": INK, "linewidth": 0.8, "linestyle": ":", "zorder": 3}


def comparison_page(stored: Result | Prediction, where: str = ".") -> Page:
    """All that is said of a comparison. `where` is the path from the report to the result."""
    jobs = stored.scenario.jobs
    kind, subtitle = "Prediction", f"{network(stored.scenario.topology)}."
    if isinstance(stored, Result):
        kind = f"Measured comparison, on the {stored.clock} clock"
        if stored.hosts:
            kind = f"Measured on real hosts, {'shaped' if stored.hosts.shaped else 'not shaped'}"
            subtitle = f"The network as stated: {subtitle}"
    names = [job.name for job in jobs]
    return Page(
        kind=kind,
        title=f"{len(jobs)} jobs: {words.listed(names)}" if jobs[1:] else workload_of(jobs[0]).description,
        subtitle=subtitle + " Compute times are estimates." * any(job.workload.estimated for job in jobs),
        sections=[
            Full(Section("Real hosts", real_hosts(stored))),
            Section("Verdict" if isinstance(stored, Result) else "Predicted verdict", verdict(stored)),
            Section("Times", times(stored)),
            Section("Lossy policies", lossy(stored)),
            Section("Parallelism", split_model(stored)),
            Section("Sharing the network", sharing(stored)),
            Full(Section("Timelines", timelines(stored))),
            Full(Section("Packets", packets(stored))),
            Section("Training", training(stored)),
            Full(Section("Gain against ratio", gain(stored))),
            Full(Section("Share against knowledge", shares(stored))),
            Section("Trust", trust(stored)),
            Full(Section("Reproduce", reproduce(stored, where))),
            Section("Setup", setup(stored)),
        ],
    )


def verdict(stored: Result | Prediction) -> Blocks:
    """The answer in words, after anything that limits it."""
    yield from caveats(stored) if isinstance(stored, Result) else [NOT_MEASURED]
    sentences = stored.verdict.sentences
    if text := answer(_by_outcome(stored.verdict), measured=isinstance(stored, Result)):
        yield Paragraph(text, "answer")
    elif len(stored.scenario.jobs) == 1 or len(sentences) == 1:
        yield from (Paragraph(sentence, "answer") for sentence in sentences[:1])
        sentences = sentences[1:]
    if sentences:
        yield Bullets(sentences)


def answer(named: Mapping[str, Sequence[str]], *, measured: bool) -> str | None:
    """The answer in one sentence, if there is one. `named` has every model-blind policy under its outcome.

    All of them are named, so that the best never speaks for the others.
    """
    supported, refuted, unknown = (
        words.listed(named[outcome]) if named.get(outcome) else ""
        for outcome in ("supported", "refuted", "inconclusive")
    )
    lead = f"{'Without' if measured else 'Predicted: without'} knowing the model, the network"
    most = "most of the gain of scheduling"
    if supported:
        text = f"{lead} gets {most} with {supported}" + (f", but not with {refuted}." if refuted else ".")
    elif refuted:
        text = f"{lead} does not get {most} with {refuted}."
    else:
        return f"Whether the network gets {most} is inconclusive for {unknown}." if unknown else None
    return text + (f" It is inconclusive for {unknown}." if unknown else "")


def _by_outcome(verdict: Verdict) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for name, each in verdict.policies.items():
        if each.outcome and each.model_blind and (verdict.rival_gain or 0.0) >= TIE:
            share = f" ({words.percent(each.share)})" * (each.outcome != "inconclusive")
            named.setdefault(each.outcome, []).append(name + share)
    return named


def times(stored: Result | Prediction) -> Blocks:
    """Each policy's iteration time, measured beside predicted."""
    if len(stored.scenario.jobs) > 1:
        yield Paragraph(f"These are the times of the first job, {stored.scenario.jobs[0].name}.")
    yield times_chart(stored)
    yield from _measured(stored) if isinstance(stored, Result) else _predicted(stored)
    if names := [policy.name for policy in stored.policies if not policy.lossless]:
        yield Full(
            Paragraph(f"Lossy, and so apart from the verdict and its bounds: {words.listed(names)}.", "aside")
        )


def _measured(result: Result) -> Blocks:
    base = next(policy for policy in result.policies if policy.name == result.speedup_over)
    headers: list[InForms[str]] = ["Policy", "Time (ms)", "95% interval", f"Speed-up over {base.name}"]
    headers += ["Predicted (ms)", Full("Difference"), Brief("Knows"), Brief("Trusted")]
    rows = [
        [policy.name, *_figures(policy, base), _knows(policy), "yes" if policy.trusted else "NO"]
        for policy in result.policies
    ]
    yield Table(headers, rows, numeric=range(1, 6))
    narrow = [each.name for each in result.policies if each.iteration_ms and each.iteration_ms.over == "iterations"]
    if narrow:
        yield Paragraph(
            f"With one repeat of {words.listed(narrow)}, any interval is too narrow to publish.", "notice"
        )
    else:
        yield Full(Paragraph(_INTERVALS, "aside"))
    yield Brief(Paragraph("The predictions are idealised."))


def _figures(policy: PolicyResult, base: PolicyResult) -> list[Cell]:
    if (own := policy.iteration_ms) is None:
        return ["did not run", words.NONE, words.NONE, words.ms(policy.predicted_ms), words.NONE]
    return [
        marked(words.ms(own.median), policy.trusted),
        marked(words.interval(own), policy.trusted),
        marked(words.factor(policy.speedup), policy.trusted and base.trusted),
        words.ms(policy.predicted_ms),
        marked(words.error(own.median / policy.predicted_ms - 1), policy.trusted),
    ]


def _predicted(prediction: Prediction) -> Blocks:
    named = {policy.name: policy for policy in prediction.policies}
    base = named[PolicyRoles(prediction.scenario.policies).baseline or prediction.policies[0].name]
    rows = [
        [name, words.ms(policy.predicted_ms), words.factor(base.predicted_ms / policy.predicted_ms), _knows(policy)]
        for name, policy in named.items()
    ]
    yield Table(["Policy", "Predicted (ms)", f"Predicted speed-up over {base.name}", Brief("Knows")], rows, (1, 2))
    if text := workload_of(prediction.scenario.jobs[0]).describe_closed_forms(prediction):
        yield Brief(Paragraph(text))


def _knows(policy: PolicyPrediction) -> str:
    return words.knows(policy.knows) + " (lossy)" * (not policy.lossless)


def times_chart(stored: Result | Prediction) -> Chart:
    bound_ms = stored.closed_forms.optimal_by_layer_ms if is_bounded(stored.scenario) else None
    caption = "Predicted time of one iteration."
    if isinstance(stored, Result):
        caption = "One iteration in the scenario's own time, as the median of the repeats."
    caption += " Shorter is better." + _LOWER_BOUND * bool(bound_ms)
    return Chart("times", caption, partial(_draw_times, stored=stored, bound_ms=bound_ms))


def _draw_times(sheet: Sheet, stored: Result | Prediction, bound_ms: float | None) -> None:
    """A bar for each policy, with its interval and its prediction."""
    policies, jobs, measured = stored.policies, stored.scenario.jobs, isinstance(stored, Result)
    (axes,) = sheet.panels(0.55 + 0.27 * len(policies))
    ran: list[tuple[Interval, bool]] = []
    for row, policy in enumerate(policies):
        text, colour = "did not run", INK
        if not isinstance(policy, PolicyResult):
            axes.barh(row, policy.predicted_ms, 0.56, **_SIMULATED)
            text = f"{words.ms(policy.predicted_ms)} predicted"
        else:
            axes.plot(policy.predicted_ms, row - 0.34, zorder=5, **PREDICTED)
            if own := policy.iteration_ms:
                ran.append((own, policy.trusted))
                axes.barh(row, own.median, 0.56, **(_MEASURED if policy.trusted else _UNTRUSTED))
                if own.low is not None and own.high is not None:
                    axes.plot([own.low, own.high], [row, row], **_INTERVAL)
                text = words.ms(own.median) + " UNTRUSTED" * (not policy.trusted)
                colour = INK if policy.trusted else ALARM
        axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", color=colour)
    if bound_ms:
        axes.axvline(bound_ms, **_BOUND)
    axes.set_yticks(range(len(policies)), [sheet.label(policy.name) for policy in policies])
    axes.set_ylim(len(policies) - 0.5, -0.65)
    axes.set_xlim(left=0)
    of_job = f" of {sheet.label(jobs[0].name)}" if jobs[1:] else ""
    axes.set_xlabel(f"{'Iteration' if measured else 'Predicted iteration'} time{of_job} (ms)")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")

    entries: list[Entry] = []
    if any(trusted for _, trusted in ran):
        entries.append((swatch(**_MEASURED), "measured"))
    if not all(trusted for _, trusted in ran):
        entries.append((swatch(**_UNTRUSTED), "untrusted"))
    if overs := {own.over for own, _ in ran if own.high is not None}:
        text = "95% interval" + " of one repeat" * ("iterations" in overs)
        entries.append((key({**_INTERVAL, "marker": ""}), text))
    entries.append((key(PREDICTED) if measured else swatch(**_SIMULATED), "predicted"))
    if bound_ms:
        entries.append((key(_BOUND), "lower bound"))
    sheet.legend(entries, columns=5)
