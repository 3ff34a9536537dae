"""The visible text of each stored fixture's HTML report, and its number of figures."""

import shutil
from html.parser import HTMLParser

import pytest

import testbed
from tests.pinned.support import HERE, RECORDED, RECORDING

FIXTURES = HERE.parent / "fixtures" / "format-1"
HIDDEN = {"svg", "style", "script"}
INLINE = {"a", "b", "code", "em", "i", "s", "small", "span", "strong"}
CELLS = {"td", "th", "dd"}


class VisibleText(HTMLParser):
    """A line for each block or table row, with bars between cells."""

    def __init__(self):
        super().__init__()
        self.text, self.hidden, self.figures = "", 0, 0

    def handle_starttag(self, tag, _):
        self.hidden += tag in HIDDEN
        self.figures += tag == "figure"
        if not self.hidden and tag not in INLINE:
            self.text += " | " if tag in CELLS else "\n"

    def handle_endtag(self, tag):
        self.hidden -= tag in HIDDEN

    def handle_data(self, data):
        if not self.hidden:
            self.text += data.replace("\n", " ")


@pytest.mark.parametrize("name", ["bench", "prediction", "result", "shared", "sweep"])
def test_report(name, tmp_path):
    shutil.copy(FIXTURES / f"{name}.json", tmp_path / "result.json")
    report, page = testbed.write_report(tmp_path), VisibleText()
    page.feed(report.read_text("utf-8").replace(str(tmp_path), "FOLDER"))
    lines = [" ".join(line.split()) for line in page.text.splitlines() if line.strip()]
    text = "\n".join([f"Figures: {page.figures}", *lines, ""])
    golden = RECORDED / f"report-{name}.txt"
    if RECORDING:
        golden.write_text(text, "utf-8")
    assert text == golden.read_text("utf-8")


def test_a_run_of_exec_has_no_report(tmp_path):
    with pytest.raises(testbed.InputError):
        testbed.write_report(FIXTURES / "exec.json", out=tmp_path / "report.html")
