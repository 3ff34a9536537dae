"""What needs no emulation runs on macOS and Windows, and the rest says that it needs Linux."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.analysis.capture.support import pcap, ring_all_reduces
from tests.support import ROOT

pytestmark = pytest.mark.parametrize("platform", ["darwin", "win32"])


def run_on(platform, *arguments, cwd, status=0):
    command = [sys.executable, Path(__file__).with_name("other_system.py"), platform, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done.stdout + done.stderr


def test_predict(platform, tmp_path):
    run_on(platform, "predict", "--topology", "fat-tree", "--policy", "net-newest", "--out", "out", cwd=tmp_path)
    assert json.loads((tmp_path / "out/result.json").read_text())["policies"][0]["predicted_ms"] > 0


def test_report(platform, tmp_path):
    run_on(platform, "report", ROOT / "tests/fixtures/format-1/result.json", "--out", "page.html", cwd=tmp_path)
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_analyze(platform, tmp_path):
    (tmp_path / "ring.pcap").write_bytes(pcap(ring_all_reduces(3, [3000] * 4)))
    assert "all-reduce" in run_on(platform, "analyze", "ring.pcap", "--out", "out", cwd=tmp_path)


@pytest.mark.parametrize("arguments", [["compare"], ["bench"], ["doctor"], ["exec", "--", "true"]], ids=" ".join)
def test_the_emulation_names_the_remedy(platform, tmp_path, arguments):
    assert "vagrant" in run_on(platform, *arguments, cwd=tmp_path, status=2)
    assert list(tmp_path.iterdir()) == []
