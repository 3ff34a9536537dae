"""How long `testbed predict` takes for a large job, and whether one simulated rank can stand for all."""

import subprocess
import sys

from harness import Harness, table

import testbed
from testbed.simulator.predict import Simulator

_JOB = {"workload": "llama-8b", "gpus_per_machine": 8, "topology": "leaf-spine", "rate": "100gbit", "accumulate": 4}
_MOST_S = {128: 10.0, 1024: 60.0}
"""The target for each number of workers."""
_MOST_BYTES = 1e9
_MOST_ERROR = 0.01
_METER = """
import resource, subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
"""
"""A child's peak memory starts at its parent's, so a small process of its own starts the command."""


def prediction_scale(harness: Harness) -> None:
    """Time the whole command, from the start of Python, and compare one simulated rank with all 32."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in _JOB.items()]
    rows = []
    for workers, most_s in _MOST_S.items():
        wall_s, cpu_s, peak_bytes = _cost("predict", *flags, "--clip", f"--workers={workers}")
        met = harness.target(f"a prediction for {workers} workers", wall_s <= most_s and peak_bytes <= _MOST_BYTES)
        rows.append(
            [workers, f"{wall_s:.1f}", f"{cpu_s:.1f}", f"{peak_bytes / 1e6:.0f}", f"{most_s:g} s, 1 GB: {met}"]
        )
    table(["Workers", "Wall s", "CPU s", "Peak MB", "Target"], rows)

    scenario = testbed.load_scenario(**_JOB, clip=True, workers=32)
    simulators, rows = (Simulator(scenario), Simulator(scenario, every_rank=True)), []
    for policy in scenario.policies:
        one_ms, all_ms = (1000 * simulator.forecast(policy)[0].iteration_s for simulator in simulators)
        error = one_ms / all_ms - 1
        met = harness.target(f"one rank for all under {policy.name}", abs(error) <= _MOST_ERROR)
        rows.append([policy.name, f"{one_ms:.1f}", f"{all_ms:.1f}", f"{error:+z.2%}", f"1%: {met}"])
    table(["Policy", "One rank ms", "All 32 ranks ms", "Difference", "Target"], rows)


def _cost(*arguments: str) -> list[float]:
    """The wall time, the CPU time and the peak resident memory in bytes of one command."""
    command = [sys.executable, "-c", _METER, sys.executable, "-m", "testbed", *arguments]
    return [*map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())]


SECTIONS = (prediction_scale,)
