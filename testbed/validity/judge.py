"""The judge of every run: an emulated trial on either clock, a trial on real hosts, or a command under `exec`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from testbed.schema.result import CheckResult
from testbed.validity import command, hosts, machine, network, overhead
from testbed.validity.check import Remedy, checks_in

CHECKS = [check for topic in (command, machine, overhead, network, hosts) for check in checks_in(topic)]
"""Every check, in the order in which doubts are told."""
RETRIES = {Remedy.WAIT: 4, Remedy.EASE: 1}
"""How often a run is made again as it was, for trouble that may pass by itself."""

RecordT_co = TypeVar("RecordT_co", covariant=True)


class _Run(Protocol[RecordT_co]):
    def record(self, figures: Mapping[str, float]) -> RecordT_co: ...


@dataclass(frozen=True)
class Judgement(Generic[RecordT_co]):
    evidence: RecordT_co
    """The figures that this kind of run stores under `evidence`."""
    checks: tuple[CheckResult, ...]
    """The checks that applied, passed or not."""
    remedy_of: Mapping[str, Remedy]
    """What may help against each doubt."""

    @property
    def doubts(self) -> tuple[str, ...]:
        """Why the run is untrusted. A trusted run has none."""
        return tuple(self.remedy_of)

    @property
    def retries(self) -> int:
        """How often the run is worth making again on the real clock. It is 0 unless all its trouble may pass."""
        counts = [RETRIES.get(remedy, 0) for remedy in self.remedy_of.values()]
        return max(counts, default=0) if all(counts) else 0

    @property
    def remedies(self) -> set[Remedy]:
        """What to ask of the scaler. Steal makes a machine look busy too, and no scaling helps against that."""
        found = set(self.remedy_of.values())
        return found - {Remedy.EASE} if Remedy.WAIT in found else found


def judge(run: _Run[RecordT_co]) -> Judgement[RecordT_co]:
    """Run every check whose evidence is there."""
    figures, results, remedy_of = {}, [], dict[str, Remedy]()
    for check in CHECKS:
        if not isinstance(run, check.needs) or (value := check.measure(run)) is None:
            continue
        figures[check.id] = value
        if check.applies(run):
            results.append(result := check.result(run, value))
            if not result.passed:
                remedy_of |= dict.fromkeys(check.doubts(run, value), check.remedy_for(run))
    return Judgement(run.record(figures), tuple(results), remedy_of)
