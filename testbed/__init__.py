"""Compare network-layer and application-layer scheduling on real gloo traffic.

The names in `__all__` are the public API. All other modules are internal.
"""

import importlib
from typing import TYPE_CHECKING

from testbed.errors import InputError, MachineError, RunError, TestbedError

if TYPE_CHECKING:
    from testbed.api import (
        Options,
        bench,
        compare,
        load_result,
        load_scenario,
        predict,
        profile,
        sweep,
        write_report,
    )
    from testbed.results.format import BenchResult, Prediction, Result
    from testbed.results.sweep_format import SweepResult
    from testbed.spec.scenario import Scenario
    from testbed.spec.workload import Workload
    from testbed.training.wrap import wrap

__all__ = [
    "BenchResult",
    "InputError",
    "MachineError",
    "Options",
    "Prediction",
    "Result",
    "RunError",
    "Scenario",
    "SweepResult",
    "TestbedError",
    "Workload",
    "bench",
    "compare",
    "load_result",
    "load_scenario",
    "predict",
    "profile",
    "sweep",
    "wrap",
    "write_report",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loaded on first use, so that importing one part, such as a queue, does not bring in the rest."""
        if name in __all__:
            return getattr(
                importlib.import_module("testbed.training.wrap" if name == "wrap" else "testbed.api"), name
            )
        raise AttributeError(f"module 'testbed' has no attribute {name!r}")
