"""The arguments that `compare` and `predict` share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

from typer import Argument, Option

import testbed


def _flag(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help, show_default=False)


@dataclass(frozen=True, kw_only=True)
class Arguments:
    scenario: Annotated[
        str | None, Argument(metavar="[SCENARIO]", help="A preset or a TOML file. Flags override it.")
    ] = None
    workload: Annotated[
        str | None, _flag("--workload", "NAME|FILE", "A built-in, a workload table or a graph.txt (vgg16).")
    ] = None
    topology: Annotated[str | None, _flag("--topology", "NAME|FILE", "A preset or a TOML file (star).")] = None
    workers: Annotated[int | None, _flag("--workers", "N", "Ranks, one on each host (4).")] = None
    rate: Annotated[str | None, _flag("--rate", "RATE", "Of every link, with a unit (10gbit).")] = None
    delay: Annotated[
        str | None, _flag("--delay", "TIME", "One-way, host to host, such as 50us (none). Predicted only.")
    ] = None
    policies: Annotated[
        list[str] | None, _flag("--policy", "NAME|FILE", "Give it once for each policy (the seven defaults).")
    ] = None
    buckets: Annotated[
        str | None, _flag("--buckets", "B", "A count, a size such as 25MiB, or 'layer' (at most 16).")
    ] = None
    device_speed: Annotated[
        str | None, _flag("--device-speed", "FLOPS", "For a built-in workload's compute times (10tflops).")
    ] = None
    batch: Annotated[int | None, _flag("--batch", "N", "A built-in workload's batch for each worker.")] = None
    iterations: Annotated[int | None, _flag("--iterations", "N", "Timed iterations in each repeat (3).")] = None
    repeats: Annotated[int | None, _flag("--repeats", "N", "Runs of each policy, on new connections (3).")] = None
    slow: Annotated[float | None, _flag("--slow", "K", "Stretch time by K (automatic).")] = None
    thin: Annotated[float | None, _flag("--thin", "K", "Divide bytes and rates by K (automatic).")] = None
    seed: Annotated[int | None, _flag("--seed", "N", "For the order of policies and lanes (random).")] = None
    out: Annotated[str | None, _flag("--out", "DIR", "Where to store it; never over an earlier result.")] = None
    json: Annotated[bool, Option("--json", help="Print one JSON document in place of the table.")] = False
    strict: Annotated[bool, Option("--strict", help="Exit with 3 if a policy is untrusted.")] = False

    def resolve(self) -> "testbed.Scenario":
        options: Any = {name: getattr(self, name) for name in testbed.Options.__annotations__}
        return testbed.load_scenario(self.scenario, **options)


def with_arguments(command: Callable[[Arguments], None]) -> Callable[..., None]:
    """Show typer the fields of Arguments as the command's own parameters."""

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def wrapper(**values: Any) -> None:
        command(Arguments(**values))

    wrapper.__signature__ = inspect.signature(Arguments)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {field.name: field.type for field in fields(Arguments)}
    del wrapper.__wrapped__
    return wrapper
