"""The parts of `exec` that need no network."""

import os
import re
import sys
from pathlib import Path

import pytest

import testbed
from testbed.backends.network.names import host_names
from testbed.cli.app import app
from testbed.experiments.exec.client import Output
from testbed.experiments.exec.order import Ending, Report, Traffic
from testbed.experiments.exec.setting import load_setting, shared_environment
from testbed.runtime.trial import CpuUse, PortReport, TrialReport
from testbed.schema.result import Calibration
from testbed.schema.topology import Topology, WireReport
from testbed.validity import exec_checks
from tests.support import ROOT, run

MACHINE = Calibration(collective_s=0.001, capacity_bytes_per_s=1e9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give one of"),
        ("--shell -- true", "give one of"),
        ("python train.py", "put -- before the command"),
        ("--cli --json", "--json is for a command"),
        ("--slow 2 -- true", "cannot scale"),
        ("--clock virtual -- true", "exec needs the real clock"),
        ("--timeout 5 -- true", "--timeout: "),
        ("--timeout 0s -- true", "above zero"),
        ("--policy overlap --policy serial -- true", "one policy"),
        ("default -- true", "choose a policy with --policy"),
        ("background --policy overlap -- true", "no background flows"),
        ("take-turns --policy overlap -- true", "one job"),
        ("slow.toml -- true", "slow.toml, line 2, run.slow: exec cannot scale"),
        ("-- nonesuch", "cannot run 'nonesuch'"),
        ("-- train.py", "Put python before it"),
        ("-- torchrun train.py", "takes the place of torchrun"),
        ("--out . -- true", "rank0.log already exists"),
    ],
)
def test_what_cannot_apply_is_refused_and_leaves_nothing(tmp_path, monkeypatch, line, message):
    (tmp_path / "slow.toml").write_text("[run]\nslow = 4")
    (tmp_path / "rank0.log").write_text("mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(sys, "argv", ["testbed", "exec", *line.split()])
    with pytest.raises(testbed.InputError, match=message):
        app(sys.argv[1:], standalone_mode=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank0.log", "slow.toml"]
    assert (tmp_path / "rank0.log").read_text() == "mine"


def test_every_flag_is_documented():
    flags = set(re.findall(r"--[a-z][a-z-]+", run("exec", "--help").stdout)) - {"--help"}
    assert {flag for flag in flags if flag not in (ROOT / "docs" / "exec.md").read_text()} == set()


@pytest.mark.parametrize("has_torch", [True, False])
def test_the_python_on_path_is_kept_if_it_has_torch(tmp_path, monkeypatch, has_torch):
    (tmp_path / "python").write_text(f"#!/bin/sh\nexit {int(not has_torch)}")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "MKL_NUM_THREADS": "3"})
    environment, notes = shared_environment(load_setting(None, {}), ["python", "train.py"])
    first = tmp_path if has_torch else Path(sys.executable).parent
    assert (environment["PATH"].split(":")[0], bool(notes)) == (str(first), not has_torch)
    assert (environment["OMP_NUM_THREADS"], environment["MKL_NUM_THREADS"]) == ("1", "3")


def test_names_that_are_no_host_names_get_others():
    topology = Topology(name="t", hosts=("gpu-a", "a b\nc", "X", "x", "node0"), switches=("wire",), links=())
    assert list(host_names(topology).values()) == ["gpu-a", "node1", "node2", "node3", "node4", "node5"]


def test_lines_of_different_ranks_never_mix(tmp_path, capfdbinary):
    with (tmp_path / "0").open("wb") as first, (tmp_path / "1").open("wb") as second:
        output = Output([first, second], stdout=1)
        for rank, stream, data in [(0, 1, b"a"), (1, 1, b"\xff\n10%\r"), (0, 2, b"e\n"), (0, 1, b"b\nc")]:
            output.add(rank, stream, data)
        output.flush()
    assert capfdbinary.readouterr() == (b"[1] \xff\n[1] 10%\r[0] ab\n[0] c\n", b"[0] e\n")
    assert (tmp_path / "0").read_bytes() == b"ae\nb\nc"


def doubts(windows, *, wire=None, **options):
    """Of the stored example's ports, with these pairs of sent bytes and CPU use."""
    stored = testbed.load_result(ROOT / "tests" / "fixtures" / "format-1" / "exec.json")
    scenario = load_setting(None, {"workers": 2, "rate": "100mbit", **options}).scenario
    ports = {
        name: PortReport(
            settled={"sent_bytes": 0, "unranked_bytes": 0},
            final=port.queue,
            as_asked=True,
            watcher_failure=None,
            peak_backlog_bytes=0,
            mean_backlog_bytes=0,
        )
        for name, port in stored.ports.items()
    }
    cpu = CpuUse(cores=2, busy=[busy for _, busy in windows], steal=0)
    report = Report(
        ending=Ending(codes=[0, 0], stopped=[], cause="done", failed_rank=None, run_s=60),
        traffic=Traffic(peak_bps={}, hosts_peak_bps=0, windows=[(0.1, sent) for sent, _ in windows]),
        links=TrialReport(jobs=[], flows=[], ports=ports, wire=wire, tcp={}, cpu=cpu, timed_s=60, changes_late_s=0),
    )
    return "; ".join(exec_checks.check(scenario, report, MACHINE)[1])


def test_the_cpu_counts_only_from_the_first_traffic_to_the_last():
    importing, calm = [(10, 1.0)] * 50, [(10**6, 0.3)] * 10
    assert doubts(importing + calm + importing) == ""
    assert "saturated during 33%" in doubts(calm + [(0, 1.0)] * 10 + calm)
    assert "saturated during 100%" in doubts(([(10**6, 1.0)] + [(0, 0.1)] * 20) * 3)
    assert "too briefly" in doubts(importing + calm[:2])


def test_links_and_queues_that_were_not_as_asked_are_doubts():
    calm, wire = [(10**6, 0.3)] * 10, WireReport(method="relay", late_mean_s=0.0002)
    assert "relay added 200 µs" in doubts(calm, wire=wire, delay="50us")
    assert doubts(calm, wire=wire, delay="20ms") == ""
    assert "acted as a FIFO" in doubts(calm, policies=["net-marked"])


def test_a_long_delay_at_one_time_does_not_excuse_the_relay_at_another(tmp_path):
    calm, wire = [(10**6, 0.3)] * 10, WireReport(method="relay", late_mean_s=0.0005)

    def under(first, then):
        path = tmp_path / "links.toml"
        path.write_text(f'kind = "star"\ndelay = "{first}"\n[[schedule]]\nat = "1s"\ndelay = "{then}"\n')
        return doubts(calm, wire=wire, topology=path)

    assert under("20ms", "40ms") == ""
    assert "relay added 500 µs on average to a link's delay of 500 µs" in under("1ms", "40ms")
    assert under("40ms", "1ms") == under("1ms", "40ms")


def test_the_rate_that_it_names_is_one_that_it_trusts():
    def scenario(rate_bps):
        return load_setting(None, {"topology": "leaf-spine", "rate": f"{rate_bps:.0f}bit"}).scenario

    highest_bps, easy_bps = exec_checks.carried_rates_bps(scenario(10e9), MACHINE)
    assert easy_bps < highest_bps < 10e9
    assert exec_checks.capacity_doubt(scenario(highest_bps), MACHINE) is None
    assert "cannot carry" in exec_checks.capacity_doubt(scenario(1.11 * highest_bps), MACHINE)
