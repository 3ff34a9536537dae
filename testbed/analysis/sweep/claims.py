"""Judge the study's four claims from a sweep's points, and how well the simulator predicted those points.

A claim is made of findings: one for each series under (a) to (c), and one for each policy under (d).
docs/sweeps.md gives the rules.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import JsonValue

from testbed.analysis.sweep.gains import (
    Gain,
    Stretch,
    clearly_above,
    convex_ratios,
    falls_on_both_sides,
    in_order,
    rival_speedup,
    rivals_at,
    speedup,
    stretches,
    top,
    valleys,
)
from testbed.schema.result import Outcome
from testbed.schema.sweep import (
    Accuracy,
    Basis,
    Claim,
    ClaimOutcome,
    Finding,
    Miss,
    Point,
    PointPolicy,
    Series,
    Study,
)

BOUND = 3.0
LITTLE = 1.10
FEWEST_RATIOS = 5
NEAR_THE_PEAK = 1.15
ON_SERVERS = " on parameter servers"
WITH_CLIPPING = " under clipping"
CLOSE = 0.05
LEAST_NOISE = 0.005
"""The least noise that a time is allowed. An idle port may send 1 ms at once, 0.4% of the shortest iteration."""

Key = Literal["a", "b", "c", "d"]

STATEMENTS: dict[Key, str] = {
    "a": f"Scheduling gains at most {BOUND:g}× over no overlap",
    "b": "The gain has one peak in the ratio of compute to communication, for every model",
    "c": f"Once overlap exists, little is left to gain: at most {LITTLE - 1:.0%}",
    "d": "Network-layer methods that know nothing of the model get most of the gain",
}
_NEEDS_SERVERS = (
    "Where one lane fills the links, all-reduce alone cannot exceed 2×, "
    "so only a sweep with --servers puts this bound to the test."
)


def studies(series: Sequence[Series], points: Sequence[Point], basis: Basis) -> tuple[Study, ...]:
    if basis == "predicted":
        return (Study(basis=basis, claims=claims(series, points, basis)),)
    found = []
    for machine in sorted({point.machine for point in points if point.machine is not None}):
        own = [point for point in points if point.machine in (machine, None)]
        judged, checked = claims(series, own, basis), accuracy(series, own)
        found.append(Study(basis=basis, machine=machine, claims=judged, accuracy=checked))
    return tuple(found)


def claims(series: Sequence[Series], points: Sequence[Point], basis: Basis) -> tuple[Claim, ...]:
    own: defaultdict[str, list[Point]] = defaultdict(list)
    for point in points:
        own[point.series].append(point)
    present = [(each, own[each.name]) for each in series if each.name in own and not each.split]
    if not present and any(each.split for each in series):
        return ()
    blind: defaultdict[tuple[str, str, bool, bool], list[Point]] = defaultdict(list)
    for each, its in present:
        for point in its:
            for policy in point.policies:
                if policy.role == "network" and policy.lossless and not policy.knows:
                    blind[policy.name, each.buckets, each.servers > 0, each.clipped].append(point)
    bounds = [bound(*pair, basis) for pair in present]
    peaks = [one_peak(*pair, basis) for pair in present]
    left = [little_left(*pair, basis) for pair in present]
    shares = [
        most_of_it(policy, buckets, served, its, basis, clipped=clipped)
        for (policy, buckets, served, clipped), its in sorted(blind.items())
    ]
    untested = [] if any(each.servers for each, _ in present) else [_NEEDS_SERVERS]
    return (
        _claim("a", basis, bounds, [_tally(bounds), *_highest(bounds, "serial"), *untested]),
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
            yield f"It {verb} for {some_names(subjects)}."
    if parts:
        yield "Each policy, bucket rule and architecture is judged apart, and the best of them is never taken."


def bound(series: Series, points: Sequence[Point], basis: Basis) -> Finding:
    """Judge claim (a). A bound must hold for every policy, so here the fastest of them does count."""
    by_point = [
        in_order(
            speedup(point, policy.name, point.serial, basis)
            for policy in point.policies
            if policy.lossless and policy.name != point.serial
        )
        for point in points
    ]
    if not (gains := sorted(top(found) for found in by_point if found)):
        return _no_data(series, "serial and another policy", basis)
    peak, everything = top(gains), [gain for found in by_point for gain in found]
    text = f"The largest speed-up over serial is {_speedup(peak)}, by {peak.policy} at a ratio of {peak.ratio:.3g}."
    first = next(point for point in points if point.policies)
    higher = _passed_over(series, points, [each for each in first.policies if each.lossless], first.serial)
    text += _between(higher)
    outcome: ClaimOutcome = "inconclusive"
    if any(gain.low > BOUND for gain in everything):
        outcome = "refuted"
    elif any(gain.high > BOUND for gain in everything):
        text += f" An interval reaches beyond {BOUND:g}×."
    elif higher and higher.value > BOUND:
        text += f" That is beyond {BOUND:g}×, and needs a point of its own."
    elif not falls_on_both_sides(gains):
        text += " It does not clearly fall on both sides, so the peak may lie elsewhere."
    elif (missed := _missed(points, basis)) and clearly_above(missed, peak):
        text += (
            f" The model predicts {missed.value:.2f}× for {missed.policy} at a ratio of {missed.ratio:.3g}, "
            "which has no trusted time."
        )
    else:
        outcome = "supported"
    return _finding(series.name, outcome, text, **_numbers(peak, gains), policy=peak.policy)


def one_peak(series: Series, points: Sequence[Point], basis: Basis) -> Finding:
    """Judge claim (b), on the rival's speed-up over serial."""
    if not (gains := in_order(rival_speedup(point, point.serial, basis) for point in points)):
        return _no_data(series, "serial and a rival", basis)
    peak, dips, convex = top(gains), valleys(gains), convex_ratios(gains)
    text = f"The rival's speed-up over serial is highest at a ratio of {peak.ratio:.3g}, with {_speedup(peak)}"
    outcome: ClaimOutcome = "inconclusive"
    if dips:
        outcome, text = "refuted", f"{text}, and there is a second peak: it dips at {_some(dips)}."
    elif len(gains) < FEWEST_RATIOS:
        text += f". A shape needs {FEWEST_RATIOS} ratios, and this has {len(gains)}."
    elif not falls_on_both_sides(gains):
        text += ", but does not clearly fall on both sides."
    else:
        outcome, text = "supported", f"{text}, and that is its one peak."
    first = next(point for point in points if point.policies)
    text += _between(_passed_over(series, points, rivals_at(first), first.serial))
    if convex:
        text += f" It is not concave: it sags below a chord at {_some(convex)}."
    elif outcome == "supported":
        text += " No point sags below a chord by more than the noise, so it may be concave over these ratios."
    concave = False if convex else True if outcome == "supported" else None
    numbers = _numbers(peak, gains)
    return _finding(series.name, outcome, text, **numbers, valleys=[*dips], concave=concave, convex_at=[*convex])


