"""Sweeps of what has no flag: any key of a scenario file, and the keys of one job, flow or policy."""

import json
import re
import shlex
from pathlib import Path

import pandas
import pytest

import testbed
from testbed.experiments.sweep.grid import read_grid
from testbed.scenario.keys import KEYS
from testbed.scenario.options import OPTIONS, HostTable, JobTable, RunTable, TcpTable
from testbed.topology.file import TopologyFile
from tests.own_classes import write_plugins
from tests.support import run, write_workload

TWO_JOBS = """
policies = ["overlap", "net-least-sent"]
[[jobs]]
workers = 2
[[jobs]]
workers = 2
[[background]]
source = "h0"
target = "h2"
[sweep]
"""


def scenarios(scenario=None, **axes):
    grid = read_grid(scenario, axes, predicted=True, spare_seed=1)
    return [grid.scenario(spot) for spot in grid.spots]


def with_axis(folder, line):
    (path := folder / "two.toml").write_text(TWO_JOBS + line)
    return path


def test_only_names_and_lists_are_no_axes():
    declared = {
        key for table in (JobTable, TopologyFile, HostTable, TcpTable, RunTable) for key in table.model_fields
    }
    left = {"name", "description", "preset", "kind", "class_", "arguments", "links", "switches", "schedule"}
    assert declared - {*OPTIONS, *KEYS} == left


def test_a_key_gives_the_scenario_that_a_file_with_it_would(tmp_path):
    text = '[topology]\npreset = "leaf-spine"\noversubscription = 4\nbuffer = "1MB"\n[run]\nwarmup = 2'
    (path := tmp_path / "default.toml").write_text(text + '\n[tcp]\nbacklog = "1MiB"')
    axes = {"topology": "leaf-spine", "buffer": "1MB", "warmup": 2, "backlog": "1MiB", "workers": 8}
    low, high = scenarios(oversubscription=[2, 4], **axes)
    assert high == testbed.load_scenario(path, workers=8, seed=1) != low


def test_a_named_key_changes_only_its_owner(tmp_path):
    lines = 'job2.buckets = [2, 3]\n"bulk1.rate" = "1gbit"\n[sweep.net-least-sent]\nidle = ["5ms"]'
    first, second = scenarios(with_axis(tmp_path, lines))
    assert [[job.buckets for job in each.jobs] for each in (first, second)] == [["default", "2"], ["default", "3"]]
    assert first.background[0].rate_bps == 1e9
    assert [policy.queue.settings for policy in first.policies] == [{}, {"idle": "5ms"}]


def test_a_file_in_a_flag_is_found_from_here(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    write_plugins(here)
    monkeypatch.chdir(here)
    table = Path(write_workload(here, [4000]))
    write_workload(tmp_path, [8000])  # of the same name, beside the scenario
    axes = {"job2.workload": [table.name, "bert"], "job2.scheduler": "express.py:Express"}
    own, builtin = (each.jobs[1] for each in scenarios(with_axis(tmp_path, ""), **axes))
    assert (own.workload.bytes, builtin.workload.name) == (4000, "bert")
    assert own.scheduler.plugin.source == str(here.resolve() / "express.py")


def test_a_series_is_named_after_the_workload_that_its_job_was_given():
    sweep = testbed.sweep(predict=True, buckets="2", policies=["overlap"], **{"job.workload": ["bert", "vgg16"]})
    assert [series.workload for series in sweep.series] == ["bert", "vgg16"]


def test_the_tables_have_each_jobs_own_figures(tmp_path):
    axes = {"job2.workers": [2, 3], "scheduler": "serial", "buckets": "2"}
    sweep = testbed.sweep(with_axis(tmp_path, ""), predict=True, out=tmp_path / "out", **axes)
    first, by_job = (pandas.read_csv(tmp_path / "out" / name) for name in ("points.csv", "points-by-job.csv"))
    assert {*first.scheduler, *by_job.scheduler} == {"serial"}
    frame, shared = sweep.to_dataframe(), ["point", "job2.workers", "job", "policy", "predicted_ms"]
    pandas.testing.assert_frame_equal(frame[shared], by_job[shared], check_dtype=False, rtol=1e-6)
    assert list(by_job[by_job.job == "job1"].predicted_ms) == list(first.predicted_ms)
    assert list(frame.workers.isna()) == list(frame.job == "job2")
    assert re.search("those of the first job, job1.*job2 runs its own scheduler", " ".join(sweep.sentences))


def test_the_command_that_is_stored_repeats_the_sweep():
    axes = {
        "loss": ["0%", "1%"],
        "app-priority.cross_barrier": [True, False],
        "net-least-sent.thresholds": [["1MB", "2MB"]],
    }
    sweep = testbed.sweep(predict=True, buckets="2", policies=["net-least-sent", "app-priority"], **axes)
    assert len({point.policies[1].predicted_ms for point in sweep.points[:2]}) == 2
    done = run(*shlex.split(sweep.command)[1:], "--json")
    assert done.returncode == 0, done.stderr
    again = testbed.SweepResult.model_validate(json.loads(done.stdout))
    assert (again.axes, again.series) == (sweep.axes, sweep.series)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("buffer = [100]", "sweep.buffer: .*has no unit"),
        ("job3.workers = [2]", "no job, flow or policy is called 'job3'. Did you mean"),
        ("job2.worker = [2]", "job2 has no key 'worker'. Did you mean 'workers'"),
        ("job2.workers = [1]", "greater than or equal to 2"),
        ("job2.workers = [2, 2]", "given twice"),
        ("job2.workers = [2026-01-01]", "should be a number"),
        ('net-least-sent.idle = ["soon"]', "'soon'"),
        ('start = ["0s", "1s"]', "vary that of one job"),
        ("overlap.credit = [1]", "overlap has no key 'credit'"),
    ],
)
def test_errors_name_the_line(tmp_path, line, words):
    with pytest.raises(testbed.InputError, match=f"two.toml, line 11, .*{words}"):
        scenarios(with_axis(tmp_path, line))


def test_an_error_in_a_flag_names_it():
    with pytest.raises(testbed.InputError, match=r"--vary app-priority\.lanes: should be less than or equal to 64"):
        scenarios(**{"app-priority.lanes": [1, 65]})
