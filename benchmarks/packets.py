"""What capturing costs, and how fast and how right `analyze` is."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from harness import Document, Harness, policies, scaling, table
from scapy.layers.inet import IP, TCP
from scapy.utils import PcapReader, RawPcapReader

from testbed.analysis.capture.packets import CaptureFile

RUNS = {"equal-layers": ("overlap", "net-fair", "net-newest"), "default": ("overlap", "net-newest")}
FLAGS = ("--repeats", 1, "--iterations", 4)
SMALL_PACKETS = 200_000
_SEQUENCE_AT = 38


def captured(harness: Harness, scenario: str) -> tuple[Document, Path]:
    label = f"capture-{scenario}"
    result = harness.stored(label, "compare", scenario, "--capture", *FLAGS, *policies(*RUNS[scenario]))
    return result, harness.out / label


def real_file(harness: Harness) -> Path:
    """A capture of many flows, with all of gloo's messages."""
    result, folder = captured(harness, "equal-layers")
    return folder / result["policies"][-1]["runs"][0]["capture"]["file"]


def capture(harness: Harness) -> None:
    """The cost of capturing, and a capture's volumes and period against the formula and the ranks' clocks."""
    rows = []
    for scenario in RUNS:
        result, folder = captured(harness, scenario)
        hosts = [rank["host"] for rank in result["scenario"]["jobs"][0]["ranks"]]
        for policy, seen in zip(result["policies"], harness.testbed("analyze", folder)["captures"], strict=True):
            name, kept = f"{scenario}, {policy['name']}", policy["runs"][0]["capture"]
            predicted = result["workload"]["bytes"] * (2 - 2 / len(hosts)) * seen["iterations"]
            sent = {
                (p["source"], p["target"]): p["payload_bytes"] - p["retransmitted_bytes"] for p in seen["matrix"]
            }
            volume = max((sent[host, hosts[n - 1]] / predicted - 1 for n, host in enumerate(hosts)), key=abs)
            period = seen["period_ms"] / seen["iteration_ms"] - 1 if seen["period_ms"] else None
            change, sound = kept["time_change"], policy["trusted"] and seen["complete"]
            timed = sound and period is not None and abs(period) <= 0.02
            rows.append(
                [
                    name + ("" if policy["trusted"] else " (untrusted)"),
                    scaling(result),
                    f"{kept['packets']:,}",
                    kept["dropped"],
                    f"{change:+z.2%} {harness.target(f'capture within 3%: {name}', abs(change) <= 0.03)}",
                    f"{volume:+z.2%} {harness.target(f'payload within 1%: {name}', sound and abs(volume) <= 0.01)}",
                    ("none" if period is None else f"{period:+z.2%}")
                    + f" {harness.target(f'period within 2%: {name}', timed)}",
                    f"{seen['predictability'] or 0:.3f}",
                ]
            )
    errors = ["Time against no capture", "Worst pair's payload", "Period"]
    table(["Run", "Scaling", "Packets", "Dropped", *errors, "Predictability"], rows)


