"""Which clock a sweep's points get, how they share the machine, and which of them are judged together."""

import csv
import json
import os
import threading
import time

import pytest

import testbed
from testbed.backends.virtual import backend
from testbed.core.concurrency import check_interrupted
from testbed.experiments.sweep import plan, run
from testbed.experiments.sweep.plan import make_plan
from tests.namespaces import wait_until
from tests.support import ROOT, write_scenario

TEXT = """policies = ["overlap", "app-priority"]
[[jobs]]
workload = "model.csv"
[sweep]
ratio = [0.5, 1, 2]
"""


@pytest.fixture
def said():
    return []


@pytest.fixture
def go(tmp_path, said):
    path = write_scenario(tmp_path, TEXT, sizes=[4_000_000] * 3)
    return lambda **options: testbed.sweep(path, out=tmp_path / "out", progress=said.append, **options)


@pytest.fixture
def machine(monkeypatch):
    def have(cores, free_gib=100):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
        monkeypatch.setattr(backend, "free_memory_bytes", lambda: free_gib * 2**30)
        monkeypatch.setattr(run, "POOL", backend.Pool())  # the shared one may have read the free memory already

    return have


def reasons(said):
    return [line for line in said if line.startswith("Using the real clock")]


def test_auto_takes_the_virtual_clock_and_says_so(go, emulator, build_kernel, said, tmp_path):
    build_kernel()
    result = go()
    assert {(each.clock, each.kernel) for each in (result, *result.points)} == {("virtual", "7.0.0")}
    assert "The points ran on the virtual clock, in Linux 7.0.0." in result.sentences
    assert (reasons(said), testbed.load_result(tmp_path / "out")) == ([], result)


def test_resuming_with_repeats_measures_again_what_stopped_early(go, emulator, build_kernel, tmp_path):
    build_kernel()
    stored = tmp_path / "out" / go().points[0].folder / "result.json"
    document = json.loads(stored.read_text())
    del document["policies"][0]["runs"][2]
    stored.write_text(json.dumps(document))
    go()
    assert len(emulator.calls) == 3
    go(repeats=3)
    assert len(emulator.calls) == 4


def test_the_reason_for_the_real_clock_is_given_once(go, emulator, said):
    assert (go().clock, len(emulator.calls)) == ("real", 3)
    (reason,) = reasons(said)
    assert "`testbed kernel`" in reason or "x86-64" in reason


def test_auto_falls_back_once_where_guests_do_not_start(go, build_kernel, said, monkeypatch):
    def refuse(*_):
        raise testbed.MachineError("no ptrace")

    build_kernel()
    monkeypatch.setattr(backend.POOL, "try_to_boot", refuse)
    assert (go().clock, reasons(said)) == ("real", ["Using the real clock: no ptrace."])


def test_the_virtual_clock_without_a_kernel_stores_nothing(go, emulator, tmp_path):
    with pytest.raises(testbed.MachineError, match="virtual clock"):
        go(clock=["real", "virtual"])
    assert (emulator.calls, (tmp_path / "out").exists()) == ([], False)


