"""What a user's command runs in: the network of a scenario, and an environment.

The environment is the caller's, with what torchrun would add on a cluster whose nodes have one rank each.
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
from testbed.experiments.size import check_size
from testbed.queues import make_queue
from testbed.scenario.options import ScenarioFile
from testbed.scenario.request import read_source
from testbed.scenario.resolve import resolve
from testbed.scenario.source import locate, presets
from testbed.schedulers import scheduler_of
from testbed.schema.scenario import Policy, Scenario

_DEFAULT_POLICY = "overlap"
_PYTHONS = ("python", "python3")
_FINDS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
_PROBE_S = 30
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


@dataclass(frozen=True)
class Setting:
    """The network and the queue that a command, a shell or the CLI gets."""

    scenario: Scenario
    """The scenario, with one job and one policy. The job's workload means nothing."""
    policy_source: str
    """The policy's name if it is a preset, and else its absolute path."""
    notes: tuple[str, ...]
    """What the user should know about the parts of the scenario that do not apply."""


def load_setting(name: str | None, options: Mapping[str, Any]) -> Setting:
    """Resolve a scenario, with options as for `resolve`, and keep the one policy whose queue is installed."""
    policies = options.get("policies") or ([] if name else [_DEFAULT_POLICY])
    scenario = resolve(name, {**options, "policies": policies or None}, command="exec")
    check_size(scenario)
    policy, notes = policies[0] if policies else _DEFAULT_POLICY, []
    path = locate("policy", policy)
    if name:
        source = read_source(name)
        file = source.parse(ScenarioFile)
        if not policies and "policies" in file.model_fields_set:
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


def _policy_notes(policy: Policy) -> list[str]:
    notes = []
    if scheduler_of(policy.scheduler).needs_wrap:
        notes.append(
            f"Only the queue of {policy.name} is installed. Its scheduler, {policy.scheduler.name}, runs only if "
            "the script runs under `testbed wrap`, or calls testbed.wrap(model, optimizer)."
        )
    if make_queue(policy.queue).hint:
        notes.append(f"The queue {policy.queue.name} acts as a FIFO unless the script marks its packets.")
    return notes


def shared_environment(setting: Setting, command: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that all ranks have, and notes about them for the user."""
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
    """Each host's own variables. LOCAL_RANK is 0 everywhere, so of several GPUs each rank sees one, as device 0."""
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
    """Refuse a program that cannot be started, with the likeliest remedy."""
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
    """Whether the Python on PATH has torch. That matters for any command, since a script may start Python."""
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
