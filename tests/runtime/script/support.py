import os
import re
import socket
import subprocess
import sys
from pathlib import Path

STACKS = Path(__file__).with_name("stacks")
WRAP = ("-m", "testbed", "wrap")
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def python(*arguments, env=LOOPBACK, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=400, check=False, **options)


def torchrun(*arguments, cwd):
    """Run two ranks, which must succeed."""
    flags = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    done = python("-m", "torch.distributed.run", *flags, *arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def summaries(output):
    """Each model's policy, steps and overlapped steps, as `testbed wrap` has printed them."""
    lines = re.findall(r"testbed: \w+ made (\d+) steps under ([\w-]+)(?:, and (\d+) of them overlapped)?", output)
    return [(policy, int(steps), int(overlapped or 0)) for steps, policy, overlapped in lines]
