"""Compare network-layer and application-layer scheduling on real gloo traffic.

Every measurement goes through one pipeline, which `experiments/compare.py` shows from top to bottom:

    Scenario → JobWorkload + Scheduler → Backend.run(Trial) → Checks → Result → Page

The names in `__all__` are the public API. All other modules are internal.
"""

import importlib
from typing import TYPE_CHECKING

from testbed.core.errors import InputError, MachineError, RunError, TestbedError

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
    from testbed.report.notebook import BenchResult, Prediction, Result, SweepResult
    from testbed.runtime.training.wrap import wrap
    from testbed.schema.scenario import Scenario
    from testbed.schema.workload import Workload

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
        """Load each name on first use, so that importing one part, such as a queue, does not bring in the rest."""
        if name in __all__:
            return getattr(
                importlib.import_module("testbed.runtime.training.wrap" if name == "wrap" else "testbed.api"), name
            )
        raise AttributeError(f"module 'testbed' has no attribute {name!r}")
