"""`sweep --slurm` against a real Slurm."""

import csv
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import testbed
from tests.namespaces import wait_until
from tests.own_classes import write_plugins
from tests.slurm.cluster import NODE, one_node_slurm
from tests.support import COMMAND, write_scenario

TEXT = """policies = ["overlap", "oldest.toml"]
[[jobs]]
workload = "model.csv"
workers = 2
[run]
iterations = 2
repeats = 1
slow = 1
thin = 1
[sweep]
ratio = 1
clock = ["auto", "real"]
"""


@pytest.fixture(scope="module")
def slurm():
    with one_node_slurm() as cluster:
        yield cluster


@pytest.fixture
def out(tmp_path):
    return tmp_path / "it's $HOME; out"


@pytest.fixture
def command(tmp_path, out):
    write_plugins(tmp_path)
    return [*COMMAND, "sweep", write_scenario(tmp_path, TEXT), "--slurm", "--out", out]


def hear(process, pattern):
    said = []
    for line in process.stderr:
        said.append(line)
        if match := re.search(pattern, line):
            return match
    pytest.fail("".join(said))


def send(process, ending):
    """To the sweep itself, which is the child of nsenter."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[1] == str(process.pid):
                os.kill(int(stat.parent.name), ending)
    return process.wait(30)


def test_a_sweep_outlives_a_lost_job_and_its_own_death(slurm, command, out):
    assert slurm.run("id", "-u").stdout.strip() != "0"
    first = slurm.start(*command, "--sbatch", "comment=two words; $(date)", stderr=subprocess.PIPE)
    jobs = {match[2]: match[1] for match in (hear(first, r"Job (\d+): .*clock (\w+)") for _ in range(2))}
    lost, second = jobs.values()
    wait_until(lambda: slurm.jobs()[lost] == "RUNNING")
    assert slurm.jobs()[second] == "PENDING"  # the real clock has the node to itself
    shown = {clock: slurm.run("scontrol", "show", "job", job).stdout for clock, job in jobs.items()}
    assert "OverSubscribe=NO" in shown["real"]
    assert {"OverSubscribe=OK", "NumCPUs=2", "MinMemoryNode=4390M"} <= set(shown["auto"].split())
    assert "Comment=two words; $(date)" in shown["real"]
    slurm.run("scancel", lost)
    hear(first, rf"Job {lost} was lost \(CANCELLED\)")
    again = hear(first, r"Job (\d+):")[1]
    send(first, signal.SIGKILL)

    done = slurm.run(*command)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"Following the jobs .*{again}", done.stderr)
    assert max(map(int, slurm.jobs())) == int(again)  # nothing was submitted twice
    result = testbed.load_result(out)
    assert [(point.status, point.node) for point in result.points] == [("measured", NODE)] * 2
    assert [point.clock for point in result.points] == ["virtual", "real"]
    assert sorted(Path(point.folder).name for point in result.points) == ["attempt-1", "attempt-2"]
    for point in result.points:
        full = testbed.load_result(out / point.folder)
        assert full.scenario.run.clock == point.clock  # a job never chooses
        policies = full.policies
        assert [policy.name for policy in policies] == ["overlap", "oldest"]
        assert all(tree.sent_bytes > 1_000_000 for policy in policies for tree in policy.runs[0].queues.values())
    with (out / "points.csv").open(newline="") as file:
        assert {row["node"] for row in csv.DictReader(file)} == {NODE}
    assert f"Slurm nodes: {NODE}" in (out / "report.html").read_text()


def test_ctrl_c_cancels_the_jobs(slurm, command, out):
    process = slurm.start(*command, "--sbatch", "hold", "--slurm-jobs", 1, stderr=subprocess.PIPE)
    job = hear(process, r"Job (\d+):")[1]
    hear(process, "holds jobs back: JobHeld")
    assert slurm.jobs("PENDING") == {job: "PENDING"}
    assert send(process, signal.SIGINT) == 130
    assert (slurm.jobs()[job], testbed.load_result(out).status) == ("CANCELLED", "interrupted")


def test_a_refusal_is_told_in_slurms_words(slurm, command, out):
    done = slurm.run(*command, "--sbatch", "partition=absent")
    assert (done.returncode, "invalid partition" in done.stderr.lower()) == (2, True), done.stderr
    assert not list(out.glob("points/*/attempt-*"))
