"""scripts/test-gpu, on a machine without a GPU."""

import os
import subprocess
import sys

from tests.support import ROOT


def check(*flags):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([ROOT / "scripts/test-gpu", *flags], env=environment, capture_output=True, text=True)


def test_the_checks_pass_with_streams_that_end_late():
    """Other tests run all the loops on the CPU. These two read the flags and the buffers that came back."""
    done = check("--rehearse", "--loop", "unused parameters", "--loop", "buffers")
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("for no later kernel", "--train", "set_default_device", "DDP: buffers", "nothing about a GPU"):
        assert words in done.stdout


def test_it_fails_without_a_gpu():
    done = check()
    assert (done.returncode, done.stdout, "sees no GPU" in done.stderr) == (1, "", True)
