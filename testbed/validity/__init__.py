"""Whether a measurement can be trusted, and the scaling that makes it so.

A backend's report comes in as evidence, and `judge` runs every `Check` that this evidence serves. Each kind of
evidence is in one file with its checks: `common` for all runs, then `emulation`, `hosts` and `command`. Real
training has its checks in `training`. A new function in any of these is judged, stored and reported as a check.

The scalers work the other way round. Before a run, they ask each check of the emulation's overhead what it would
find, and choose a `--slow` and a `--thin` at which that is well within its limit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from testbed.schema.result import CheckResult
from testbed.validity import command, common, emulation, hosts, training
from testbed.validity.check import Remedy, checks_in

CHECKS = [check for module in (command, common, emulation, training, hosts) for check in checks_in(module)]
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
        if not isinstance(run, check.needs) or not (found := check.measure(run)):
            continue
        figures[check.id] = found.value
        if found.applies:
            results.append(result := check.result(found))
            if not result.passed:
                doubts = [found.doubt] if isinstance(found.doubt, str) else found.doubt
                remedy_of |= dict.fromkeys(doubts, found.remedy or check.remedy)
    return Judgement(run.record(figures), tuple(results), remedy_of)
