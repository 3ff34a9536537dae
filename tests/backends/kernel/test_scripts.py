"""When scripts/run builds the kernel. Its Python is a stand-in, which notes what it is asked."""

import shutil
import subprocess

import pytest

from tests.backends.kernel.stand_ins import script
from tests.support import ROOT

PYTHON = """
shift 2
case "$*" in
testbed.backends.kernel) echo {state}; exit ;;
"testbed kernel") status={status} ;;
esac
echo "$*" >>{calls}
exit ${{status:-0}}
"""


def run(machine, line, state="untried", status=0):
    checkout, calls = machine.folder / "checkout", machine.folder / "calls"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    with (checkout / "scripts/setup.sh").open("a") as setup:
        setup.write("install() { :; }\n")
    (checkout / ".venv/bin").mkdir(parents=True)
    script(checkout / ".venv/bin/python", PYTHON.format(state=state, status=status, calls=calls))
    script(machine.programs / "bzip2", "")
    done = subprocess.run([checkout / "scripts/run", *line.split()], capture_output=True, text=True, check=False)
    assert done.stdout == ""
    return done.returncode, [call.removeprefix("testbed ") for call in calls.read_text().splitlines()]


@pytest.mark.parametrize("line", ["", "compare --clock virtual", "bench", "sweep study", "doctor"])
def test_it_builds_before_an_emulation(machine, line):
    assert run(machine, line) == (0, ["kernel", line or "compare"])


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "compare -h",
        "compare --clock real",
        "bench --clock=real",
        "sweep --predict",
        "predict",
        "list",
        "kernel --source linux.tar",
    ],
)
def test_it_builds_for_nothing_else(machine, line):
    assert run(machine, line) == (0, [line])


@pytest.mark.parametrize("state", ["built", "failed"])
def test_it_builds_only_once(machine, state):
    assert run(machine, "compare", state) == (0, ["compare"])


@pytest.mark.parametrize(("status", "outcome"), [(2, (0, ["kernel", "compare"])), (130, (130, ["kernel"]))])
def test_the_run_goes_on_after_a_failure_but_not_after_an_interrupt(machine, status, outcome):
    assert run(machine, "compare", status=status) == outcome
