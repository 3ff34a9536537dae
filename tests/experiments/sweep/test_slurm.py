"""What the dispatcher makes of each fate of a job. tests/slurm runs a real Slurm."""

import signal

import pytest

import testbed
from testbed.analysis.sweep.store import JOB_NOTE, job_note
from testbed.backends.sandbox import Sandbox
from testbed.experiments.sweep import slurm as dispatch
from testbed.schema.sweep import JobNote
from tests.support import write_scenario

TEXT = """policies = ["serial", "overlap", "app-priority"]
[[jobs]]
workload = "model.csv"
[sweep]
ratio = [0.5, 1, 2]
"""


class FakeSlurm:
    """Each job ends when the queue is next listed. `fates` says how, by its id, if not well."""

    def __init__(self, emulator):
        self.emulator, self.fates, self.limit, self.outages = emulator, {}, 99, 0
        self.asked = []
        self.submitted, self.cancelled, self.queued, self.listed = [], [], {}, {}

    def submit(self, scenario, attempt, name, minutes, options):
        (attempt / JOB_NOTE).parent.mkdir(parents=True)
        if len(self.queued) >= self.limit:
            raise testbed.RunError("QOSMaxSubmitJobPerUserLimit")
        self.submitted.append((attempt.parent.name, minutes))
        self.asked.append((scenario.run.clock, options))
        self.queued[str(len(self.submitted))] = scenario, attempt, name
        return str(len(self.submitted))

    def own_jobs(self):
        if self.queued and self.outages:
            self.outages -= 1
            raise testbed.RunError("squeue failed: Socket timed out")
        for job, (scenario, attempt, name) in self.queued.items():
            fate = self.fates.get(job, {})
            if isinstance(fate, dict):
                note = JobNote(job=job, node=f"node{job}", **fate)
                if not note.error:
                    self.emulator.machine = self.emulator.machine.model_copy(update={"cores": self.cores(job)})
                    self.emulator.measure(scenario, attempt, print)
                (attempt / JOB_NOTE).write_text(note.model_dump_json())
            if fate != "forgotten":
                self.listed[job] = dispatch.Listed(fate if isinstance(fate, str) else "COMPLETED", "None", name)
        self.queued = {}
        return self.listed

    def cores(self, job):
        return 2

    def cancel(self, jobs):
        self.cancelled += jobs
        self.listed = {job: seen for job, seen in self.listed.items() if job not in jobs}


@pytest.fixture
def slurm(emulator, monkeypatch):
    fake = FakeSlurm(emulator)
    for name in ("submit", "own_jobs", "cancel"):
        monkeypatch.setattr(dispatch, name, getattr(fake, name))
    monkeypatch.setattr(dispatch, "require_slurm", lambda: None)
    monkeypatch.setattr(dispatch, "POLL_S", (0, 0))
    monkeypatch.setattr(dispatch, "FILE_LAG_S", 0.01)
    return fake


@pytest.fixture
def go(tmp_path):
    path = write_scenario(tmp_path, TEXT)
    return lambda **options: testbed.sweep(path, **{"out": tmp_path / "out", "slurm": True} | options)


def test_unlike_nodes_are_announced_and_judged_apart(go, slurm):
    slurm.cores, said = lambda job: 64 if job == "2" else 2, []
    result = go(progress=said.append)
    cores = {point.node: result.machines[point.machine].cores for point in result.points}
    assert cores == {"node1": 2, "node2": 64, "node3": 2}
    assert {result.machines[study.machine].cores: study.accuracy.points for study in result.studies} == {
        2: 2,
        64: 1,
    }
    assert sum(line.startswith("node2 is unlike") for line in said) == 1
    assert go().points == result.points


def test_on_the_virtual_clock_jobs_share_their_nodes_and_unlike_nodes_are_pooled(go, slurm, build_kernel):
    build_kernel()
    slurm.cores, said = lambda job: 64 if job == "2" else 2, []
    result = go(progress=said.append)
    assert slurm.asked == [("virtual", {"cpus-per-task": "2", "mem": "4390M"})] * 3  # two guests of 1.5 GiB in 70%
    assert [study.accuracy.points for study in result.studies] == [3]
    assert not any("unlike" in line for line in said)


