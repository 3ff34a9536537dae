"""Measure what `testbed shape` leaves to training when an upload starts later: `python shape_shares.py`.

One bulk TCP flow stands for training, and another, to a second address of the same peer, for the upload.
"""

import subprocess
import time

from harness import table
from shape_host import TRAFFIC, ask, enter, link_to_peer, start, start_watcher
from soak_traffic import PEER, STORAGE

RATE = "100mbit"
SELECTIONS = ((), ("--subnet", PEER), ("--subnet", PEER, "--others", "10%"))
SETTLE_S, MEASURE_S = 1.5, 4


def mbit_per_s(flows: "list[subprocess.Popen[str]]") -> list[str]:
    """The payload that the peer confirms of each flow."""
    time.sleep(SETTLE_S)
    first, began = list(map(ask, flows)), time.monotonic()
    time.sleep(MEASURE_S)
    last, seconds = list(map(ask, flows)), time.monotonic() - began
    return [f"{(late - early) * 8e-6 / seconds:.0f}" for early, late in zip(first, last, strict=True)]


def row(flags: tuple[str, ...]) -> list[str]:
    watcher = start_watcher("--rate", RATE, *flags)
    flows, rates = [], []
    for target in (PEER, STORAGE):
        flows.append(start(*TRAFFIC, "upload", target))
        ask(flows[-1])  # which it answers once it sends
        rates += mbit_per_s(flows)
    for process in (*flows, watcher):
        process.terminate()
        process.wait()
    return [f"`{' '.join(flags).replace(PEER, 'PEER')}`" if flags else "None", *rates]


if __name__ == "__main__":
    enter()
    link_to_peer()
    table(["Further flags", "Training alone", "Training", "Upload"], list(map(row, SELECTIONS)))
