"""Judge the study's four claims from a sweep's points, and how well the simulator predicted those points.

docs/sweeps.md gives the rules.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from testbed.analysis.sweep import findings
from testbed.analysis.sweep.findings import some_names
from testbed.schema.sweep import Accuracy, Basis, Claim, ClaimOutcome, Finding, Miss, Point, Series, Study

CLOSE = 0.05
LEAST_NOISE = 0.005
"""The least noise that a time is allowed. An idle port may send 1 ms at once, 0.4% of the shortest iteration."""


def accuracy(series: Sequence[Series], points: Sequence[Point]) -> Accuracy | None:
    bounded = {each.name for each in series if each.bounded}
    errors, below = [], []
    for point in points:
        bound_ms = point.bounds.optimal_by_layer_ms
        for policy in point.policies:
            if not (policy.trusted and (times := policy.iteration_ms)):
                continue
            errors.append(_miss(point, policy.name, times.median, policy.predicted_ms))
            noise_ms = max((times.high or times.median) - times.median, LEAST_NOISE * bound_ms)
            if policy.lossless and point.series in bounded and times.median + noise_ms < bound_ms:
                below.append(_miss(point, policy.name, times.median, bound_ms))
    if not errors:
        return None
    outliers = sorted((miss for miss in errors if abs(miss.error) > CLOSE), key=lambda miss: -abs(miss.error))
    compared = {miss.point for miss in errors}
    found = Accuracy(
        compared=len(errors),
        median_error=statistics.median(abs(miss.error) for miss in errors),
        within_5_percent=1 - len(outliers) / len(errors),
        points=len(compared),
        points_within_5_percent=1 - len({miss.point for miss in outliers}) / len(compared),
        outliers=tuple(outliers),
        below_bound=tuple(sorted(below, key=lambda miss: miss.error)),
        sentences=(),
    )
    names = {point.series for point in points if point.id in compared}
    sentences = _sentences(found, sorted(names - bounded), checked=bool(names & bounded))
    return found.model_copy(update={"sentences": tuple(sentences)})


def _miss(point: Point, policy: str, measured_ms: float, expected_ms: float) -> Miss:
    return Miss(
        point=point.id,
        name=point.name,
        policy=policy,
        measured_ms=measured_ms,
        expected_ms=expected_ms,
        error=measured_ms / expected_ms - 1,
    )


def _sentences(found: Accuracy, unbounded: Sequence[str], *, checked: bool) -> Iterator[str]:
    yield (
        f"Against the model, the median error of {found.compared} trusted times is {found.median_error:.1%}, and "
        f"{found.within_5_percent:.1%} of them are within {CLOSE:.0%}. All trusted times are that close at "
        f"{found.points_within_5_percent:.1%} of {found.points} point{'s' * (found.points != 1)}."
    )
    if found.outliers:
        yield f"Further off: {_named(found.outliers)}."
    if found.below_bound:
        yield f"Below the lower bound by more than the noise, so wrong: {_named(found.below_bound)}."
    elif checked:
        yield "No trusted time beats its lower bound by more than the noise."
    if unbounded:
        yield (
            "The lower bound was not checked where the links change, compute has jitter, or costs were given: "
            f"{some_names(unbounded)}."
        )


def _named(misses: Sequence[Miss]) -> str:
    return some_names([f"{miss.policy} at {miss.name} ({miss.error:+.1%})" for miss in misses], 20)


Key = Literal["a", "b", "c", "d"]

STATEMENTS: dict[Key, str] = {
    "a": f"Scheduling gains at most {findings.BOUND:g}× over no overlap",
    "b": "The gain has one peak in the ratio of compute to communication, for every model",
    "c": f"Once overlap exists, little is left to gain: at most {findings.LITTLE - 1:.0%}",
    "d": "Network-layer methods that know nothing of the model get most of the gain",
}


def studies(series: Sequence[Series], points: Sequence[Point], basis: Basis) -> tuple[Study, ...]:
    if basis == "predicted":
        return (Study(basis=basis, claims=claims(series, points, basis)),)
    found = []
    for machine in sorted({point.machine for point in points if point.machine is not None}):
        own = [point for point in points if point.machine in (machine, None)]
        found.append(
            Study(basis=basis, machine=machine, claims=claims(series, own, basis), accuracy=accuracy(series, own))
        )
    return tuple(found)


def claims(series: Sequence[Series], points: Sequence[Point], basis: Basis) -> tuple[Claim, ...]:
    own: defaultdict[str, list[Point]] = defaultdict(list)
    for point in points:
        own[point.series].append(point)
    present = [(each, own[each.name]) for each in series if each.name in own and not each.split]
    if not present and any(each.split for each in series):
        return ()
    blind: defaultdict[tuple[str, str, bool], list[Point]] = defaultdict(list)
    for each, its in present:
        for point in its:
            for policy in point.policies:
                if policy.role == "network" and policy.lossless and not policy.knows:
                    blind[policy.name, each.buckets, each.servers > 0].append(point)
    bounds = [findings.bound(*pair, basis) for pair in present]
    peaks = [findings.one_peak(*pair, basis) for pair in present]
    left = [findings.little_left(*pair, basis) for pair in present]
    shares = [findings.most_of_it(*key, its, basis) for key, its in sorted(blind.items())]
    return (
        _claim("a", basis, bounds, [_tally(bounds), *_highest(bounds, "serial"), *_untested(present)]),
        _claim("b", basis, peaks, [_tally(peaks), *_concavity(peaks)]),
        _claim("c", basis, left, [_tally(left), *_highest(left, "overlap")]),
        _claim("d", basis, shares, list(_each_policy(shares))),
    )


def _claim(key: Key, basis: Basis, parts: Sequence[Finding], sentences: Sequence[str]) -> Claim:
    """Each claim is general, so one counterexample refutes it, and only agreement supports it."""
    seen = {part.outcome for part in parts}
    outcome: ClaimOutcome = (
        "refuted" if "refuted" in seen else "supported" if seen == {"supported"} else "inconclusive"
    )
    lead = f"{'Predicted, not measured' if basis == 'predicted' else 'Measured'}: {outcome}."
    return Claim(
        key=key,
        statement=STATEMENTS[key],
        outcome=outcome,
        sentences=(f"{lead} {sentences[0]}", *sentences[1:]),
        findings=tuple(parts),
    )


def _tally(parts: Sequence[Finding]) -> str:
    counts = Counter(part.outcome for part in parts)
    return (
        f"Of {len(parts)} series, it holds for {counts['supported']}, fails for {counts['refuted']} "
        f"and is open for {counts['inconclusive']}."
    )


def _highest(parts: Sequence[Finding], over: str) -> Iterator[str]:
    peaks = sorted((peak, part.subject) for part in parts if isinstance(peak := part.numbers.get("peak"), float))
    if peaks:
        text = f"At these points the largest speed-up over {over} is {peaks[-1][0]:.2f}× ({peaks[-1][1]})"
        yield text + (f", and the lowest peak is {peaks[0][0]:.2f}× ({peaks[0][1]})." if len(peaks) > 1 else ".")


def _untested(present: Sequence[tuple[Series, Sequence[Point]]]) -> Iterator[str]:
    if not any(series.servers for series, _ in present):
        yield "All-reduce alone cannot exceed 2×, so only a sweep with --servers puts this bound to the test."


def _concavity(parts: Sequence[Finding]) -> Iterator[str]:
    if known := [concave for part in parts if (concave := part.numbers.get("concave")) is not None]:
        yield (
            "The claim as published says concave, which is stronger. Beyond the noise, the curve is not concave "
            f"in {known.count(False)} of the {len(known)} series where that can be told."
        )


def _each_policy(parts: Sequence[Finding]) -> Iterator[str]:
    if not parts:
        yield "No model-blind network policy, such as net-fair, is among the policies."
    for outcome, verb in (("supported", "holds"), ("refuted", "fails"), ("inconclusive", "is open")):
        if subjects := [part.subject for part in parts if part.outcome == outcome]:
            yield f"It {verb} for {findings.some_names(subjects)}."
    if parts:
        yield "Each policy, bucket rule and architecture is judged apart, and the best of them is never taken."