def little_left(series: Series, points: Sequence[Point], basis: Basis) -> Finding:
    """Judge claim (c), on the rival's speed-up over the baseline."""
    if not (gains := in_order(rival_speedup(point, point.baseline, basis) for point in points)):
        return _no_data(series, "overlap and a rival", basis)
    peak, above = top(gains), stretches(gains, LITTLE)
    text = f"The rival's speed-up over overlap is highest at a ratio of {peak.ratio:.3g}, with {_speedup(peak)}."
    first = next(point for point in points if point.policies)
    on_curve = _on_curve(series, rivals_at(first), first.baseline)
    foreseen = stretches(on_curve, LITTLE) if on_curve else None
    if basis == "predicted" and foreseen is not None:  # which is the same, and closer than an interpolation
        text += f" It exceeds {LITTLE - 1:.0%} {_stretches(foreseen)}."
    else:
        text += f" It exceeds {LITTLE - 1:.0%} {_stretches(above)}{', by interpolation' * bool(above)}."
        text += "" if foreseen is None else f" The model predicts that it does {_stretches(foreseen)}."
    text += _between(_passed_over(series, points, rivals_at(first), first.baseline))
    outcome: ClaimOutcome = "inconclusive"
    if any(gain.low > LITTLE for gain in gains):
        outcome = "refuted"
    elif any(gain.high > LITTLE for gain in gains):
        text += f" An interval spans {LITTLE - 1:.0%}."
    elif not any(1 / NEAR_THE_PEAK <= gain.ratio / series.peak_ratio <= NEAR_THE_PEAK for gain in gains):
        text += f" No point is near {series.peak_ratio:g}, where the model puts the peak."
    elif any(not any(each.low <= gain.ratio <= each.high for gain in gains) for each in foreseen or ()):
        text += " No point lies there."
    else:
        outcome = "supported"
    return _finding(
        series.name,
        outcome,
        text,
        **_numbers(peak, gains),
        above_10_percent=[each._asdict() for each in above],
        predicted_above_10_percent=None if foreseen is None else [each._asdict() for each in foreseen],
    )


