"""Slurm's commands. Jobs are submitted through submitit, and followed with squeue, which needs no accounting."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from testbed.errors import MachineError, RunError
from testbed.results.sweep_store import JOB_NOTE
from testbed.spec.scenario import Scenario

_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "REVOKED", "TIMEOUT",
}  # fmt: skip
_ANSWER_S = 120


class Listed(NamedTuple):
    state: str
    reason: str
    name: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def require_slurm() -> None:
    for program in ("sbatch", "squeue", "scancel", "srun"):
        if not shutil.which(program):
            raise MachineError(
                f"--slurm needs {program}, which is not on the PATH: run it on a cluster's login node"
            )


def submit(scenario: Scenario, attempt: Path, name: str, minutes: int, options: Mapping[str, str | bool]) -> str:
    """Returns the job's id. Raises RunError with sbatch's own words."""
    import submitit

    from testbed.sweeps.slurm.job import measure_point

    executor = submitit.SlurmExecutor((attempt / JOB_NOTE).parent, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(
        job_name=name,
        time=minutes,
        nodes=1,
        wckey=None,
        stderr_to_stdout=True,
        use_srun=False,  # a step may be bound to one core, and the batch script has them all
        additional_parameters={
            "no_requeue": True,
            **{key.replace("-", "_"): value for key, value in options.items()},
        },
    )
    try:
        return str(executor.submit(measure_point, scenario.model_dump_json(), str(attempt)).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise RunError(" ".join(str(error).split())) from None
    except submitit.core.utils.FailedSubmissionError as error:
        raise RunError(str(error).splitlines()[0]) from None


def own_jobs() -> dict[str, Listed]:
    """This user's, by id. Those that have ended stay for a few minutes."""
    lines = _ask("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j")
    rows = (line.split("|", 3) for line in lines.splitlines())
    return {row[0]: Listed(*row[1:]) for row in rows if len(row) == 4}


def cancel(jobs: Collection[str]) -> None:
    if jobs:
        _ask("scancel", *jobs)


def _ask(*command: str) -> str:
    # These would filter the answer, and a job that is not listed counts as lost.
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_ANSWER_S, env=plain, check=False
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"{command[0]} gave no answer in {_ANSWER_S} s") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout
