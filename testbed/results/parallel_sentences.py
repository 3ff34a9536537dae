"""What each policy does to a parallel job. A share needs a rival, and none orders all of such a job's traffic."""

from collections.abc import Iterator, Mapping

from testbed.results.statistics import Estimate, saving, ties

NO_CLAIMS = "The study's four claims are about plain data parallelism, so they are not judged on split models."


def narrate_parallel(
    times: Mapping[str, Estimate], baseline: str | None, handoffs: Mapping[str, str | None], *, predicted: bool
) -> Iterator[str]:
    """`times` has the trusted policies, and `handoffs` each network policy's scheduler over FIFO."""
    for name, handoff in handoffs.items():
        others = [other for other in dict.fromkeys((baseline, handoff)) if other and other in times]
        if name in times and others:
            against = " and ".join(_against(times[name], other, times[other]) for other in others)
            yield f"{'In the model, ' * predicted}{name} {against}."


def _against(own: Estimate, name: str, other: Estimate) -> str:
    saved, tied = saving(own, other), ties(own, other)
    if tied:
        return f"ties with {name}"
    noise = " (which may be noise)" * (saved.low <= 0 <= saved.high)
    return f"takes {abs(saved.value):.1%} {'more' if saved.value < 0 else 'less'} time than {name}{noise}"
