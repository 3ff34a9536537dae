"""Judge how jobs fare that share a network. A job's slowdown is its time over its time alone, under overlap."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from testbed.analysis.statistics import Estimate, jain, saving, ties


def fairness(slowdowns: Sequence[float]) -> float | None:
    """Jain's index of the jobs' speeds, each as a share of its speed alone. None for a single job."""
    return jain([1 / slowdown for slowdown in slowdowns]) if len(slowdowns) > 1 else None


def narrate_jobs(slowdowns: Mapping[str, Sequence[Estimate]], baseline: str | None) -> Iterator[str]:
    """`slowdowns` holds the trusted policies only."""
    means = {name: _mean(values) for name, values in slowdowns.items()}
    for name, mean in means.items():
        text = f"Under {name} the jobs take on average {mean.value:.2f} times their predicted time alone, "
        text += f"with a fairness of {fairness([each.value for each in slowdowns[name]]):.3f}"
        if baseline and baseline in means and name != baseline:
            text += f". {_against(mean, means[baseline], baseline)}"
        yield text + "."


def _mean(slowdowns: Sequence[Estimate]) -> Estimate:
    """Jobs that share links do not vary independently, so their errors are taken to add up in full."""
    return Estimate(
        statistics.mean(each.value for each in slowdowns),
        statistics.fmean(math.sqrt(each.variance) for each in slowdowns) ** 2,
        min(each.freedom for each in slowdowns),
    )


def _against(own: Estimate, other: Estimate, name: str) -> str:
    if tie := ties(own, other):
        return f"That is a tie with {name}"
    if tie is None:
        return f"The noise hides whether that differs from {name}"
    saved = saving(own, other)
    doubt = ", but the noise could account for it" * (saved.low <= 0 <= saved.high)
    return f"That is {abs(saved.value):.0%} {'less' if saved.value > 0 else 'more'} than under {name}{doubt}"
