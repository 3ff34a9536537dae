"""Formats, link layers and broken files. scapy builds the packets, and tshark reads them too."""

import gzip
import random
import struct
import tracemalloc

import pytest
from scapy.layers.inet import IP, TCP, UDP, IPOption_Router_Alert
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrHopByHop
from scapy.layers.l2 import CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Ether
from scapy.utils import PcapNgWriter

from testbed.analysis.capture import analyze, flows, gloo
from testbed.analysis.capture.packets import CaptureFile
from testbed.core.errors import InputError
from tests.analysis.capture.support import frame, pcap, pcapng, ring_all_reduces, totals, tshark_totals

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
LINKS = {
    "ethernet": (1, ETHER),
    "vlan": (1, ETHER / Dot1Q(vlan=7)),
    "two vlans": (1, ETHER / Dot1AD(vlan=3) / Dot1Q(vlan=7)),
    "cooked": (113, CookedLinux()),
    "cooked 2": (276, CookedLinuxV2()),
    "raw": (101, None),
}
V4, V6 = {"src": "192.0.2.1", "dst": "192.0.2.2"}, {"src": "2001:db8::1", "dst": "2001:db8::2"}
EXPECTED = (5, {tuple(V4.values()): 1700, tuple(V6.values()): 1001})


def mixed(link="ethernet", kept=2000):
    stamps = [("Timestamp", (1, 2))]
    packets = [
        IP(**V4) / TCP(seq=1, flags="A", options=stamps) / bytes(1000),
        IP(**V4, options=[IPOption_Router_Alert()]) / TCP(seq=1001, flags="A") / bytes(700),
        IP(**V4) / UDP(sport=4000, dport=4001) / bytes(50),
        IPv6(**V6) / TCP(seq=1, flags="A") / bytes(1000),
        IPv6(**V6) / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / TCP(seq=1001, flags="A") / b"x",
        IP(src=V4["dst"], dst=V4["src"]) / TCP(sport=80, dport=20, flags="A"),
    ]
    below = LINKS[link][1]
    built = [bytes(below / packet).ljust(60, b"\0") if below else bytes(packet) for packet in packets]
    return [(number / 10, data[:kept], len(data)) for number, data in enumerate(built)]


@pytest.mark.parametrize("kept", [2000, 110])
@pytest.mark.parametrize("link", LINKS)
def test_link_layers_whole_and_truncated(analyzed, link, kept):
    seen = analyzed(pcap(mixed(link, kept), link=LINKS[link][0]))
    assert totals(seen) == EXPECTED
    assert (seen.other_packets, seen.complete, seen.tcp.retransmissions) == (1, True, 0)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("write", [pcap, lambda *a, **k: pcap(*a, **k, nanoseconds=True), pcapng])
def test_containers_across_batches(analyzed, monkeypatch, write, order, pack):
    monkeypatch.setattr("testbed.analysis.capture.packets._BATCH_BYTES", 333)
    seen = analyzed(pack(write(mixed(), order=order)))
    assert totals(seen) == EXPECTED
    assert seen.duration_s == pytest.approx(0.5)


def test_totals_agree_with_tshark_on_a_section_for_each_link_layer(analyzed):
    seen = analyzed(b"".join(pcapng(mixed(link, 110), link=LINKS[link][0]) for link in LINKS))
    assert totals(seen) == tshark_totals(seen.file)
    assert seen.tcp.packets == 5 * len(LINKS)


def test_a_pcapng_of_another_writer(analyzed, tmp_path):
    with PcapNgWriter(str(tmp_path / "theirs")) as writer:
        for _, data, _ in mixed():
            writer.write(Ether(data))
    assert totals(analyzed((tmp_path / "theirs").read_bytes())) == EXPECTED


