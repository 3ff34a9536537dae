"""What runs on the node: all policies of one point, exactly as a sweep on that machine would run them."""

import os
import signal
from functools import partial
from pathlib import Path

from testbed.analysis.sweep.store import JOB_NOTE
from testbed.backends.sandbox import Sandbox
from testbed.core.errors import MachineError, TestbedError
from testbed.experiments.sweep import plan as measure
from testbed.schema.scenario import Scenario
from testbed.schema.sweep import JobNote


class _LabWithoutSudo(Sandbox):
    def _launch(self, prefix: list[str]) -> str | None:
        if refusal := super()._launch(prefix):
            raise MachineError(f"it refuses user namespaces ({refusal}), and a job never uses sudo")
        return None


def measure_point(scenario: str, attempt: str) -> None:
    # submitit ignores it, which would keep a cancelled job on its node until Slurm kills it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note = JobNote(job=os.environ["SLURM_JOB_ID"], node=os.environ["SLURMD_NODENAME"])
    try:
        point = Scenario.model_validate_json(scenario)
        if point.run.clock != "virtual":
            with _LabWithoutSudo():
                pass
        # Not every cluster confines a job to the cores that it was given.
        cores = min(len(os.sched_getaffinity(0)), int(os.environ["SLURM_CPUS_ON_NODE"]))
        measure.measure(point, Path(attempt), partial(print, flush=True), cores)
    except TestbedError as error:
        note = note.model_copy(update={"error": str(error), "unfit": isinstance(error, MachineError)})
    file = Path(attempt, JOB_NOTE)
    file.with_suffix(".partial").write_text(note.model_dump_json())
    file.with_suffix(".partial").replace(file)
