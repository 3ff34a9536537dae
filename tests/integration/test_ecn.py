"""DCTCP and Reno in an incast, on the virtual clock."""

from pathlib import Path

import pytest

from testbed.report.comparison import comparison_page
from testbed.report.terminal import render
from tests.integration.support import measure

THRESHOLD_BYTES, BUFFER_BYTES = 100_000, 400_000
CROWDED = "s0/eth0"
FLOWS = ", ".join(f'{{ source = "h{host}", target = "h0" }}' for host in range(1, 5))
INCAST = f"""
policies = ["overlap"]
background = [{FLOWS}]

[[jobs]]
workload = "model.csv"
placement = ["h5", "h6"]

[topology]
rate = "1gbit"
buffer = "400kB"
"""
DCTCP = {"ecn": f"{THRESHOLD_BYTES}B", "congestion_control": "dctcp"}


@pytest.fixture(scope="module")
def incast(tmp_path_factory):
    """Four bulk flows meet at one port, for as long as a small job on other hosts runs."""
    folder = tmp_path_factory.mktemp("incast")
    (folder / "model.csv").write_text("layer,bytes,forward_ms,backward_ms\nonly,1000000,50,100\n")
    (folder / "incast.toml").write_text(INCAST)

    def run(slow=10, **options):
        return measure(
            folder / "incast.toml", out=tmp_path_factory.mktemp("out"), iterations=2, slow=slow, **options
        )

    return run


@pytest.fixture(scope="module")
def dctcp(incast):
    return incast(**DCTCP)


def goodput_gbit(result):
    return sum(flow.goodput_gbit for flow in result.policies[0].background)


def test_dctcp_keeps_the_queue_near_its_threshold_where_reno_drops(incast, dctcp):
    reno = incast()
    dropping, marking = (result.policies[0].ports[CROWDED] for result in (reno, dctcp))
    assert (dropping.drops > 0, dropping.ecn_marks) == (True, 0)
    assert dropping.mean_backlog_bytes > BUFFER_BYTES / 2
    assert (marking.drops, marking.ecn_marks > 0) == (0, True)
    assert marking.mean_backlog_bytes == pytest.approx(THRESHOLD_BYTES, rel=0.3)
    assert marking.peak_backlog_bytes < 1.6 * THRESHOLD_BYTES
    assert goodput_gbit(dctcp) == pytest.approx(0.956, rel=0.03)


def test_dctcp_does_the_same_however_it_is_slowed(incast, dctcp):
    other = incast(slow=2.5, **DCTCP)
    port, usual = (result.policies[0].ports[CROWDED] for result in (other, dctcp))
    assert port.drops == 0
    assert port.mean_backlog_bytes == pytest.approx(usual.mean_backlog_bytes, rel=0.15)
    assert goodput_gbit(other) == pytest.approx(goodput_gbit(dctcp), rel=0.03)


def test_reno_heeds_marks_too(incast):
    port = incast(ecn=DCTCP["ecn"]).policies[0].ports[CROWDED]
    assert (port.drops, port.ecn_marks > 0) == (0, True)
    # Its backlog is a sawtooth, so the mean of a few samples would depend on where they fall.
    assert port.peak_backlog_bytes < BUFFER_BYTES / 2


def test_the_result_and_the_report_tell_each_ports_marks(dctcp):
    (policy,) = dctcp.policies
    thresholds = {name: tree.leaves[0].ecn_bytes for name, tree in policy.runs[0].queues.items()}
    assert thresholds == {name: THRESHOLD_BYTES * name.startswith("s0/") for name in thresholds}
    assert [name for name, port in policy.ports.items() if port.ecn_marks] == [CROWDED]
    assert dctcp.tcp["h5"]["congestion_control"] == "dctcp"
    marks = f"{policy.ports[CROWDED].ecn_marks:,}"
    for text in (render(comparison_page(dctcp)), (Path(dctcp.folder) / "report.html").read_text()):
        assert "ECN marks" in text
        assert marks in text
