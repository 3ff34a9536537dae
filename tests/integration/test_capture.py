"""Captures of real gloo traffic. These assert on bytes and counts."""

import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from pyroute2 import IPRoute
from scapy.layers.inet import TCP
from scapy.utils import PcapReader

import testbed
from testbed import linux
from testbed.backends.sandbox import Sandbox
from testbed.backends.trial import Trial
from testbed.capture import recorder
from testbed.capture.analysis import Reading, analyze_file
from testbed.capture.layer import Gloo
from testbed.capture.stored import analyze_any_file, analyze_result, captured_traffic
from testbed.report.sections.occupancy import occupancy
from tests.capture.support import frame, totals, tshark_totals
from tests.integration.test_sandbox import as_ordinary_user
from tests.support import ROOT, run, write_workload
from tests.wire_support import Namespace, sandboxed

SIZES, THIN, SLOW, ITERATIONS = (2_400_000, 600_000), 2, 2, 4


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The run without capture is made to look ten times as slow as it was."""
    folder, real_run = tmp_path_factory.mktemp("capture"), Sandbox.run

    def run_stretched(lab: Sandbox, trial: Trial, *hearers):
        report = real_run(lab, trial, *hearers)
        for rank in () if trial.capture or trial.unshaped else report.jobs[0]:
            rank.timeline.marks_s[:] = [10 * mark_s for mark_s in rank.timeline.marks_s]
        return report

    options = {"workers": 3, "rate": "1gbit", "slow": SLOW, "thin": THIN, "iterations": ITERATIONS, "repeats": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sandbox, "run", run_stretched)
        workload = write_workload(folder, SIZES)
        return testbed.compare(
            workload=workload, policies=["net-fair"], capture=True, out=folder / "out", **options
        )


@pytest.fixture(scope="module")
def capture(result):
    return result.policies[0].runs[0].capture


def test_a_run_is_untrusted_if_its_time_differs_from_that_without_capture(result, capture):
    assert capture.time_change < -0.5
    assert any("with capture differed by" in doubt for doubt in result.policies[0].doubts)


def test_the_matrix_is_the_rings(result):
    seen = captured_traffic(result.folder, "net-fair")
    assert (seen.iterations, seen.complete) == (ITERATIONS, True)
    for source, target in (("h0", "h2"), ("h1", "h0"), ("h2", "h1")):
        assert seen.payload_bytes[source, target] == pytest.approx(4 / 3 * sum(SIZES) * ITERATIONS, rel=0.01)
        assert seen.payload_bytes[target, source] < 0.01 * sum(SIZES) * ITERATIONS
    assert seen.predictability > 0.98


def test_the_file_agrees_with_tshark_and_with_the_queues_counters(result, capture):
    seen = analyze_file(Path(result.folder, capture.file))
    assert totals(seen) == tshark_totals(seen.file)
    assert (seen.file_packets, capture.dropped, seen.missing_bytes) == (capture.packets, 0, 0)
    counted = sum(tree.sent_bytes for port, tree in result.policies[0].runs[0].queues.items() if port[0] == "h")
    assert seen.tcp.segments > 2 * seen.tcp.packets
    assert seen.tcp.wire_bytes == pytest.approx(counted, rel=0.002)
    seen = analyze_any_file(Path(seen.file), Reading())
    rows = {(row.kind, row.count, row.members, row.size_bytes) for row in seen.gloo.collectives}
    assert rows == {("all-reduce", 1 + ITERATIONS, 3, size / THIN) for size in SIZES}


def test_a_file_has_the_trust_of_its_run(result, capture):
    seen = analyze_any_file(Path(result.folder, capture.file), Reading())
    assert (seen.trusted, seen.complete) == (False, True)


def test_the_scapy_layer_reads_real_headers(result, capture):
    with PcapReader(str(Path(result.folder, capture.file))) as packets:
        payload = next(data for packet in packets if len(data := bytes(packet[TCP].payload)) == 48)
    header = Gloo(payload).header
    assert (header.kind, header.number, header.length) == ("all-reduce", 0, SIZES[1] / THIN / 6)


def test_the_report_shows_each_lane_on_the_link(result):
    assert "Which flow held the link" in Path(result.folder, "report.html").read_text()
    (strip,) = next(occupancy(result)).draw.keywords["strips"]
    held_ms = [share.mean() * strip.iteration.length_ms for share in strip.shares[:2]]
    assert held_ms == pytest.approx([4 / 3 * size * 1514 / 1448 * 8e-6 for size in SIZES], rel=0.1)
    assert np.sum(strip.shares, axis=0).max() <= 1 + 1e-9


def test_a_result_whose_capture_was_cut_or_removed(result, capture, tmp_path):
    folder = shutil.copytree(result.folder, tmp_path / "copy")
    (folder / capture.file).write_bytes((folder / capture.file).read_bytes()[:-5])
    assert not captured_traffic(folder, "net-fair").complete
    (folder / capture.file).unlink()
    assert "No picture of net-fair" in next(occupancy(testbed.load_result(folder))).text
    with pytest.raises(testbed.InputError, match="Did you mean 'net-fair'"):
        captured_traffic(folder, "netfair")


def record(count, limit_bytes):
    """Frames between the two ends of a veth pair, in a namespace of its own."""
    host, pieces = Namespace(), []
    with linux.in_network(host.path), IPRoute() as netlink, socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
        netlink.link("add", kind="veth", ifname="near", peer="far")
        for name in ("near", "far"):
            netlink.link("set", index=socket.if_nametoindex(name), state="up")
        raw.bind(("near", 0))
        with recorder.Recorder([host.path], limit_bytes) as recording:
            for number in range(count):
                raw.send(frame(1, 2, 1000 * number, bytes(1000))[0])
            return recording.finish(0, pieces.append), b"".join(pieces)


@sandboxed
def test_the_size_is_bounded_and_every_packet_that_is_missing_is_counted(monkeypatch):
    capture, data = record(500, 20_000)
    assert (capture.packets, capture.left_out, capture.dropped, len(data)) == (112, 388, 0, 24 + 112 * (16 + 162))
    assert "reached its limit" in capture.gaps[0]
    monkeypatch.setattr(recorder, "_DRAIN_S", 60)
    capture, _ = record(25_000, 10**8)
    assert (capture.packets + capture.dropped, capture.left_out) == (25_000, 0)
    assert "dropped" in capture.gaps[0]


@pytest.mark.slow
def test_exec_without_root_and_every_kind_of_collective(tmp_path):
    script = ROOT / "tests" / "capture" / "every_collective.py"
    flags = ("--workers", 3, "--rate", "200mbit", "--out", tmp_path / "out", "--capture")
    done = run("exec", *flags, "--", sys.executable, script, preexec_fn=as_ordinary_user())
    assert done.returncode == 0, done.stderr
    assert testbed.load_result(tmp_path / "out").capture.time_change is not None
    (seen,) = analyze_result(tmp_path / "out")
    assert seen.complete
    sizes = {"all-reduce": 1_200_004, "all-gather": 240_000, "broadcast": 200_000, "all-to-all": 2400, "barrier": 0}
    assert {row.kind for row in seen.gloo.collectives} == {*sizes, "send"}
    # Where data flows both ways, a header may lie too deep in its packet. Then there is no size.
    for row in seen.gloo.collectives:
        assert row.size_bytes in ({**sizes, "send": 28_000}[row.kind], None), row
    assert any(row.size_bytes for row in seen.gloo.collectives)
