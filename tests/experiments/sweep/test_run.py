import csv
import json

import pytest

import testbed
from testbed import sweep
from testbed.analysis.sweep.store import SweepFolder
from testbed.core.progress import Notice
from testbed.experiments.sweep import plan
from tests.support import write_scenario, write_workload

TEXT = """policies = ["serial", "overlap", "net-newest", "app-priority"]
[[jobs]]
workload = "model.csv"
[sweep]
ratio = [0.5, 1, 2]
"""


@pytest.fixture
def go(tmp_path):
    path = write_scenario(tmp_path, TEXT, sizes=[4_000_000] * 3)
    return lambda **options: sweep(path, out=tmp_path / "out", **options)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(folder):
    with (folder / "points.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_points_hold_their_results_figures_and_lie_on_the_curve(go, emulator, tmp_path):
    result = go()
    assert testbed.load_result(tmp_path / "out") == result
    curve = result.series[0].curve
    for point in result.points:
        full = testbed.load_result(tmp_path / "out" / point.folder)
        assert [each.iteration_ms for each in point.policies] == [each.iteration_ms for each in full.policies]
        assert point.policies[2].share == full.verdict.policies["net-newest"].share
        (index,) = [index for index, ratio in enumerate(curve.ratios) if abs(ratio / point.ratio - 1) < 2e-6]
        assert curve.predicted_ms["overlap"][index] == pytest.approx(full.policies[1].predicted_ms, rel=1e-5)
    assert result.studies[0].accuracy.median_error == pytest.approx(0.01, abs=0.001)
    table = rows(tmp_path / "out")
    assert len(table) == 12
    assert float(table[5]["measured_ms"]) == pytest.approx(result.points[1].policies[1].iteration_ms.median)


def test_an_interrupted_sweep_resumes_with_its_seed_and_repeats_nothing(go, emulator, tmp_path):
    emulator.mishaps = {2: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        go()
    first, kept = testbed.load_result(tmp_path / "out"), snapshot(tmp_path / "out" / "points")
    assert (first.status, sorted(point.status for point in first.points)) == (
        "interrupted",
        ["measured", "pending", "pending"],
    )
    result = go()
    assert (result.status, result.seed, result.started) == ("complete", first.seed, first.started)
    assert sorted(emulator.calls) == sorted(["0001", "0002", "0003", emulator.calls[1]])
    assert kept.items() <= snapshot(tmp_path / "out" / "points").items()


def test_only_a_points_notices_reach_the_user(go, emulator, monkeypatch):
    def talkative(scenario, out, say, *_):
        say(Notice("waiting"))
        say("running")
        return emulator.measure(scenario, out, say)

    said = []
    monkeypatch.setattr(plan, "measure", talkative)
    go(ratio=1, progress=said.append)
    assert ("  Point 0001: waiting" in said, "  Point 0001: running" in said) == (True, False)


def test_a_failed_point_ends_nothing_and_is_tried_again(go, emulator):
    emulator.mishaps = {1: testbed.RunError("rank 2 died")}
    result = go()
    assert (result.status, sum(point.status == "measured" for point in result.points)) == ("failed", 2)
    assert any("rank 2 died" in sentence for sentence in result.sentences)
    assert (go().status, emulator.calls[3:]) == ("complete", emulator.calls[:1])


def test_an_untrusted_point_is_marked_and_measured_again_only_if_asked(go, emulator, tmp_path):
    emulator.mishaps = {1: "overlap"}
    (point,) = [point for point in go().points if not point.trusted]
    assert point.policies[2].outcome == "inconclusive"
    own = [row for row in rows(tmp_path / "out") if int(row["point"]) == int(point.id)]
    assert [row["trusted"] for row in own] == ["true", "false", "true", "true"]
    assert {row["speedup_over_overlap"] for row in own} == {""}
    go()
    assert len(emulator.calls) == 3
    assert all(point.trusted for point in go(retry=True).points)
    assert emulator.calls[3:] == [point.id]


@pytest.mark.parametrize("options", [{"ratio": [0.5, 1, 3]}, {"workers": 3}, {"seed": 1}, {"predict": True}, {}])
def test_another_sweep_is_refused(go, emulator, tmp_path, options):
    go()
    before = snapshot(tmp_path / "out")
    if not options:
        write_workload(tmp_path, [4_000_000, 3_000_000, 5_000_000], 30, 60)
    with pytest.raises(testbed.InputError, match="holds another sweep"):
        go(**options)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("text", ['{"format": 1, "kind": "sw', '{"format": 2, "kind": "sweep"}'])
def test_an_unreadable_summary_is_named_and_left_and_the_points_outlive_it(go, emulator, tmp_path, text):
    points = go().points
    (file := tmp_path / "out" / "result.json").write_text(text)
    with pytest.raises(testbed.InputError, match=r"out/result\.json.*left as it is"):
        go()
    assert file.read_text() == text
    file.unlink()
    with pytest.raises(testbed.InputError, match="a point of another sweep"):
        go(workers=3)
    assert (go().points, len(emulator.calls)) == (points, 3)


@pytest.mark.parametrize("text", ["", '{"format": 2}'])
def test_an_unreadable_point_is_named_and_left(go, emulator, tmp_path, text):
    (file := tmp_path / "out" / go().points[0].folder / "result.json").write_text(text)
    result = go()
    assert (file.read_text(), result.points[0].folder) == (text, "points/0001/attempt-2")
    assert any(str(file) in sentence for sentence in result.sentences)


def test_a_folder_with_other_things_or_another_writer_is_refused(go, emulator, tmp_path):
    out = tmp_path / "out"
    with SweepFolder(out, ""), pytest.raises(testbed.InputError, match="another run is writing"):
        go()
    out.mkdir()
    (out / "points.csv").write_text("mine")
    with pytest.raises(testbed.InputError, match="would overwrite"):
        go()
    (out / "points.csv").unlink()
    go(predict=True)
    with pytest.raises(testbed.InputError, match="already holds a result"):
        go(predict=True)
    assert emulator.calls == []


def test_unlike_machines_are_judged_apart(go, emulator):
    emulator.mishaps = {2: testbed.RunError("lost")}
    go()
    emulator.machine = emulator.machine.model_copy(update={"cores": 64})
    result = go()
    assert sorted(study.accuracy.points for study in result.studies) == [1, 2]
    assert any("2 unlike machines" in sentence for sentence in result.sentences)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "a;=1", "a\r=1", 'a;"=1'])
def test_names_cannot_become_formulas(tmp_path, name):
    workload = write_workload(tmp_path, [4000]).rename(tmp_path / f"{name}.csv")
    (policy := tmp_path / f"{name}.toml").write_text('scheduler = "serial"\nqueue = "fifo"')
    sweep(predict=True, workload=workload, policies=[policy], out=tmp_path / "out")
    (row,) = rows(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "result.json").read_text())["series"][0]["workload"] == name
    for key in ("series", "workload", "policy"):
        assert row[key].replace("'", "") == name.replace("\r", "\n")
        for cell in row[key].replace("\n", ";").replace("\t", ";").split(";"):
            assert not cell.lstrip(' "').startswith(tuple("=+-@"))
    assert row["measured_ms"] == row["trusted"] == ""
