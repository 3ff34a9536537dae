"""Sweeps and their plans, for people."""

import json

from testbed.analysis.sweep.gains import only_lossy, races, rival_speedup
from testbed.cli.console import show, show_table
from testbed.cli.parallel import show_times
from testbed.core.units import format_duration, format_rate
from testbed.experiments.sweep.ledger import name_clocks
from testbed.experiments.sweep.plan import Plan
from testbed.schema.result import Machine
from testbed.schema.sweep import Point, Study, SweepResult

_MOST_POINTS = 100
_MOST_FINDINGS = 24


def show_plan(plan: Plan, *, as_json: bool) -> None:
    expected = plan.expected if plan.scenarios else {}
    total_s = _duration_s(plan) if expected else 0.0
    points = [
        (point, own.seconds, own.problem) if (own := expected.get(point.id)) else (point, 0.0, point.error)
        for point in plan.ledger.points.values()
    ]
    if as_json:
        keys = {"id", "series", "name", "settings", "ratio", "rate_bps", "status"}
        listed = [
            {**point.model_dump(mode="json", include=keys), "expected_s": seconds, "problem": problem}
            | {"clock": expected[point.id].clock if point.id in expected else point.clock}
            for point, seconds, problem in points
        ]
        print(
            json.dumps(
                {"kind": "sweep-plan", "left": len(expected), "expected_s": total_s, "points": listed}, indent=1
            )
        )
        return
    rows = [
        [*_where(point), format_duration(round(seconds)) if seconds else "refused" if problem else point.status]
        for point, seconds, problem in points
    ]
    show_table(["point", "series", "ratio", "rate", "expected"], rows, numeric=(2, 3, 4))
    show()
    for problem in [
        *plan.ledger.unreadable,
        *(f"{point.name} will fail: {why}" for point, _, why in points if why),
    ]:
        show(problem, bullet="- ")
    if plan.scenarios:
        count = f"{len(expected)} of {len(points)} points to measure, in about {format_duration(round(total_s))}"
        show(count + (f", on {name_clocks(plan.clocks)}." if expected else ".") + " Nothing was run or stored.")
        if "virtual" in plan.clocks:
            show(
                "A point on the virtual clock is listed with its time on one core of a 2.6 GHz Xeon. "
                "The total is for as many cores as are here."
            )
        if "real" in plan.clocks:
            show(
                "Times on the real clock are for two idle cores of a 2.6 GHz Xeon. "
                "Retries of untrusted runs come on top."
            )
    else:
        show(f"{len(points):,} points to predict. Nothing was stored.")


def _duration_s(plan: Plan) -> float:
    from testbed.experiments.sweep.run import Local  # a predicted sweep should not wait for the runner's imports

    return Local(plan, show).left_s()


def show_sweep(sweep: SweepResult) -> None:
    show()
    if len(sweep.points) <= _MOST_POINTS:
        split = any(series.split for series in sweep.series)
        (show_times if split else _show_races if only_lossy(sweep) else _show_points)(sweep)
    else:
        show(f"There are too many points to list: see {'points.csv' if sweep.folder else '--json or --out'}.")
    show()
    for sentence in sweep.sentences:
        show(sentence)
    for study in () if only_lossy(sweep) else sweep.studies:
        if study.machine is not None and len(sweep.machines) > 1:
            show()
            clock, kernel = sweep.clock_of(study.machine)
            guest = f"Linux {kernel}, as a guest of " * (clock == "virtual")
            show(f"On {sweep.place(study.machine)}: {guest}{_machine(sweep.machines[study.machine])}")
        _show_study(study)
    if sweep.folder:
        show()
        show(f"Stored in {sweep.folder}")


def _show_points(sweep: SweepResult) -> None:
    measured, several = sweep.basis == "measured", sweep.several_machines
    networks = list(
        {each.name: None for point in sweep.points for each in point.policies if each.role == "network"}
    )
    rows = []
    for point in sweep.points:
        gains = [rival_speedup(point, over, sweep.basis) for over in (point.serial, point.baseline)]
        shares = {each.name: each.share if measured else each.predicted_share for each in point.policies}
        trust = point.status if point.trusted is None else "yes" if point.trusted else "NO"
        rows.append(
            [
                *_where(point),
                *(f"{gain.value:.2f}x" if gain else "-" for gain in gains),
                *("-" if (part := shares.get(name)) is None else f"{part:z.0%}" for name in networks),
                *[trust] * measured,
                *["-" if point.machine is None else str(point.machine + 1)] * several,
            ]
        )
    headers = ["point", "series", "ratio", "rate", "serial", "overlap", *networks, *["trusted"] * measured]
    headers += ["machine"] * several
    show_table(headers, rows, numeric=range(2, 6 + len(networks)))
    show()
    show(
        f"These are the rival's {sweep.basis} speed-ups over serial and overlap, and each network policy's share "
        "of its gain over overlap. A dash means that no gain was found, or that the figure cannot be trusted."
    )


def _show_races(sweep: SweepResult) -> None:
    rows = []
    for point, winner, time_ms, behind, trusted in races(sweep.points, sweep.basis):
        second = min(behind, key=behind.__getitem__)
        figures = [f"{time_ms:.1f}" + " untrusted" * (not trusted), f"{second} {behind[second]:+z.1%}"]
        rows.append([point.series, format_rate(point.rate_bps), winner, *figures])
    show_table(["series", "rate", "fastest", f"{sweep.basis} ms", "next"], rows, numeric=(1, 3))
    show()
    show("The fastest is among those that do not switch. All are lossy, so the study's claims are not judged.")


def _show_study(study: Study) -> None:
    for claim in study.claims:
        show()
        show(f"({claim.key}) {claim.statement}.")
        show(" ".join(claim.sentences))
        if len(claim.findings) <= _MOST_FINDINGS:
            for finding in claim.findings:
                show(finding.sentence, bullet="- ")
    if study.accuracy:
        show()
        show(" ".join(study.accuracy.sentences))


def _where(point: Point) -> list[str]:
    return [point.id, point.series, f"{point.ratio:.3g}", format_rate(point.rate_bps)]


def _machine(machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return f"{machine.cores} cores of {machine.processor}, Linux {machine.kernel}, {versions}."
