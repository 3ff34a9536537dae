import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.analysis.capture.gloo import DATA, KINDS, OPCODES, Stream, parse
from testbed.analysis.capture.layer import Gloo
from tests.analysis.capture.support import frame, header, pcap, ring_all_reduces

messages = st.lists(
    st.tuples(
        st.sampled_from(list(OPCODES)), st.sampled_from(KINDS), st.integers(0, 2**32 - 1), st.integers(0, 400)
    ),
    min_size=1,
    max_size=12,
)


def stream_of(sent, filler=b"\7"):
    return b"".join(header(*each) + (filler * 400)[: each[3] * (each[0] == DATA)] for each in sent)


def shaken(draw, size):
    """Spans that cover the stream: split anywhere, some repeated with other ends, and in any order."""
    cuts = sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=30))})
    repeats = draw(st.lists(st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True), max_size=8))
    return draw(st.permutations([*itertools.pairwise(cuts), *map(sorted, repeats)]))


def read(data, spans, *, kept=10**6, opened=True):
    heard, losses = [], []
    stream = Stream(
        lambda seen, _: heard.append((seen.opcode, seen.kind, seen.number, seen.length)),
        lambda: losses.append(len(heard)),
        opened=opened,
    )
    for start, end in spans:
        stream.add(start, end, 0, data[start:end][:kept])
    stream.finish()
    return heard, losses, stream


@given(messages, st.sampled_from([0, 4, 8]), st.data())
def test_split_repeated_and_reordered_segments_give_each_header_once(sent, greeting, data):
    # The data itself looks like headers.
    whole = (3).to_bytes(8, "little")[:greeting] + stream_of(sent, header(2, "barrier", 1, 1))
    heard, losses, stream = read(whole, shaken(data.draw, len(whole)))
    assert (heard, losses, stream.unread_bytes) == (sent, [], 0)


@given(messages, st.integers(0, 200), st.data())
def test_with_truncated_and_lost_segments_it_invents_nothing_and_admits_what_it_missed(sent, kept, data):
    whole = stream_of(sent)
    spans = [
        span for span in shaken(data.draw, len(whole)) if span[1] == len(whole) or data.draw(st.integers(0, 5))
    ]
    heard, losses, _ = read(whole, spans, kept=kept)
    rest = iter(sent)
    assert all(each in rest for each in heard)
    assert heard == sent or losses


def test_it_joins_a_stream_in_the_middle():
    sent = [(DATA, "broadcast", number, 300) for number in range(3)]
    whole = stream_of(sent)[100:]
    heard, _, stream = read(whole, [(0, 248), (248, len(whole))], opened=False)
    assert (heard, stream.unread_bytes) == (sent[1:], 248)


@given(messages)
def test_the_scapy_layer_reads_and_builds_what_the_parser_does(sent):
    layer = Gloo(stream_of(sent))
    for each in sent:
        assert layer.header == parse(header(*each))
        built = Gloo(opcode=each[0], slot=layer.slot, length=each[3], data=layer.data)
        assert bytes(built) == stream_of([each])
        layer = layer.payload
    assert not layer


def test_the_scapy_layer_in_words():
    assert Gloo(header(DATA, "all-reduce", 9, 4096)).summary() == "gloo all-reduce 9: data, 4096 bytes"
    assert Gloo(b"\7" * 48).summary() == "no gloo header"


def rows(seen):
    return {(row.kind, row.count, row.members, row.size_bytes) for row in seen.gloo.collectives}


@pytest.mark.parametrize("hosts", [2, 3, 5])
def test_rings_give_their_members_and_sizes(analyzed, hosts):
    seen = analyzed(pcap(ring_all_reduces(hosts, [3000, 600, 3000], kept=96)), mtu=9000)
    assert rows(seen) == {("all-reduce", 2, hosts, 3000), ("all-reduce", 1, hosts, 600)}
    assert seen.notes == ()


def test_the_receivers_messages_stand_in_for_headers_that_were_not_captured(analyzed):
    seen = analyzed(pcap(ring_all_reduces(3, [900] * 4, kept=96, merged=True)))
    assert rows(seen) == {("all-reduce", 4, 3, 900)}
    assert seen.gloo.unread_bytes


def test_it_says_when_both_directions_hold_too_few_bytes(analyzed):
    seen = analyzed(pcap(ring_all_reduces(2, [900] * 4, kept=96, merged=True)))
    assert rows(seen) == {("all-reduce", 4, 2, None)}
    assert "too few bytes to tell the size of 4" in seen.notes[-1]
    assert "No gloo header" in analyzed(pcap(ring_all_reduces(3, [900], kept=20))).notes[-1]


def test_no_wrong_size_comes_of_a_capture_that_begins_and_ends_anywhere(analyzed):
    packets = ring_all_reduces(3, [900] * 10, kept=96)
    for cut in range(7, 60, 2):
        sizes = {row[3] for row in rows(analyzed(pcap(packets[cut:-cut])))}
        assert 900 in sizes
        assert sizes <= {900, None}, cut


def test_ports_that_are_used_again_begin_a_new_connection(analyzed):
    seen = analyzed(pcap(ring_all_reduces(3, [900]) + ring_all_reduces(3, [600], first=77)))
    assert rows(seen) == {("all-reduce", 1, 3, 900), ("all-reduce", 1, 3, 600)}
    assert seen.tcp.retransmissions == 0


def test_one_hosts_capture_gives_the_bytes_on_its_link_and_no_size(analyzed):
    ours = [packet for packet in ring_all_reduces(5, [1000] * 3) if 2 in (packet[1][29], packet[1][33])]
    (row,) = analyzed(pcap(ours)).gloo.collectives
    assert (row.count, row.members, row.size_bytes, row.link_bytes) == (3, None, None, 1600)


def test_one_hosts_capture_gives_no_size_for_an_all_to_all(analyzed):
    def sent(pairs):
        data, packets = header(DATA, "all-to-all", 0, 300) + b"\7" * 300, []
        for sequence, payload, flags in ((0, b"", 2), (1, data, 0x10), (1 + len(data), b"", 0x11)):
            packets += [(0, *frame(*pair, sequence, payload, ports=pair, flags=flags)) for pair in pairs]
        return rows(analyzed(pcap(packets)))

    pairs = list(itertools.permutations(range(1, 5), 2))
    assert sent(pairs) == {("all-to-all", 1, 4, 3600)}
    assert sent([pair for pair in pairs if 2 in pair]) == {("all-to-all", 1, None, None)}
