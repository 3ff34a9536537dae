"""The part of a scenario that applies to a foreign command. What cannot apply is refused.

The command's environment: the caller's, with what torchrun would add on a cluster of one-rank nodes.
"""

import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testbed.backends.network.names import job_address
from testbed.core.errors import InputError
from testbed.queues import make_queue
from testbed.scenario.options import ScenarioFile
from testbed.scenario.presets import locate, presets
from testbed.scenario.resolve import resolve
from testbed.scenario.source import Source
from testbed.schema.scenario import Policy, Scenario

_DEFAULT_POLICY = "overlap"
_UNSCALED = "exec cannot scale a foreign script, so choose a --rate that this machine carries"
_ONCE = "exec runs the command once, and the command has its own iterations"
_REFUSED = {"slow": _UNSCALED, "thin": _UNSCALED, "iterations": _ONCE, "warmup": _ONCE, "repeats": _ONCE}


@dataclass(frozen=True)
class Setting:
    scenario: Scenario
    """With one job and one policy. The job's workload means nothing."""
    policy_source: str
    """A preset's name, or an absolute path."""
    notes: tuple[str, ...]


def load_setting(name: str | None, options: Mapping[str, Any]) -> Setting:
    """`options` are as for `resolve`."""
    for key, reason in _REFUSED.items():
        if options.get(key) is not None:
            raise InputError(f"--{key} does not apply: {reason}")
    policies = options.get("policies") or []
    if len(policies) > 1:
        raise InputError("--policy: exec installs one queue, so give one policy")
    scenario = resolve(name, {**options, "policies": policies or (None if name else [_DEFAULT_POLICY])})
    if scenario.run.clock == "virtual":
        raise InputError("exec needs the real clock: on the virtual one, the command's compute would take no time")
    if scenario.jobs[0].parallel:
        raise InputError(f"{name} splits a model, but the command decides that: give only --topology and --workers")
    policy, notes = policies[0] if policies else _DEFAULT_POLICY, []
    path = locate("policy", policy)
    if name:
        source = Source.read(locate("scenario", name))
        file = source.parse(ScenarioFile)
        _refuse(file, source)
        if not policies and "policies" in file.model_fields_set:
            if len(file.policies) > 1:
                raise source.error("exec installs one queue: choose a policy with --policy", "policies")
            path = locate("policy", policy := file.policies[0], source.folder)
        if file.jobs[0].model_fields_set & {"workload", "buckets", "batch", "device_speed"}:
            notes.append("The command takes the place of the scenario's workload and buckets.")
    # Without a list of its own, a scenario has the default policies.
    chosen = next(each for each in scenario.policies if each.name == path.stem)
    return Setting(
        scenario.model_copy(update={"policies": (chosen,)}),
        policy if policy in presets("policy") else str(path.resolve()),
        (*notes, *_policy_notes(chosen)),
    )


def _refuse(file: ScenarioFile, source: Source) -> None:
    if len(file.jobs) > 1:
        raise source.error("exec runs one job: keep one, or use `testbed compare`", "jobs", 1)
    if (job := file.jobs[0]).servers or job.compute_jitter or job.straggler != 1:
        raise source.error(
            "the command decides its own roles and compute: remove servers, jitter and stragglers", "jobs"
        )
    if file.background:
        raise source.error("exec starts no background flows: remove them, or use `testbed compare`", "background")
    for key, reason in _REFUSED.items():
        harmless = key in ("slow", "thin", "repeats") and getattr(file.run, key) == 1
        if key in file.run.model_fields_set and not harmless:
            raise source.error(f"{reason}. Remove this key", "run", key)


def _policy_notes(policy: Policy) -> list[str]:
    notes = []
    if policy.scheduler.name != "overlap":  # which is what DDP does by itself
        notes.append(
            f"Only the queue of {policy.name} is installed. Its scheduler, {policy.scheduler.name}, runs only if "
            "the script calls testbed.wrap(model, optimizer)."
        )
    if make_queue(policy.queue).hint:
        notes.append(f"The queue {policy.queue.name} acts as a FIFO unless the script marks its packets.")
    return notes


_PYTHONS = ("python", "python3")
_FINDS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
_PROBE_S = 30
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


def shared_environment(setting: Setting, command: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """What all ranks have, and notes for the user."""
    topology, job = setting.scenario.topology, setting.scenario.jobs[0]
    size, interface = str(len(job.hosts)), topology.ports_of(job.hosts[0])[job.rail].interface
    environment = {
        **_DEFAULTS,
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": job_address(topology, job.hosts[0], job.rail),
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # so rank 0 serves the store
        "TESTBED_POLICY": setting.policy_source,
    }
    if _python_has_torch(command):
        return environment, []
    own = Path(sys.executable).parent
    environment["PATH"] = os.pathsep.join([str(own), *os.get_exec_path()])
    return environment, [f"The python on PATH is missing or has no torch, so {own} comes first."]


def rank_variables(hosts: Sequence[str], environment: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """LOCAL_RANK is 0 everywhere, so with several GPUs each rank sees one of them, as its device 0."""
    if "CUDA_VISIBLE_DEVICES" in environment:
        gpus = [gpu.strip() for gpu in environment["CUDA_VISIBLE_DEVICES"].split(",") if gpu.strip()]
    else:
        gpus = [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return {
        host: dict.fromkeys(("RANK", "GROUP_RANK", "ROLE_RANK"), str(rank))
        | ({"CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)]} if len(gpus) > 1 else {})
        for rank, host in enumerate(hosts)
    }


def check_command(command: Sequence[str], environment: Mapping[str, str]) -> None:
    program = command[0]
    if Path(program).name == "torchrun":
        raise InputError("exec takes the place of torchrun: give --workers N -- python SCRIPT")
    if shutil.which(program, path=environment.get("PATH", os.defpath)):
        return
    if program.endswith(".py"):
        remedy = f"Put python before it: -- python {program}"
    elif os.path.isfile(program):  # noqa: PTH113 - Path's raises if the name is too long
        remedy = "Make the file executable, and give it with its folder, as in ./NAME"
    elif " " in program:
        remedy = "No shell reads the command: give each word by itself, or use sh -c"
    else:
        remedy = "Check its name and PATH"
    raise InputError(f"cannot run {program!r}: no such program. {remedy}")


def _python_has_torch(command: Sequence[str]) -> bool:
    """Also asked for other commands, which may be scripts that start Python."""
    names = command[:1] if command and command[0] in _PYTHONS else _PYTHONS
    if not (python := next(filter(None, map(shutil.which, names)), None)):
        return False
    try:
        probe = [python, "-c", _FINDS_TORCH]
        return not subprocess.run(probe, input=b"", capture_output=True, timeout=_PROBE_S, check=False).returncode
    except OSError:
        return False
    except subprocess.TimeoutExpired:
        return True  # a slow file system is no reason to swap the user's interpreter
