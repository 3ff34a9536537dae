import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from testbed.analysis.capture.analyze import Reading
from testbed.analysis.capture.stored import analyses
from testbed.cli.app import app
from testbed.core.errors import InputError
from tests.analysis.capture.support import pcap, ring_all_reduces
from tests.support import COMMAND, ROOT, run


@pytest.fixture
def capture(tmp_path):
    (path := tmp_path / "it's a.pcap").write_bytes(pcap(ring_all_reduces(3, [3000] * 4)))
    return path


def test_it_needs_neither_linux_nor_torch(capture):
    absent = ("torch", "pyroute2", "fcntl", "testbed.core.linux", "testbed.backends.network.recorder")
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from testbed.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "analyze", capture], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert ["all-reduce", "4", "3", "3", "kB", "4", "kB"] in [line.split() for line in done.stdout.splitlines()]


def test_a_bad_file_does_not_stop_the_others_and_nothing_is_written_over(capture, tmp_path):
    (empty := tmp_path / "empty.pcap").touch()
    done = run("analyze", empty, capture, "--json", "--out", tmp_path / "out", "--format", "svg")
    assert (done.returncode, f"error: {empty} is empty" in done.stderr) == (2, True)
    assert json.loads(done.stdout) == json.loads((tmp_path / "out" / "analysis.json").read_text())
    assert "10.0.0.2" in (tmp_path / "out" / "matrix.svg").read_text()
    assert {path.stem for path in (tmp_path / "out").glob("*.svg")} == {"matrix", "flows", "throughput"}
    again = CliRunner().invoke(app, ["analyze", str(capture), "--out", str(tmp_path / "out")])
    assert "already exists" in str(again.exception)


def test_the_files_are_written_though_nobody_reads_the_text(capture, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([*COMMAND, "analyze", capture, "--out", tmp_path / "out"], stdout=writer, check=False)
    os.close(writer)
    assert len(json.loads((tmp_path / "out" / "analysis.json").read_text())["captures"]) == 1
    assert len(list((tmp_path / "out").glob("*.png"))) == 3


def test_a_cut_off_file_fails_only_under_strict(capture):
    capture.write_bytes(capture.read_bytes()[:-9])
    plain, strict = (CliRunner().invoke(app, ["analyze", str(capture), *more]) for more in ([], ["--strict"]))
    assert (plain.exit_code, strict.exit_code, "The file is cut off" in plain.stdout) == (0, 3, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mtu 0", "--mtu: give"),
        ("--start 5", "--start:"),
        ("--start 2s --end 1s", "later than --start"),
        ("--policy overlap", "give its folder"),
        ("--format svg", "with --out"),
    ],
)
def test_bad_flags(capture, flags, words):
    error = CliRunner().invoke(app, ["analyze", str(capture), *flags.split()]).exception
    assert isinstance(error, InputError)
    assert words in str(error)


def test_a_result_without_captures():
    with pytest.raises(InputError, match="with --capture"):
        analyses(ROOT / "tests" / "fixtures" / "format-1" / "result.json", (), 1, Reading())