def test_drops_that_pcapng_records(analyzed):
    assert analyzed(pcap(mixed())).dropped is None
    seen = analyzed(pcapng(mixed(), dropped=12))
    assert (seen.dropped, seen.complete) == (12, False)
    assert "dropped 12 packets" in seen.notes[0]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"layer,bytes\n" * 9, "no pcap or pcapng"),
        (b"\x28\xb5\x2f\xfd" + bytes(50), "packed with zstd"),
        (b"\x1f\x8b" + bytes(50), "before its first packet"),
        (pcap([])[:10], "cut off before its first packet"),
        (pcapng([])[:30], "cut off before its first packet"),
        (pcap([]), "holds no packets"),
        (pcap(mixed()[2:3]), "only TCP is analysed"),
        (pcap(mixed(), link=105), "link type 105"),
        (pcap(mixed(kept=40)), "end within their headers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_nothing_to_read(analyzed, data, words):
    with pytest.raises(InputError, match=words):
        analyzed(data)


@pytest.mark.parametrize("write", [pcap, pcapng, lambda packets: gzip.compress(pcap(packets), 0)])
def test_a_cut_off_file_keeps_what_came_before(analyzed, write):
    seen = analyzed(write(mixed())[:-30])
    assert (seen.complete, seen.tcp.packets, seen.tcp.payload_bytes) == (False, 4, 2701)
    assert "cut off after 5 packets" in seen.notes[0]


@pytest.mark.parametrize("write", [pcap, pcapng])
@pytest.mark.parametrize("junk", [b"\xff", b"\0"])
def test_a_damaged_file_keeps_what_came_before(analyzed, write, junk):
    seen = analyzed(write(mixed()) + 100 * junk)
    assert (totals(seen), seen.complete) == (EXPECTED, False)
    assert "damaged after 6 packets" in seen.notes[0]


@pytest.mark.parametrize("write", [pcap, pcapng])
def test_changed_bytes_give_figures_or_a_message(analyzed, write):
    whole, chance, read = write(mixed(kept=110) + ring_all_reduces(2, [400])), random.Random(1), 0
    for _ in range(40):
        data = bytearray(whole)
        for _ in range(12):
            data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            read += analyzed(data).tcp.packets > 0
        except InputError:
            continue
    assert read > 20


def test_gso_packets_count_as_their_segments(analyzed):
    def packets(*before):
        return pcap([*before, (1, *frame(1, 2, 1, 5 * 8960))])

    guessed = analyzed(packets())
    assert (guessed.tcp.packets, guessed.tcp.segments, guessed.tcp.wire_bytes) == (1, 31, 5 * 8960 + 31 * 54)
    assert "Give --mtu" in guessed.notes[0]
    assert analyzed(packets(), mtu=9000).tcp.segments == 5
    syn = bytes(ETHER / IP(src="10.0.0.2", dst="10.0.0.1") / TCP(sport=2000, dport=1000, options=[("MSS", 8960)]))
    assert analyzed(packets((0, syn, len(syn)))).tcp.segments == 1 + 5


def test_an_offloaded_packet_without_a_length(analyzed):
    data, _ = frame(1, 2, 1, 0)
    assert analyzed(pcap([(0, data[:16] + struct.pack("H", 0) + data[18:], 100_054)])).tcp.payload_bytes == 100_000


def test_repeats_reordering_and_gaps_where_sequence_numbers_wrap(analyzed):
    spans = [(0, 1000), (2000, 1000), (1000, 1000), (2500, 1000), (3499, 1), (5000, 1000), (0, 1000)]
    seen = analyzed(pcap([(n, *frame(1, 2, 2**32 - 1500 + at, size)) for n, (at, size) in enumerate(spans)]))
    assert (seen.tcp.retransmissions, seen.tcp.retransmitted_bytes, seen.tcp.late_packets) == (2, 1500, 1)
    assert seen.missing_bytes == 1500


def test_a_part_of_the_time(analyzed):
    data = pcap([(n, *frame(1, 2, 1000 * n, 1000)) for n in range(10)])
    assert analyzed(data, start_s=2, end_s=5.5).tcp.payload_bytes == 4000
    with pytest.raises(InputError, match="in the time asked for"):
        analyzed(data, start_s=20)


def test_flows_beyond_the_limit_count_in_the_totals(analyzed, monkeypatch):
    monkeypatch.setattr(flows, "MOST_FLOWS", 4)
    seen = analyzed(pcap([(n, *frame(1, 2, 0, 1000, ports=(n, 9))) for n in range(5)]))
    assert (seen.tcp.payload_bytes, len(seen.flows)) == (5000, 2)
    assert "3 packets of flows beyond" in seen.notes[0]


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("testbed.analysis.capture.packets._BATCH_BYTES", 2**15)
    monkeypatch.setattr(gloo, "_MOST_OPEN", 64)
    peaks = []
    for count in (30, 300):
        (tmp_path / "capture").write_bytes(pcap(ring_all_reduces(3, [900] * count, kept=96)))
        reading = analyze._Pass(CaptureFile(tmp_path / "capture"), analyze.Reading())
        tracemalloc.start()
        reading.read()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert [(row.count, row.size_bytes) for row in reading.findings().gloo.collectives] == [(count, 900)]
    assert peaks[1] < 1.2 * peaks[0]


def test_a_file_that_shows_its_own_losses_is_incomplete(analyzed):
    first, second, third = ((n, *frame(1, 2, 1000 * n, 1000)) for n in range(3))
    assert analyzed(pcap([first, third, second])).complete
    assert not analyzed(pcap([first, third])).complete
    assert not analyzed(pcap([first, (1, second[1][:40], second[2])])).complete


def test_ip_over_infiniband(analyzed):
    packets = [
        (at_s, bytes(40) + data[12:14] + bytes(2) + data[14:], length + 30)
        for at_s, data, length in mixed(kept=110)
    ]
    assert totals(analyzed(pcap(packets, link=242))) == EXPECTED


@pytest.mark.parametrize(
    ("outer", "name"),
    [
        (IP(**V4) / UDP(sport=9, dport=4789) / bytes(8) / ETHER, "tunnel (VXLAN)"),
        (IPv6(**V6) / UDP(sport=9, dport=6081) / bytes(8) / ETHER, "tunnel (Geneve)"),
        (IP(**V4, proto=47) / bytes(4), "tunnel (GRE)"),
        (IP(**V4), "tunnel (IP-in-IP)"),
        (IP(**V4) / UDP(sport=9, dport=4791), "RDMA (RoCE)"),
        (IP(**V4) / UDP(sport=9, dport=9), "other protocols"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_hides_the_traffic_is_named(analyzed, outer, name):
    data = bytes(ETHER / outer / IP(**V4) / TCP() / bytes(900))
    hidden = [(1.0, data, len(data))] * 3
    with pytest.raises(InputError) as raised:
        analyzed(pcap(hidden))
    assert name in str(raised.value)
    assert ("RDMA" in str(raised.value)) == ("RDMA" in name)
    assert (name in " ".join(analyzed(pcap(mixed() + hidden)).notes)) == (name != "other protocols")
