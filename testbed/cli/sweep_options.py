"""The arguments of `sweep`. Each flag of `compare` that sets a scenario becomes one that takes several values."""

import inspect
import os
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Annotated, Any

from typer import Argument, Option

from testbed.cli.options import Arguments, flag
from testbed.scenario.options import Flags


@dataclass(frozen=True, kw_only=True)
class SweepArguments:
    scenario: Annotated[
        str | None,
        Argument(metavar="[SCENARIO]", help="A preset such as study, or a TOML file. Flags override it."),
    ] = None
    predict: Annotated[bool, Option("--predict", help="Sweep the model alone, and measure nothing.")] = False
    dry_run: Annotated[bool, Option("--dry-run", help="List the points and the expected duration.")] = False
    out: Annotated[str | None, flag("--out", "DIR", "Where to store it. The same sweep is resumed there.")] = None
    retry: Annotated[bool, Option("--retry", help="On resuming, measure the untrusted points again.")] = False
    json: Annotated[bool, Option("--json", help="Print one JSON document in place of the tables.")] = False
    strict: Annotated[bool, Option("--strict", help="Exit with 3 if a point is untrusted.")] = False
    slurm: Annotated[bool, Option("--slurm", help="Measure each point in a Slurm job of its own.")] = False
    sbatch: Annotated[
        list[str] | None, flag("--sbatch", "KEY=VALUE", "An option for sbatch, such as partition=cpu. Repeat it.")
    ] = None
    slurm_jobs: Annotated[int | None, flag("--slurm-jobs", "N", "The most jobs in Slurm's queue at once (16).")] = (
        None
    )


_RATIOS = {
    "ratio": Annotated[float, flag("--ratio", "R", "Compute over communication, reached by setting the rate.")],
    "ratios": Annotated[int, flag("--ratios", "N", "So many ratios, which the model places around the peak.")],
}


def with_axes(command: Callable[[SweepArguments, dict[str, Any]], None]) -> Callable[..., None]:
    axes: dict[str, Any] = _RATIOS | {
        each.name: each.type for each in fields(Arguments) if each.name in Flags.model_fields
    }
    several = {key: Annotated[list[str] | None, hint.__metadata__[0]] for key, hint in axes.items()}

    def wrapper(**values: Any) -> None:
        given = {key: _values(key, hint, texts) for key, hint in axes.items() if (texts := values.pop(key))}
        command(SweepArguments(**values), given)

    own = inspect.signature(SweepArguments).parameters.values()
    more = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for key, hint in several.items()
    ]
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = inspect.Signature([*own, *more])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.type for each in fields(SweepArguments)} | several
    return wrapper


def _values(key: str, hint: Any, texts: list[str]) -> object:
    kinds = typing.get_args(hint.__origin__) or (hint.__origin__,)
    values = [_number(word, kinds) for text in texts for word in _words(key, text)]
    if key == "ratios" and len(values) > 1:  # as in a file, several are the ratios themselves
        return [_number(str(value), (float,)) for value in values]
    return values[0] if key == "ratios" else values


def _words(key: str, text: str) -> list[str]:
    """One placement has commas of its own, and so may a file's name and a Mininet file's arguments."""
    if key == "placement" or os.path.exists(text):  # noqa: PTH110
        return [text]
    comma = r",(?![^,]*=|[-+.0-9e]+(?:,|$))" if key == "topology" else ","
    return [word.strip() for word in re.split(comma, text)]


def _number(word: str, kinds: tuple[Any, ...]) -> object:
    """What is no number stays text, for the axis to refuse."""
    for kind in (int, float):
        if kind in kinds:
            with suppress(ValueError):
                return kind(word)
    return word