def analyze(harness: Harness) -> None:
    """Packets per second, memory at ten times the size, and totals against tshark."""
    source = real_file(harness)
    count = sum(len(frames.at) for frames in CaptureFile(source).batches())
    copies, rows, figures = -(-SMALL_PACKETS // count), [], []
    for times in (copies, 10 * copies):
        _repeat(source, longer := harness.out / "longer.pcap", times)
        seen, seconds, peak_mb = _measured(longer)
        assert seen["file_packets"] == count * times
        figures.append((count * times / seconds, peak_mb))
        rows.append(
            ["`testbed analyze`, start-up included", f"{count * times:,}", f"{figures[-1][0]:,.0f}", peak_mb]
        )
        longer.unlink()
    began, payload = time.monotonic(), Counter()
    with PcapReader(str(source)) as packets:
        for packet in packets:
            payload[packet[IP].src, packet[IP].dst] += packet[IP].len - 4 * (packet[IP].ihl + packet[TCP].dataofs)
    rows.append(
        ["scapy's `PcapReader`, matrix only", f"{count:,}", f"{count / (time.monotonic() - began):,.0f}", ""]
    )
    began = time.monotonic()
    with RawPcapReader(str(source)) as records:
        assert sum(1 for _ in records) == count
    rate = count / (time.monotonic() - began)
    rows.append(["scapy's `RawPcapReader`, decoding nothing", f"{count:,}", f"{rate:,.0f}", ""])
    table(["Reader", "Packets", "Packets per second", "Peak memory (MB)"], rows)
    print(
        f"200,000 packets per second on the larger file: {harness.target('analyze speed', figures[1][0] >= 2e5)}."
    )
    growth = figures[1][1] / figures[0][1] - 1
    print(f"Memory at ten times the size: {growth:+.0%}, {harness.target('analyze memory', growth <= 0.1)}.\n")
    _against_tshark(harness, source, +payload)


def _against_tshark(harness: Harness, source: Path, by_scapy: Counter) -> None:
    if not shutil.which("tshark"):
        raise SystemExit("tshark is not on $PATH: scripts/test installs it")
    fields = [word for name in ("ip.src", "ip.dst", "tcp.len") for word in ("-e", name)]
    output = subprocess.check_output(
        ["tshark", "-n", "-r", source, "-Y", "tcp", "-T", "fields", *fields], text=True
    )
    theirs, lines = Counter(), output.splitlines()
    for sender, receiver, size in map(str.split, lines):
        theirs[sender, receiver] += int(size)
    # Away from its result, its addresses stay addresses.
    (seen,) = harness.testbed("analyze", shutil.copy(source, harness.out / "alone.pcap"))["captures"]
    ours = Counter({(pair["source"], pair["target"]): pair["payload_bytes"] for pair in seen["matrix"]})
    counts = [("`analyze`", seen["tcp"]["packets"], ours), ("tshark", len(lines), +theirs)]
    rows = [[name, f"{count:,}", f"{sizes.total():,}", len(sizes)] for name, count, sizes in counts]
    table(["Reader", "TCP packets", "Payload bytes", "Pairs of addresses"], rows)
    same = ours == +theirs == by_scapy and seen["tcp"]["packets"] == len(lines)
    print(f"Every pair equals tshark's and scapy's: {harness.target('totals against tshark', same)}.\n")


def _repeat(source: Path, target: Path, times: int) -> None:
    """Each copy comes later and has other sequence numbers, so that it is new traffic and no retransmission."""
    batches = list(CaptureFile(source).batches())
    span_s = int(batches[-1].time_ns[-1] - batches[0].time_ns[0]) // 10**9 + 1
    with target.open("wb") as file:
        file.write(source.read_bytes()[:24])
        for copy in range(times):
            for frames in batches:
                data = np.frombuffer(frames.data, np.uint8).copy()
                for offset, kind, step in ((-16, "<u4", span_s), (_SEQUENCE_AT, ">u4", 1_000_003)):
                    at = frames.at[:, None] + offset + np.arange(4)
                    data[at] = (data[at].view(kind) + np.uint32(copy * step)).astype(kind).view(np.uint8)
                file.write(data[: frames.at[-1] + frames.kept[-1]])


def _measured(path: Path) -> tuple[Document, float, int]:
    # A child's ru_maxrss starts at its parent's size, so the process reads its own high-water mark.
    report = "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1], file=sys.stderr)"
    code = f"import atexit, re, sys; atexit.register(lambda: {report}); from testbed.cli.main import main; main()"
    began = time.monotonic()
    command = [sys.executable, "-c", code, "analyze", os.fspath(path), "--json"]
    done = subprocess.run(command, capture_output=True, check=True)
    return json.loads(done.stdout)["captures"][0], time.monotonic() - began, int(done.stderr.split()[-1]) // 1000


SECTIONS = [capture, analyze]
