"""What the user asks of Slurm."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from testbed.errors import InputError
from testbed.spec.limits import MAX_MEMORY_SHARE
from testbed.spec.scenario import Clock

_USUAL_JOBS = 16
_USUAL_CORES = 2
"""Of a job on the virtual clock. So few fit into any node, and into the gaps between other jobs."""
_SHARING = ("exclusive", "oversubscribe", "overcommit")
_OWN = {
    "a point is one task on one node": ("nodes", "ntasks", "array"),
    "the sweep finds its jobs and their logs by these": ("job-name", "output", "error", "clusters", "chdir"),
    "the sweep submits and follows the jobs itself": ("requeue", "wait", "wrap", "parsable", "test-only", "quiet"),
}


class Settings(NamedTuple):
    sbatch: dict[str, str | bool]
    most_jobs: int

    @property
    def cores(self) -> int:
        """Of a job on the virtual clock that shares its node."""
        return int(self.sbatch.get("cpus-per-task", _USUAL_CORES))

    def check(self, clocks: Collection[Clock]) -> None:
        """Raises InputError if a point on the real clock would have to share its node."""
        for key, value in self.sbatch.items() if "real" in clocks else ():
            if any(own.startswith(key) for own in _SHARING) and (key, value) != ("exclusive", True):
                raise InputError(f"--sbatch cannot set {key}: on the real clock, a point has one node to itself")

    def options(self, clock: Clock, guest_bytes: int) -> dict[str, str | bool]:
        """For sbatch: what a job needs, unless the user has asked otherwise."""
        needs: dict[str, str | bool] = {"exclusive": True, "mem": "0"}  # all of the node's
        if clock == "virtual" and self.sbatch.get("exclusive") is not True:
            # The job's own process lives in the share that the guests leave.
            memory_mib = math.ceil(self.cores * guest_bytes / MAX_MEMORY_SHARE / 2**20) + 1
            needs = {"cpus-per-task": str(self.cores), "mem": f"{memory_mib}M"}
        if any(key.startswith("mem") and key != "mem-bind" for key in self.sbatch):
            del needs["mem"]
        return needs | self.sbatch


def read_settings(*, slurm: bool, sbatch: Sequence[str], slurm_jobs: int | None, predict: bool) -> Settings | None:
    """None without Slurm. Raises InputError."""
    if not slurm:
        if sbatch or slurm_jobs is not None:
            raise InputError("--sbatch and --slurm-jobs are for a sweep with --slurm")
        return None
    if predict:
        raise InputError("--predict measures nothing, so it needs no cluster: leave out it or --slurm")
    if slurm_jobs is not None and slurm_jobs < 1:
        raise InputError(f"--slurm-jobs must be at least 1, not {slurm_jobs}")
    return Settings(dict(map(_option, [sbatch] if isinstance(sbatch, str) else sbatch)), slurm_jobs or _USUAL_JOBS)


def _option(text: str) -> tuple[str, str | bool]:
    # A line break would end the script's comment, and make the rest a command.
    match = re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=(.+))?", text) if text.isprintable() else None
    if not match:
        raise InputError(f"--sbatch {text!r}: give one of sbatch's long options, such as partition=cpu")
    key = match[1].replace("_", "-")
    for reason, keys in _OWN.items():
        if any(own.startswith(key) for own in keys):  # sbatch takes abbreviations
            raise InputError(f"--sbatch cannot set {key}: {reason}")
    if key == "cpus-per-task" and not re.fullmatch(r"[1-9][0-9]{0,5}", match[2] or ""):
        raise InputError(f"--sbatch {text!r}: give a number of cores, such as cpus-per-task=4")
    return key, match[2] or True
