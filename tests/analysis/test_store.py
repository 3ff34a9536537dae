import json
import shutil

import pytest

import testbed
from testbed.analysis.store import ResultFolder, to_json
from tests.support import ROOT, named

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"


def holds(stored, loaded):
    """Later releases may add keys, but nothing that was stored may be lost or changed."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(holds, stored, loaded))
    return stored == loaded


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*.json")), ids=lambda path: path.name)
def test_format_1_results_open_whole(path):
    assert holds(json.loads(path.read_text()), json.loads(to_json(testbed.load_result(path))))


@pytest.mark.parametrize(("scenario", "result"), [("scenario.toml", "result.json"), ("shared.toml", "shared.json")])
def test_format_1_inputs_resolve_as_they_did(scenario, result):
    stored = testbed.load_result(FORMAT_1 / result)
    assert testbed.load_scenario(FORMAT_1 / scenario).model_dump() == stored.scenario.model_dump()
    assert named(stored)["overlap"].iteration_ms.median > 0


def test_an_earlier_result_is_never_overwritten(tmp_path):
    testbed.predict(out=tmp_path, policies=["serial"])
    before = (tmp_path / "result.json").read_bytes()
    with pytest.raises(testbed.InputError, match="already holds a result"):
        testbed.predict(out=tmp_path)
    assert (tmp_path / "result.json").read_bytes() == before


def test_two_runs_never_share_a_folder_and_an_unused_one_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ResultFolder(None, "../x y") as first, ResultFolder(None, "../x y") as second:
        assert first.path != second.path
        assert first.path.parent.resolve() == tmp_path / "results"
        with pytest.raises(testbed.InputError):
            ResultFolder(first.path, "x").__enter__()
    assert list(tmp_path.iterdir()) == []


def test_a_failed_write_leaves_the_last_good_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with ResultFolder(tmp_path, "x") as folder:
        folder.save(first := testbed.predict(policies=["serial"]))
        monkeypatch.setattr("os.fsync", full)
        with pytest.raises(testbed.RunError, match="No space left"):
            folder.save(testbed.predict())
    assert testbed.load_result(tmp_path) == first
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["result.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "format 99"),
        (lambda text: text.replace('"verdict"', '"other"'), "damaged"),
        (lambda text: "[]", "no result"),
    ],
)
def test_a_bad_result_is_named(tmp_path, change, message):
    path = shutil.copy(FORMAT_1 / "result.json", tmp_path / "result.json")
    path.write_text(change(path.read_text()))
    with pytest.raises(testbed.InputError, match=message):
        testbed.load_result(tmp_path)


def test_what_a_killed_run_left_does_not_block_its_folder_and_other_files_stay(tmp_path):
    (tmp_path / "timelines").mkdir()
    (mine := tmp_path / "timelines" / "mine.txt").write_text("keep")
    with ResultFolder(tmp_path, "x"):
        pass
    testbed.predict(out=tmp_path, policies="serial")
    assert mine.read_text() == "keep"
