"""The costs that were measured before the runs, and what the schedulers planned."""

from collections.abc import Iterator

from pydantic import JsonValue

from testbed.core.units import format_size
from testbed.report import words
from testbed.report.page import Block, Paragraph, Table
from testbed.schema.result import PolicyPrediction, PolicyResult, Prediction, Result


def plans(stored: Result | Prediction) -> Iterator[Block]:
    rows = [
        [policy.name, ", ".join(_setting(*item) for item in _plan(policy).items())] for policy in stored.policies
    ]
    yield Table(["Policy", "Plan"], rows, folded="What each scheduler planned")
    for job, curves in stored.probed.items() if isinstance(stored, Result) else ():
        for curve in curves:
            of_job = f" of {job}" * (len(stored.scenario.jobs) > 1)
            yield Paragraph(
                f"All-reduces{of_job} on rail {curve.rail}, measured before the runs. Each is the best of "
                "three, and has passed no trust check. "
                f"The fitted start-up time is {words.ms(1000 * curve.startup_s)} ms."
            )
            rows = [
                [format_size(size), *(words.ms(1000 * seconds) for seconds in (alone_s, 2 * alone_s, pair_s))]
                for size, alone_s, pair_s in zip(curve.bytes, curve.alone_s, curve.pair_s, strict=True)
            ]
            yield Table(["Size", "Alone (ms)", "Twice that (ms)", "Two at once (ms)"], rows, numeric=range(4))


def _plan(policy: PolicyPrediction) -> dict[str, JsonValue]:
    return (policy.runs[0].jobs[0].plan if isinstance(policy, PolicyResult) and policy.runs else {}) or policy.plan


def _setting(key: str, value: JsonValue) -> str:
    if key.endswith("_bytes"):
        return f"{key.removesuffix('_bytes')} {format_size(value) if isinstance(value, int) else 'off'}"
    return f"{key.replace('_', ' ')} {f'{value:.3g}' if isinstance(value, float) else value}"
