"""The command's environment: the caller's, with what torchrun would add on a cluster of one-rank nodes."""

import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from testbed.errors import InputError
from testbed.network.names import job_address
from testbed.runner.foreign.setting import Setting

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
