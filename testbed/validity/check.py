"""What a trust check is. It rests on the machine, the kernel and the tensors, and never on the prediction."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import ModuleType
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from testbed.schema.result import CheckResult
from testbed.validity.evidence import AnyRun

RunT = TypeVar("RunT", bound=AnyRun)


class Remedy(Enum):
    """What may help a run that failed a check."""

    WAIT = auto()
    """The trouble came from outside the machine. It may pass, and no scaling keeps it away."""
    EASE = auto()
    """The machine was too busy. That may pass, and more `slow` or more `thin` eases it."""
    SLOW = auto()
    """Only more `slow` helps."""
    LESS_THIN = auto()
    """Only less `thin` helps."""
    NONE = auto()
    """Neither a retry nor scaling helps."""


class Check(ABC, Generic[RunT]):
    """One figure of a run, held to a limit. A subclass names the evidence that it needs: `Check[TrialRun]`."""

    id: ClassVar[str]
    """The name that results store, so it never changes. A field of `evidence` by this name gets the figure."""
    title: ClassVar[str]
    """What the report calls the figure."""
    unit: ClassVar[Literal["share", "s", "count"]] = "share"
    limit: ClassVar[float]
    at_least: ClassVar[bool] = False
    """Whether the limit is a floor. Otherwise it bounds the figure's size, whatever its sign."""
    remedy: ClassVar[Remedy]
    doubt: ClassVar[str]
    """What the user is told if it fails. It may use `{value}`, `{ms}` for the same in milliseconds, and `{run}`."""
    needs: ClassVar[type[AnyRun]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            (cls.needs,) = get_args(base)

    @abstractmethod
    def measure(self, run: RunT) -> float | None:
        """The figure, or None if this run left no evidence of it."""

    def applies(self, run: RunT) -> bool:
        """Whether the figure bears on this run's trust. It is kept under `evidence` either way."""
        return True

    def limit_for(self, run: RunT) -> float:
        return self.limit

    def remedy_for(self, run: RunT) -> Remedy:
        return self.remedy

    def doubts(self, run: RunT, value: float) -> Iterable[str]:
        """What the user is told of a run that failed."""
        return [self.doubt.format(value=value, ms=1000 * value, run=run)]

    def result(self, run: RunT, value: float) -> CheckResult:
        size, limit = abs(value), self.limit_for(run)
        passed = size >= limit if self.at_least else size <= limit
        return CheckResult(
            id=self.id,
            title=self.title,
            value=size,
            limit=limit,
            passed=passed,
            unit=self.unit,
            at_least=self.at_least,
        )


class FaultCheck(Check[RunT]):
    """A check for something that must never happen. Its figure is the number of faults that it can name."""

    unit, limit, remedy = "count", 0, Remedy.NONE

    @abstractmethod
    def faults(self, run: RunT) -> Iterator[str]:
        """Each fault, as the user is told of it."""

    def measure(self, run: RunT) -> float:
        return len(list(self.faults(run)))

    def doubts(self, run: RunT, value: float) -> Iterable[str]:
        return self.faults(run)


def checks_in(module: ModuleType) -> list[Check[Any]]:
    """One of each check that a module defines, in the order of its source."""
    own = (each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__)
    return [each() for each in own if issubclass(each, Check) and not inspect.isabstract(each)]
