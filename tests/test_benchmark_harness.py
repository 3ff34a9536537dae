"""When a benchmark may reuse a stored result."""

import pytest

from benchmarks import harness as module


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs `stored` in a new harness of a small checkout. Its answer counts the commands that have run."""
    (tmp_path / "testbed").mkdir()
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "costs").mkdir()
    for name in ("testbed/code.py", "scenarios/preset.toml", "listed.csv", "inner.csv", "costs/result.json"):
        (tmp_path / name).write_text("")
    (tmp_path / "own.toml").write_text('[[jobs]]\nworkload = "inner.csv"\n')
    monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setattr(module.metadata, "distributions", list)
    calls = []

    def command(_, *arguments):
        calls.append(arguments)
        resumed = arguments[-1].exists()
        arguments[-1].mkdir(exist_ok=True)
        if "--fail" in arguments and len(calls) == 1:
            raise KeyboardInterrupt
        return {"runs": len(calls), "resumed": resumed}

    monkeypatch.setattr(module.Harness, "testbed", command)
    inputs = (
        tmp_path / "own.toml",
        "--workload",
        f"vgg16,{tmp_path / 'listed.csv'}",
        "--costs",
        tmp_path / "costs",
    )
    return lambda name, *more: module.Harness(tmp_path, tmp_path / "out", "real").stored(
        "label", name, *inputs, *more
    )


def test_a_result_is_reused_until_its_arguments_change(bench, tmp_path):
    assert [bench("compare", "--workers", count)["runs"] for count in (4, 4, 8, 8)] == [1, 1, 2, 2]
    assert [path.name for path in sorted((tmp_path / "out").glob("outdated/*/*"))] == ["label", "label.json"]


@pytest.mark.parametrize(
    "name", ["testbed/code.py", "scenarios/preset.toml", "own.toml", "listed.csv", "inner.csv", "costs/result.json"]
)
def test_a_result_is_not_reused_or_resumed_once_the_code_or_an_input_has_changed(bench, tmp_path, name):
    bench("sweep")
    (tmp_path / name).write_text("# changed")
    assert bench("sweep") == {"runs": 2, "resumed": False}


@pytest.mark.parametrize("name", ["sweep", "compare"])
def test_only_a_sweep_goes_on_from_an_interrupted_run(bench, name):
    with pytest.raises(KeyboardInterrupt):
        bench(name, "--fail")
    assert bench(name, "--fail") == {"runs": 2, "resumed": name == "sweep"}