def test_a_resumed_sweep_keeps_the_real_clock(go, emulator, build_kernel):
    emulator.mishaps = {2: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        go(workers=[2, 3])
    build_kernel()
    with pytest.raises(testbed.InputError, match="resume it with --clock real"):
        go(workers=[2, 3], clock="virtual")
    assert [point.clock for point in go(workers=[2, 3]).points] == ["real"] * 6
    assert go(workers=[2, 3], clock="real").status == "complete"


def test_a_resumed_sweep_never_leaves_the_virtual_clock(go, emulator, build_kernel, monkeypatch):
    def missing():
        raise testbed.MachineError("not built")

    build_kernel()
    emulator.mishaps = {1: testbed.RunError("lost")}
    go(clock="virtual")
    monkeypatch.setattr("testbed.backends.kernel.cache.find", missing)
    with pytest.raises(testbed.MachineError, match="not built"):
        go()
    assert len(emulator.calls) == 3


def test_a_sweep_of_the_first_release_reads_as_real_and_can_be_resumed(emulator, tmp_path):
    file = ROOT / "tests" / "fixtures" / "format-1" / "sweep.json"
    old = testbed.load_result(file)
    assert {(each.clock, each.kernel) for each in (old, *old.points)} == {("real", old.machines[0].kernel)}
    (tmp_path / "result.json").write_bytes(file.read_bytes())
    axes = {key: values[0] if key == "policies" else values for key, values in old.axes.items()}
    resumed = testbed.sweep("equal-layers", out=tmp_path, clock="real", **axes)
    assert (resumed.status, resumed.started) == ("complete", old.started)


@pytest.mark.parametrize(("change", "judged"), [("cores", [3]), ("kernel", [1, 2]), ("versions", [1, 2])])
def test_virtual_points_are_judged_apart_only_if_their_software_differs(go, emulator, build_kernel, change, judged):
    build_kernel()
    emulator.mishaps = {2: testbed.RunError("lost")}
    go()
    if change == "kernel":
        emulator.guest_kernel = "8.0.0"
    else:
        emulator.machine = emulator.machine.model_copy(
            update={change: {"cores": 64, "versions": {"torch": "9"}}[change]}
        )
    assert sorted(study.accuracy.points for study in go().studies) == judged


def test_the_two_clocks_are_compared_and_never_pooled(go, emulator, build_kernel, tmp_path):
    build_kernel()
    emulator.mishaps = {6: "overlap"}
    result = go(clock=["virtual", "real"])
    assert (result.clock, result.kernel) == ("both", f"7.0.0, {emulator.machine.kernel}")
    places = {result.place(study.machine): study.accuracy.points for study in result.studies}
    assert places == {"the virtual clock": 3, "the real clock": 3}
    assert any("trusted on both clocks: 5. The clocks differ by a median of 0.0%" in s for s in result.sentences)
    with (tmp_path / "out" / "points.csv").open(newline="") as file:
        assert {(row["given_clock"], row["clock"]) for row in csv.DictReader(file)} == {
            ("virtual", "virtual"),
            ("real", "real"),
        }
    virtual, *_, real = json.loads((tmp_path / "out" / "result.json").read_text())["points"]
    assert {key: type(value) for key, value in virtual.items()} == {key: type(value) for key, value in real.items()}


@pytest.mark.parametrize(("cores", "free_gib", "at_once", "each"), [(2, 100, 2, 1), (7, 100, 3, 2), (7, 5, 2, 1)])
def test_virtual_points_share_the_machine_and_real_ones_have_it_alone(
    go, emulator, build_kernel, machine, monkeypatch, cores, free_gib, at_once, each
):
    running, seen, all_there = set(), {"virtual": [], "real": []}, threading.Event()

    def watched(scenario, out, say, cores, free_bytes):
        running.add(out)
        seen[scenario.run.clock].append((len(running), cores))
        if len(running) == at_once:
            all_there.set()
        assert all_there.wait(30)
        result = emulator.measure(scenario, out, say)
        running.remove(out)
        return result

    build_kernel()
    machine(cores, free_gib)
    monkeypatch.setattr(plan, "measure", watched)
    go(clock=["real", "virtual"])
    assert (max(seen["virtual"]), seen["real"]) == ((at_once, each), [(1, 1)] * 3)


def test_ctrl_c_ends_the_points_under_way_and_keeps_the_others(
    emulator, build_kernel, machine, monkeypatch, tmp_path
):
    first, waiting = threading.Lock(), []

    def only_one_ends(scenario, out, say, *_):
        if first.acquire(blocking=False):
            wait_until(lambda: waiting)
            return emulator.measure(scenario, out, say)
        waiting.append(out)
        while True:
            check_interrupted()
            time.sleep(0.01)

    def interrupt(_):
        if emulator.calls:
            raise KeyboardInterrupt

    build_kernel()
    machine(2)
    monkeypatch.setattr(plan, "measure", only_one_ends)
    with pytest.raises(KeyboardInterrupt):
        testbed.sweep(write_scenario(tmp_path, TEXT), out=tmp_path / "out", progress=interrupt)
    stored = testbed.load_result(tmp_path / "out")
    assert stored.status == "interrupted"
    assert sorted(point.status for point in stored.points) == ["measured", "pending", "pending"]


def test_more_cores_shorten_the_expected_duration_of_the_virtual_clock_alone(emulator, machine, tmp_path):
    def expected_s(clock, cores):
        machine(cores)
        planned = make_plan(write_scenario(tmp_path, TEXT), {"clock": clock}, predict=False, out=None, retry=False)
        return run.Local(planned, print).left_s()

    assert expected_s("real", 3) == expected_s("real", 1)
    assert expected_s("virtual", 3) < 0.7 * expected_s("virtual", 1)
