"""What a trust check is. It rests on the machine, the kernel and the tensors, and never on the prediction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import ModuleType
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from testbed.schema.result import CheckResult

RunT = TypeVar("RunT")
Unit = Literal["share", "s", "count"]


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


class Finding(NamedTuple):
    """What a check measured in one run."""

    value: float
    doubt: str | Sequence[str]
    """What the user is told if the check fails: one doubt, or several."""
    applies: bool = True
    """Whether the figure bears on this run's trust. It is kept under `evidence` either way."""
    limit: float | None = None
    """The limit for this run, if that is not the check's own. The same goes for `remedy`."""
    remedy: Remedy | None = None


@dataclass(frozen=True)
class Check(Generic[RunT]):
    """One figure of a run, held to a limit. `check` and `fault_check` make one from a function."""

    id: str
    """The name that results store, so it never changes. A field of `evidence` by this name gets the figure."""
    title: str
    needs: type[RunT]
    """The class of the evidence that it reads. It judges every run that leaves such evidence."""
    measure: Callable[[RunT], Finding | None]
    """The function that measures a run. It returns None for a run that lacks the figure."""
    limit: float
    remedy: Remedy
    unit: Unit = "share"
    at_least: bool = False
    """Whether the limit is a floor. Otherwise it bounds the figure's size, whatever its sign."""

    def result(self, found: Finding) -> CheckResult:
        size, limit = abs(found.value), self.limit if found.limit is None else found.limit
        return CheckResult(
            id=self.id,
            title=self.title,
            value=size,
            limit=limit,
            passed=size >= limit if self.at_least else size <= limit,
            unit=self.unit,
            at_least=self.at_least,
        )


def check(
    title: str, limit: float, remedy: Remedy, unit: Unit = "share", *, at_least: bool = False
) -> Callable[[Callable[[RunT], Finding | None]], Check[RunT]]:
    """Make a check of a function. Its name is the id, and the type of its parameter `run` is the evidence."""
    return lambda find: Check(
        find.__name__, title, find.__annotations__["run"], find, limit, remedy, unit, at_least
    )


def fault_check(
    title: str, remedy: Remedy = Remedy.NONE, *, where: Callable[[Any], object] = lambda run: True
) -> Callable[[Callable[[RunT], Iterable[str]]], Check[RunT]]:
    """Make a check of a function that names each fault. None is allowed, in the runs `where` one can happen."""

    def make(name_faults: Callable[[RunT], Iterable[str]]) -> Check[RunT]:
        def count(run: RunT) -> Finding:
            faults = list(name_faults(run))
            return Finding(len(faults), faults, applies=bool(where(run)))

        return Check(name_faults.__name__, title, name_faults.__annotations__["run"], count, 0, remedy, "count")

    return make


def checks_in(module: ModuleType) -> list[Check[Any]]:
    """The checks that a module holds, in the order of its source."""
    return [each for each in vars(module).values() if isinstance(each, Check)]