@pytest.mark.parametrize(
    ("clock", "sbatch", "asked"),
    [
        ("real", [], {"exclusive": True, "mem": "0"}),
        ("real", ["mem=9G"], {"exclusive": True, "mem": "9G"}),
        ("virtual", ["exclusive"], {"exclusive": True, "mem": "0"}),
        ("virtual", ["cpus_per_task=4"], {"cpus-per-task": "4", "mem": "8779M"}),
        (
            "virtual",
            ["mem-per-cpu=3G", "oversubscribe"],
            {"cpus-per-task": "2", "mem-per-cpu": "3G", "oversubscribe": True},
        ),
    ],
)
def test_a_job_asks_for_what_its_clock_needs_unless_the_user_says(go, slurm, build_kernel, clock, sbatch, asked):
    build_kernel()
    go(clock=clock, sbatch=sbatch, ratio=1)
    assert slurm.asked == [(clock, asked)]


def test_a_point_whose_jobs_are_all_lost_fails_alone_and_is_tried_on_resuming(go, slurm):
    slurm.fates = {"1": "TIMEOUT", "4": "forgotten", "5": "NODE_FAIL"}
    (failed,) = [point for point in go().points if point.status != "measured"]
    assert "3 jobs were lost, the last as NODE_FAIL" in failed.error
    first, second, third = (minutes for point, minutes in slurm.submitted if point == failed.id)
    assert (second, third) == (2 * first, 4 * first)
    assert (go().status, len(slurm.submitted)) == ("complete", 6)


def test_a_points_own_error_is_not_submitted_again(go, slurm):
    slurm.fates = {"2": {"error": "rank 1 died"}}
    assert ([point.error for point in go().points if point.error], len(slurm.submitted)) == (["rank 1 died"], 3)


def test_an_unfit_node_is_named_and_ends_the_sweep(go, slurm):
    slurm.fates = {"2": {"error": "no namespaces", "unfit": True}, "3": "RUNNING"}
    with pytest.raises(testbed.MachineError, match=r"no namespaces.*exclude=node2"):
        go()
    assert "3" in slurm.cancelled
    assert go().status == "complete"


def test_a_job_on_a_node_without_user_namespaces_neither_tries_nor_advises_sudo(tmp_path, monkeypatch):
    prefixes = []
    monkeypatch.setattr(Sandbox, "_launch", lambda _, prefix: prefixes.append(prefix) or "not permitted")
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURMD_NODENAME", "node7")
    (tmp_path / JOB_NOTE).parent.mkdir()
    dispatch.measure_point(testbed.load_scenario(clock="real").model_dump_json(), str(tmp_path))
    error = "this machine refuses new namespaces (not permitted). A job never uses sudo."
    assert (job_note(tmp_path), prefixes) == (JobNote(job="7", node="node7", error=error, unfit=True), [[]])


def test_a_sweep_that_loses_touch_with_slurm_stays_unfinished(go, slurm, monkeypatch, tmp_path):
    slurm.outages = 1
    monkeypatch.setattr(dispatch, "OUTAGE_S", -1)
    with pytest.raises(testbed.RunError, match="resume when Slurm is back"):
        go()
    assert (testbed.load_result(tmp_path / "out").status, slurm.cancelled) == ("unfinished", [])


def test_a_limit_on_submissions_and_an_outage_only_delay_it(go, slurm):
    slurm.limit, slurm.outages = 1, 3
    result = go()
    assert (result.status, len(slurm.submitted)) == ("complete", 3)
    assert all(point.folder.endswith("attempt-1") for point in result.points)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sbatch": ["comment=a\ndate"]}, "long options"),
        ({"sbatch": ["-p cpu"]}, "long options"),
        ({"sbatch": ["oversub"]}, "one node to itself"),
        ({"sbatch": ["exclusive=user"]}, "one node to itself"),
        ({"sbatch": ["cpus-per-task=many"]}, "number of cores"),
        ({"sbatch": ["--job_name=x"]}, "finds its jobs"),
        ({"slurm_jobs": 0}, "at least 1"),
        ({"predict": True}, "needs no cluster"),
        ({"slurm": False, "sbatch": ["partition=cpu"]}, "with --slurm"),
    ],
)
def test_bad_settings_submit_and_store_nothing(go, slurm, tmp_path, options, words):
    with pytest.raises(testbed.InputError, match=words):
        go(**options)
    assert (slurm.submitted, (tmp_path / "out").exists()) == ([], False)


def test_without_slurm_the_missing_program_is_named(go, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(testbed.MachineError, match="needs sbatch"):
        go()
