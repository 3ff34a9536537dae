"""The arguments that commands share."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

import testbed
from testbed.cli.console import say

UNTRUSTED = 3


def flag(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help, show_default=False)


PARALLEL = flag("--parallel", "SIZES", "Such as tp2-pp2-dp2, fsdp or ep4; neighbouring ranks first (dp).")


@dataclass(frozen=True, kw_only=True)
class NetworkArguments:
    scenario: Annotated[
        str | None, Argument(metavar="[SCENARIO]", help="A preset or a TOML file. Flags override it.")
    ] = None
    topology: Annotated[
        str | None, flag("--topology", "NAME|FILE", "A preset, a TOML file or a Mininet class (star).")
    ] = None
    workers: Annotated[int | None, flag("--workers", "N", "Ranks, one on each host (4).")] = None
    placement: Annotated[
        str | None, flag("--placement", "RULE", "'packed', 'spread', or hosts such as h0,h2 (packed).")
    ] = None
    rate: Annotated[str | None, flag("--rate", "RATE", "Of the links, with a unit (10gbit).")] = None
    delay: Annotated[str | None, flag("--delay", "TIME", "One-way, host to host, such as 50us (none).")] = None
    congestion_control: Annotated[
        str | None, flag("--congestion-control", "NAME", "reno, cubic or bbr (reno).")
    ] = None
    iterations: Annotated[int | None, flag("--iterations", "N", "Timed iterations in each repeat (3).")] = None
    repeats: Annotated[int | None, flag("--repeats", "N", "Runs of each, on new connections (2 or 3).")] = None
    clock: Annotated[str | None, flag("--clock", "CLOCK", "auto, virtual or real (auto).")] = None
    slow: Annotated[float | None, flag("--slow", "K", "Stretch time by K (automatic).")] = None
    thin: Annotated[float | None, flag("--thin", "K", "Divide bytes and rates by K (automatic).")] = None
    seed: Annotated[int | None, flag("--seed", "N", "For the order of policies and lanes (random).")] = None
    out: Annotated[str | None, flag("--out", "DIR", "Where to store it; never over an earlier result.")] = None
    json: Annotated[bool, Option("--json", help="Print one JSON document in place of the table.")] = False
    strict: Annotated[bool, Option("--strict", help="Exit with 3 if a figure is untrusted.")] = False

    def resolve(self) -> "testbed.Scenario":
        options: Any = {name: getattr(self, name, None) for name in testbed.Options.__annotations__}
        return testbed.load_scenario(self.scenario, progress=say, **options)


@dataclass(frozen=True, kw_only=True)
class Arguments(NetworkArguments):
    """Those of `compare` and `predict`."""

    workload: Annotated[
        str | None, flag("--workload", "NAME|FILE", "A built-in, a workload table or a graph.txt (vgg16).")
    ] = None
    train: Annotated[
        str | None, flag("--train", "MODEL", "Really train a built-in model or module:function (replay).")
    ] = None
    device: Annotated[str | None, flag("--device", "cpu|cuda", "Where a trained model computes (cpu).")] = None
    device_speed: Annotated[
        str | None, flag("--device-speed", "FLOPS", "For a built-in workload's compute times (10tflops).")
    ] = None
    batch: Annotated[int | None, flag("--batch", "N", "Each worker's, for a built-in or a trained model.")] = None
    parallel: Annotated[str | None, PARALLEL] = None
    blocks: Annotated[int | None, flag("--blocks", "N", "Of a gpt-* workload (its own).")] = None
    hidden: Annotated[int | None, flag("--hidden", "N", "Hidden size of a gpt-* workload (its own).")] = None
    sequence: Annotated[int | None, flag("--sequence", "N", "Tokens, for a gpt-* workload (its own).")] = None
    micro_batches: Annotated[
        int | None, flag("--micro-batches", "N", "In each iteration of a gpt-* workload (its own).")
    ] = None
    prefetch: Annotated[int | None, flag("--prefetch", "N", "Buckets that fsdp gathers ahead (2).")] = None
    skew: Annotated[float | None, flag("--skew", "S", "How unevenly ep loads its experts; 0 is even (1).")] = None
    servers: Annotated[int | None, flag("--servers", "N", "Parameter servers, in place of all-reduce (0).")] = None
    compute_jitter: Annotated[
        str | None, flag("--compute-jitter", "SHARE", "How much each pass's time varies, such as 5% (none).")
    ] = None
    straggler: Annotated[float | None, flag("--straggler", "K", "One worker computes K times as long (1).")] = None
    buckets: Annotated[
        str | None, flag("--buckets", "B", "A count, a size such as 25MiB, or 'layer' (at most 16).")
    ] = None
    policies: Annotated[
        list[str] | None, flag("--policy", "NAME|FILE", "Give it once for each policy (the seven defaults).")
    ] = None
    topk_ratio: Annotated[
        float | None, flag("--topk-ratio", "C", "The share of values that top-k policies keep (their own).")
    ] = None
    target_loss: Annotated[float | None, flag("--target-loss", "L", "Time training to this loss (automatic).")] = (
        None
    )
    target_accuracy: Annotated[
        float | None, flag("--target-accuracy", "A", "And to this accuracy, such as 0.95 (automatic).")
    ] = None
    costs: Annotated[
        str | None, flag("--costs", "FILE", "Plan and predict from the output of bench or nccl-tests.")
    ] = None
    capture: Annotated[
        bool | None, Option("--capture", help="Keep each run's packets as pcap files.", show_default=False)
    ] = None


Parsed = TypeVar("Parsed", bound=NetworkArguments)


def with_arguments(command: Callable[[Parsed], None]) -> Callable[..., None]:
    """Show typer the fields of the command's one argument as its parameters."""
    kind = typing.get_type_hints(command)["arguments"]

    def wrapper(**values: Any) -> None:
        command(kind(**values))

    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = inspect.signature(kind)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {field.name: field.type for field in fields(kind)}
    return wrapper
