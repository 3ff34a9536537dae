"""Reports as a real browser shows them."""

import base64
import io
import shutil

import pytest
from matplotlib.image import imread

from tests.report.browser import find_browser, open_browser
from tests.report.support import AWKWARD

# For each figure: whether it is drawn, the labels that it cuts off, and those that run into each other.
FIGURES = """[...document.querySelectorAll("figure")].map(figure => {
    const frame = figure.querySelector("svg").getBoundingClientRect();
    const labels = [...figure.querySelectorAll("text")].map(t => [t.textContent, t.getBoundingClientRect()]);
    const within = (a, b) => Math.min(a.left - b.left, b.right - a.right, a.top - b.top, b.bottom - a.bottom) > -2;
    const meet = (a, b) => Math.min(b.right - a.left, a.right - b.left, b.bottom - a.top, a.bottom - b.top) > 4;
    return {
        drawn: frame.width > 500 && frame.height > 100 && labels.length > 5,
        cut: labels.filter(([, box]) => !within(box, frame)).map(([text]) => text),
        collide: labels.filter(([, a], i) => labels.slice(i + 1).some(([, b]) => meet(a, b))).map(([text]) => text),
    };
})"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_browser():
        if shutil.which("apt-get"):
            pytest.fail("Chromium is not on $PATH: run scripts/test, which installs it")
        pytest.skip("neither chromium nor google-chrome is on $PATH, and there is no apt-get to install one")
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.mark.parametrize(("folder", "figures"), [("trusted", 4), ("awkward", 4), ("swept", 6)])
def test_a_report_shows_on_its_own(browser, request, tmp_path, folder, figures):
    path = tmp_path / "alone.html"
    shutil.copy(request.getfixturevalue(folder) / "report.html", path)
    browser.open(path)
    assert browser.evaluate(FIGURES) == [{"drawn": True, "cut": [], "collide": []}] * figures
    assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [path.as_uri()]
    assert browser.heard("Log.entryAdded") == []
    assert browser.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    for width in (1200, 390):
        browser.open(path, width)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width


def test_the_verdict_is_on_the_first_screen(browser, trusted):
    browser.open(trusted / "report.html")
    bottom = "document.querySelector('%s').getBoundingClientRect().bottom"
    assert browser.evaluate(bottom % ".advice") < 450
    assert browser.evaluate(bottom % ".answer") < browser.evaluate("innerHeight")
    screen = imread(io.BytesIO(base64.b64decode(browser.ask("Page.captureScreenshot")["data"])))
    assert 0.005 < (screen[..., :3].mean(axis=2) < 0.5).mean() < 0.2


def test_names_stay_text_even_if_scripts_may_run(browser, awkward):
    browser.ask("Page.setBypassCSP", enabled=True)
    browser.open(awkward / "report.html")
    browser.ask("Page.setBypassCSP", enabled=False)
    assert browser.evaluate("document.title") == f"{AWKWARD[0]} on 4 workers"
    assert browser.evaluate("document.scripts.length + document.images.length") == 0
    shown = browser.evaluate("document.body.innerText")
    assert all(name in shown for name in AWKWARD[:6])


def test_an_untrusted_figure_is_struck_out(browser, awkward):
    browser.open(awkward / "report.html")
    marks = """[...document.querySelectorAll("td.untrusted")].map(cell =>
        [getComputedStyle(cell.firstChild).textDecorationLine, cell.innerText.endsWith("UNTRUSTED")])"""
    assert browser.evaluate(marks) == [["line-through", True]] * 4
