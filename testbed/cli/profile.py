"""testbed profile"""

import re
import shlex
from typing import Annotated

from typer import Argument, Option

import testbed
from testbed.cli.console import say, show, show_table
from testbed.cli.options import flag
from testbed.core.units import format_size

_MOST_ROWS = 40


def profile(
    model: Annotated[str, Argument(metavar="MODEL", help="A built-in model, module:function or file.py:function.")],
    out: Annotated[str | None, flag("--out", "FILE", "The table to write; never over another (MODEL.csv).")] = None,
    device: Annotated[str, flag("--device", "cpu|cuda", "Where it computes (cpu).")] = "cpu",
    batch: Annotated[int | None, flag("--batch", "N", "Passed to the model's function.")] = None,
    steps: Annotated[int, flag("--steps", "N", "Timed steps, after three of warm-up (10).")] = 10,
    threads: Annotated[int, flag("--threads", "N", "On the CPU. A rank of --train has one (1).")] = 1,
    workers: Annotated[int, flag("--workers", "N", "Time it while N train on this machine's CPUs (1).")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document in place of the table.")] = False,
) -> None:
    """Measure a torch model's layers, in the order in which they run, and write a workload table."""
    if out is None:
        out = re.sub(r"\W+", "-", model.rpartition("/")[2].replace(".py:", ":")) + ".csv"
    workload = testbed.profile(
        model, out=out, device=device, batch=batch, steps=steps, threads=threads, workers=workers, progress=say
    )
    if as_json:
        print(workload.model_dump_json(indent=1))
        say(f"Stored in {out}")
        return
    if len(workload.layers) <= _MOST_ROWS:
        rows = [
            [layer.name, format_size(layer.bytes), f"{layer.forward_ms:.2f}", f"{layer.backward_ms:.2f}"]
            for layer in workload.layers
        ]
        show_table(["layer", "size", "forward ms", "backward ms"], rows, numeric=(1, 2, 3))
        show()
    show(
        f"{workload.name}, {workload.source}: {len(workload.layers)} layers, {format_size(workload.bytes)}, "
        f"forward {workload.forward_ms:.1f} ms with the optimizer, backward {workload.backward_ms:.1f} ms."
    )
    show(f"Stored in {out}. Study it with: testbed compare --workload {shlex.quote(out)}")
