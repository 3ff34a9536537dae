"""Period and predictability of made-up traffic, from its packets alone."""

import random
from collections import Counter

import pytest

from tests.analysis.capture.support import frame, pcap


def traffic(bursts):
    """Each burst is a flow, a start, a length and a number of packets."""
    times = sorted((at + length * n / count, flow) for flow, at, length, count in bursts for n in range(count))
    sent = Counter()
    packets = []
    for at_s, flow in times:
        packets.append((at_s, *frame(flow, 0, sent[flow], 1000)))
        sent[flow] += 1000
    return pcap(packets)


def starts(period_s, count, jitter=0.0):
    chance, at_s = random.Random(3), 0.0
    for _ in range(count):
        yield at_s
        at_s += period_s * chance.gauss(1, jitter)


@pytest.mark.parametrize(
    ("period_s", "count", "duty"), [(0.7, 3, 0.6), (0.013, 40, 0.3), (21, 6, 0.05), (1, 8, 0.9)]
)
def test_on_and_off(analyzed, period_s, count, duty):
    seen = analyzed(traffic((1, at_s, duty * period_s, 300) for at_s in starts(period_s, count)))
    assert seen.period_ms == pytest.approx(1000 * period_s, rel=0.005)
    assert seen.on_share == pytest.approx(duty, abs=0.03)
    assert seen.predictability > 0.99
    assert sum(seen.throughput_gbit) * seen.throughput_step_s == pytest.approx(8e-9 * seen.tcp.payload_bytes)


def test_iterations_that_vary_in_length(analyzed):
    times_s = list(starts(0.2, 60, jitter=0.03))
    seen = analyzed(traffic((1, at_s, 0.08, 100) for at_s in times_s))
    assert seen.period_ms == pytest.approx(1000 * times_s[-1] / 59, rel=0.02)
    assert seen.predictability > 0.98


@pytest.mark.parametrize("pause", [0, 4])
def test_the_iteration_and_not_its_layers(analyzed, pause):
    """Without a pause, only a flow with a hundredth of the bytes tells them apart."""
    period_s = (20 + pause) * 0.05
    layers = [(1, at_s + 0.05 * layer, 0.02, 100) for at_s in starts(period_s, 5) for layer in range(20)]
    ends = [] if pause else [(2, at_s + 0.98, 0.02, 20) for at_s in starts(period_s, 5)]
    assert analyzed(traffic(layers + ends)).period_ms == pytest.approx(1000 * period_s, rel=0.01)


def test_flows_that_take_turns_on_a_busy_link(analyzed):
    seen = analyzed(traffic((1 + n, at_s + n / 4, 0.25, 200) for at_s in starts(1, 5) for n in range(4)))
    assert (seen.period_ms, seen.on_share) == pytest.approx((1000, 1), rel=0.01)


def test_shifting_volumes_are_less_predictable(analyzed):
    chance = random.Random(5)
    bursts = [(flow, at_s, 0.3, chance.randint(50, 150)) for at_s in starts(1, 10) for flow in range(1, 7)]
    seen = analyzed(traffic(bursts))
    assert seen.period_ms == pytest.approx(1000, rel=0.02)
    assert 0.55 < seen.predictability < 0.8


@pytest.mark.parametrize("kind", ["even", "noise", "random bursts", "one burst", "one packet"])
def test_no_period_is_made_up(analyzed, kind):
    chance = random.Random(7)
    bursts = {
        "even": [(1, 0, 5, 3000)],
        "noise": [(1, chance.uniform(0, 5), 0, 1) for _ in range(3000)],
        "random bursts": [(1, chance.uniform(0, 30), 0.1, 40) for _ in range(60)],
        "one burst": [(1, 0, 1, 500), (1, 5, 0, 1)],
        "one packet": [(1, 0, 0, 1)],
    }
    seen = analyzed(traffic(bursts[kind]))
    assert (seen.period_ms, seen.predictability) == (None, None)
