"""Judge how jobs fare that share a network. A job's slowdown is its time over its time alone, under overlap."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from testbed.results.statistics import is_tie, jain


def fairness(slowdowns: Sequence[float]) -> float | None:
    """Jain's index of the jobs' speeds, each as a share of its speed alone. None for a single job."""
    return jain([1 / slowdown for slowdown in slowdowns]) if len(slowdowns) > 1 else None


def narrate_jobs(slowdowns: Mapping[str, Sequence[float]], baseline: str | None) -> Iterator[str]:
    """`slowdowns` holds the trusted policies only."""
    means = {name: statistics.mean(values) for name, values in slowdowns.items()}
    for name, mean in means.items():
        text = f"Under {name} the jobs take on average {mean:.2f} times their predicted time alone, "
        text += f"with a fairness of {fairness(slowdowns[name]):.3f}"
        if baseline in means and name != baseline:
            change = mean / means[baseline] - 1
            if is_tie(mean, means[baseline]):
                text += f". That is a tie with {baseline}"
            else:
                text += f". That is {abs(change):.0%} {'less' if change < 0 else 'more'} than under {baseline}"
        yield text + "."