def most_of_it(
    policy: str, buckets: str, served: bool, points: Sequence[Point], basis: Basis, *, clipped: bool = False
) -> Finding:
    """Judge claim (d). A point without a trusted outcome counts for neither side, so against either majority."""
    outcomes: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
    shares = []
    for point in points:
        own = next(each for each in point.policies if each.name == policy)
        outcome, part = (
            (own.outcome, own.share) if basis == "measured" else (own.predicted_outcome, own.predicted_share)
        )
        outcomes[point.series][outcome or "inconclusive"] += 1
        shares += [] if part is None else [(part, point.name)]
    counts = sum(outcomes.values(), Counter[Outcome]())
    with_gain = counts.total() - counts["nothing-to-gain"]
    failing = [name for name, own_counts in outcomes.items() if _majority(own_counts) == "refuted"]
    median = statistics.median(part for part, _ in shares) if shares else None
    least, where = min(shares) if shares else (None, None)
    if with_gain:
        text = f"It gets most of the rival's gain at {counts['supported']} and less at {counts['refuted']} of "
        text += f"the {with_gain} point{'s' * (with_gain != 1)} that have or may have one."
    else:
        text = "There is nothing to gain at any point."
    if shares:
        text += f" Its median share is {median:z.0%}, and its least {least:z.0%} ({where})."
    if failing and len(outcomes) > 1:
        text += f" It fails on {some_names(failing)}."
    return _finding(
        subject_of(policy, buckets, served, clipped),
        _majority(counts),
        text,
        policy=policy,
        buckets=buckets,
        **({"clipped": True} if clipped else {}),
        supported=counts["supported"],
        refuted=counts["refuted"],
        inconclusive=counts["inconclusive"],
        nothing_to_gain=counts["nothing-to-gain"],
        median_share=median,
        least_share=least,
        least_at=where,
        fails_on=[*failing],
    )


def subject_of(policy: str, buckets: str, served: bool, clipped: bool = False) -> str:
    """Name a finding of claim (d). The name is its key in a stored sweep."""
    return f"{policy} with {buckets} buckets{ON_SERVERS * served}{WITH_CLIPPING * clipped}"


def some_names(names: Sequence[str], most: int = 8) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if len(names) > most else "")


def _majority(counts: Counter[Outcome]) -> ClaimOutcome:
    half = (counts.total() - counts["nothing-to-gain"]) / 2
    if counts["supported"] > half:
        return "supported"
    return "refuted" if counts["refuted"] >= half > 0 else "inconclusive"


def _missed(points: Sequence[Point], basis: Basis) -> Gain | None:
    """Return the highest predicted speed-up over serial among the times that are untrusted or missing."""
    gains = in_order(
        speedup(point, policy.name, point.serial, "predicted")
        for point in points
        for policy in point.policies
        if policy.lossless and not speedup(point, policy.name, point.serial, basis)
    )
    return top(gains) if gains else None


def _on_curve(series: Series, policies: Sequence[PointPolicy], over: str | None) -> list[Gain]:
    """Return the predicted speed-up of the fastest of these policies, at each ratio of the curve."""
    if not ((curve := series.curve) and over):
        return []
    gains = []
    for index, ratio in enumerate(curve.ratios):
        gain = curve.predicted_ms[over][index] / min(curve.predicted_ms[each.name][index] for each in policies)
        gains.append(Gain(ratio, gain, gain, gain))
    return gains


def _passed_over(
    series: Series, points: Sequence[Point], policies: Sequence[PointPolicy], over: str | None
) -> Gain | None:
    """Return the top of the curve between the points, if it is clearly above the prediction at each of them."""
    own = in_order(speedup(point, each.name, over, "predicted") for point in points for each in policies)
    inside = [gain for gain in _on_curve(series, policies, over) if own[0].ratio < gain.ratio < own[-1].ratio]
    return top(inside) if inside and clearly_above(top(inside), top(own)) else None


def _between(gain: Gain | None) -> str:
    if gain is None:
        return ""
    return f" Between the points, the model predicts a higher {gain.value:.2f}× at a ratio of {gain.ratio:.3g}."


def _finding(subject: str, outcome: ClaimOutcome, text: str, /, **numbers: JsonValue) -> Finding:
    return Finding(subject=subject, outcome=outcome, sentence=f"{subject}: {outcome}. {text}", numbers=numbers)


def _no_data(series: Series, needed: str, basis: Basis) -> Finding:
    kind = "trusted" if basis == "measured" else "predicted"
    return _finding(series.name, "inconclusive", f"No point has {kind} times for {needed}.", ratios=0)


def _numbers(peak: Gain, gains: Sequence[Gain]) -> dict[str, JsonValue]:
    high = peak.high if math.isfinite(peak.high) else None
    return {"ratios": len(gains), "peak": peak.value, "low": peak.low, "high": high, "peak_ratio": peak.ratio}


def _speedup(gain: Gain) -> str:
    if gain.low == gain.high:
        return f"{gain.value:.2f}×"
    ends = f"{gain.low:.2f} to {gain.high:.2f}" if math.isfinite(gain.high) else "unbounded"
    return f"{gain.value:.2f}× ({ends})"


def _some(ratios: Sequence[float]) -> str:
    if len(ratios) > 4:
        return f"{len(ratios)} ratios from {ratios[0]:.3g} to {ratios[-1]:.3g}"
    return f"{'a ratio' if len(ratios) == 1 else 'ratios'} of {', '.join(f'{ratio:.3g}' for ratio in ratios)}"


def _stretches(found: Sequence[Stretch]) -> str:
    parts = []
    for each in found:
        low = f"{each.low:.3g} or less" if each.open_below else f"about {each.low:.2g}"
        high = f"{each.high:.3g} or more" if each.open_above else f"about {each.high:.2g}"
        parts.append(f"from {low} to {high}")
    return f"at ratios {' and '.join(parts)}" if parts else "at none of these ratios"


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
