"""The command, its files, and what it leaves alone."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.image import imread

import testbed
from testbed.report.comparison import times_chart
from testbed.report.sheet import Labels, render
from testbed.report.write import write_report, write_reports
from tests.report.support import AWKWARD, FIXTURES, Report, edit
from tests.support import run


def copy_of(name, folder):
    folder.mkdir()
    shutil.copy(FIXTURES / f"{name}.json", folder / "result.json")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_damaged_or_newer_result_is_named_and_left_untouched(tmp_path):
    good, cut, newer = (copy_of("bench", tmp_path / name) for name in ("good", "cut", "newer"))
    (cut / "result.json").write_text('{"format": 1, "kind": "ben')
    edit(newer, lambda data: data.update(format=2))
    before = contents(cut), contents(newer)
    done = run("report", cut, good, newer, tmp_path / "absent", "--figures", tmp_path / "figures", "--json")
    assert done.returncode == 2
    assert f"{cut / 'result.json'} is damaged" in done.stderr
    assert f"{newer / 'result.json'} has format 2" in done.stderr
    assert f"{tmp_path / 'absent'}: No such file" in done.stderr
    assert (contents(cut), contents(newer)) == before
    written = json.loads(done.stdout)
    assert written["reports"] == [str(good / "report.html")]
    assert written["figures"] == [str(tmp_path / "figures" / "2-good-bench.svg")]
    assert len(written["problems"]) == 3
    assert set(contents(good)) == {"result.json", "report.html"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data["policies"].pop(),
        lambda data: data["verdict"].update(rival="nobody"),
        lambda data: data["policies"][0]["iteration_ms"].update(median=0),
        lambda data: data["policies"][0]["runs"][0].update(jobs=[]),
    ],
)
def test_a_result_whose_parts_disagree_is_damaged(tmp_path, damage):
    edit(folder := copy_of("result", tmp_path / "result"), damage)
    with pytest.raises(testbed.InputError, match=r"result\.json is damaged"):
        write_report(folder)
    assert set(contents(folder)) == {"result.json"}


def test_several_results_on_one_page(tmp_path):
    sources = [FIXTURES / "bench.json", tmp_path / "absent", copy_of("bench", tmp_path / "bench")]
    written = write_reports(sources, out=tmp_path / "all.html")
    report = Report(*written.reports)
    assert [tag for tag, _ in report.tags].count("article") == 2
    assert f"Left out: {tmp_path / 'absent'}" in report.text
    ids = [attributes["id"] for _, attributes in report.tags if "id" in attributes]
    assert len(ids) == len(set(ids))
    assert set(contents(tmp_path / "bench")) == {"result.json"}


def test_only_a_report_is_written_over(tmp_path):
    folder = copy_of("bench", tmp_path / "bench")
    first = write_report(folder).read_bytes()
    assert write_report(folder).read_bytes() == first
    (folder / "report.html").write_text("<p>my own notes</p>")
    before = contents(folder)
    for out in (None, folder / "result.json", folder):
        with pytest.raises(testbed.InputError, match="exists and is no report"):
            write_report(folder, out=out)
    with pytest.raises(testbed.InputError, match=r"cannot write .* --out"):
        write_report(folder, out=folder / "result.json" / "report.html")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [({"figures": "f", "formats": ["pgn"]}, "Did you mean 'png'"), ({"out": ""}, "--out is empty")],
)
def test_bad_options(options, message):
    with pytest.raises(testbed.InputError, match=message):
        write_report(FIXTURES / "absent.json", **options)


@pytest.mark.filterwarnings("error")
def test_figures_are_exported_in_every_format(awkward, tmp_path):
    write_report(awkward, out=tmp_path / "report.html", figures=tmp_path / "f", formats=["svg", "pdf", "png"])
    files = contents(tmp_path / "f")
    names = ("times", "timeline", "gain", "shares")
    assert set(files) == {f"{name}.{format}" for name in names for format in ("svg", "pdf", "png")}
    for name in names:
        assert AWKWARD[1] in "".join(ElementTree.fromstring(files[f"{name}.svg"]).itertext()) or name == "shares"
        assert files[f"{name}.pdf"].startswith(b"%PDF")
        assert b"/Type3" not in files[f"{name}.pdf"]
    assert imread(tmp_path / "f" / "times.png").shape[1] == 2160


def test_the_users_own_matplotlib_settings_change_nothing(trusted):
    draw = times_chart(testbed.load_result(trusted)).draw
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        styled = render(draw, "svg", "")
        assert matplotlib.rcParams["text.usetex"]
    assert styled == render(draw, "svg", "")


def test_a_letter_that_no_font_has_is_spelt_out():
    assert Labels(embeds_glyphs=True)("é\u0378") == "é\\u0378"
    assert Labels(embeds_glyphs=False)("é\u0378") == "é\u0378"


def test_imports(tmp_path):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "testbed", *map(str, arguments)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    assert "matplotlib" not in imported("--help") | imported("predict", "--policy", "overlap")
    modules = imported("report", FIXTURES / "result.json", "--out", tmp_path / "report.html")
    assert "matplotlib" in modules
    assert not modules & {"torch", "pyroute2", "testbed.core.linux", "matplotlib.pyplot"}
