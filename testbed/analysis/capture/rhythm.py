"""Finds the period of traffic, its share of busy time, and how well one iteration predicts the next.

A `Series` holds bytes over time in a fixed number of bins, which widen as the capture goes on, and all times here
are in bins. All flows count alike, however few bytes they carry: the all-reduce that ends an iteration may be a
hundredth of the traffic of its layers, and alone tell the iteration from a layer.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.analysis.capture.packets import Ints

Floats = NDArray[np.float64]

BINS = 2**14
BULK_BYTES = 200
"""A longer payload is data. Up to four of gloo's control messages are not."""
_CHANNELS = 256
_MOST_CHANNELS = 48
_LEAST_SHARE = 1e-3
_LEAST_LAG, _LEAST_PACKETS = 12, 16
_LAGS = 96
"""A lag is judged in bins that it spans once to twice this many of, so that all lags forgive the same jitter."""
_LONGEST = 0.6
_FOUND, _FOUND_AGAIN, _NEAR_BEST, _PART = 0.5, 0.7, 0.7, 0.5
_MOVING = 0.15
_ON = 0.1
_SLIP = 0.1


class Series:
    """Bytes over time, with a channel for each flow that carries data. Beyond `_CHANNELS`, flows share them."""

    def __init__(self, width_ns: int = 1000) -> None:
        self.width_ns = width_ns
        self.used = 0
        self.bulk_packets = 0
        self._payload = np.zeros(BINS)
        self._channels = np.zeros((_CHANNELS, BINS), np.float32)
        self._channel_of: dict[int, int] = {}

    @property
    def payload(self) -> Floats:
        return self._payload[: self.used]

    @property
    def channels(self) -> NDArray[np.float32]:
        return self._channels[: len(self._channel_of), : self.used]

    def extend(self, length_ns: int) -> None:
        """Lengthen the series with silence."""
        self.used = max(self.used, min(BINS, length_ns // self.width_ns + 1))

    def add(self, since_ns: Ints, flows: Ints, payload: Ints, new_bytes: Ints) -> None:
        if not len(since_ns):
            return
        while (last := int(since_ns.max()) // self.width_ns) >= BINS:
            for bins in (self._payload, *self._channels[: len(self._channel_of)]):
                bins[: BINS // 2] = bins[::2] + bins[1::2]
                bins[BINS // 2 :] = 0
            self.width_ns, self.used = 2 * self.width_ns, (self.used + 1) // 2
        self.used = max(self.used, last + 1)
        at, bulk = since_ns // self.width_ns, new_bytes > BULK_BYTES
        self._payload += np.bincount(at, payload, BINS)
        numbers, which = np.unique(flows[bulk], return_inverse=True)
        known = self._channel_of
        channels = np.array([known.setdefault(n, len(known) % _CHANNELS) for n in numbers.tolist()], dtype=np.int64)
        np.add.at(self._channels.ravel(), channels[which] * BINS + at[bulk], new_bytes[bulk].astype(np.float32))
        self.bulk_packets += len(which)


def summed(bins: NDArray[np.floating], width: int) -> Floats:
    """Sum bins along the last axis, in groups of this many. What is left over makes a last group."""
    sums: Floats = np.add.reduceat(bins, np.arange(0, bins.shape[-1], width), axis=-1, dtype=np.float64)
    return sums


class Period(NamedTuple):
    bins: float
    strength: float
    """The flows' correlation with themselves one period later."""


def find_period(channels: NDArray[np.floating], packets: int) -> Period | None:
    """Find the shortest time after which all flows repeat. The series must hold it nearly twice."""
    if not packets:
        return None
    flows = _chosen(channels)
    length = flows.shape[1]
    rest, period = flows, None
    shortest = max(_LEAST_LAG, _LEAST_PACKETS * length / packets)
    while len(rest) and (peak := _first_peak(rest, shortest, _FOUND_AGAIN if period else _FOUND)):
        # Averaged over a true period, nothing moves any more. If something does, look for its period.
        near: list[Period] = list(_peaks(flows, 0.95 * peak.bins, 1.05 * peak.bins)) if period else []
        period = max(near, key=lambda each: each.strength, default=peak)
        rest, shortest = _moving(_averaged(flows, period.bins)), 1.25 * period.bins
    # A shaper's even stream of packets repeats too.
    return period if period and len(_moving(_averaged(flows, period.bins / 8))) else None


def iteration_cuts(channels: NDArray[np.floating], period: float) -> list[float]:
    """Find where iterations begin: first at the quietest moment, and then wherever the last one repeats best."""
    step = max(1, int(period / _LAGS / 2))
    flows, span = _smoothed(summed(_chosen(channels), step)), round(period / step)
    total, slip = flows.sum(axis=0), max(1, round(_SLIP * span))
    around = np.convolve(np.pad(total[:span], slip, mode="wrap"), np.hanning(2 * slip + 3)[1:-1], "valid")
    quietest = float(np.argmin(around))
    cuts = [quietest if quietest + 2 * span <= len(total) else 0.0]  # a short capture has no time to spare
    while (at := round(cuts[-1])) + span <= len(total):
        this, later = flows[:, at : at + span], flows[:, at + span - slip : at + 2 * span + slip]
        if later.shape[1] < span + 2 * slip or not this.any():
            cuts.append(cuts[-1] + period / step)
            continue
        size = 2 * later.shape[1]
        match = np.fft.irfft((np.fft.rfft(later, size) * np.fft.rfft(this, size).conj()).sum(axis=0))
        cuts.append(at + span - slip + float(np.argmax(match[: 2 * slip + 1])))
    return [cut * step for cut in cuts]


def predictability(channels: NDArray[np.floating], cuts: Sequence[float]) -> float | None:
    """Return 1 less the share of bytes by which a flow's iteration misses its next, or None with under two."""
    if len(cuts) < 3 or not len(channels):
        return None
    edges = np.arange(channels.shape[1] + 1)
    volumes = np.diff([np.interp(cuts, edges, np.append(0, np.cumsum(flow, dtype=float))) for flow in channels])
    later = volumes[:, 1:].sum()
    return max(0.0, float(1 - np.abs(np.diff(volumes)).sum() / later)) if later else None


def on_share(payload: Floats, period: float | None) -> float | None:
    """Return the share of time in which the rate is above a tenth of that at which the typical byte travels."""
    if not payload.any():
        return None
    if period:
        payload = payload[: round(len(payload) // period * period) or None]
    rates = np.sort(summed(payload, max(1, round(period / 100 if period else len(payload) / 500))))
    typical = rates[np.searchsorted(np.cumsum(rates), rates.sum() / 2)]
    return float(np.mean(rates > _ON * typical))


def _chosen(channels: NDArray[np.floating]) -> Floats:
    """Choose large and small flows alike, and scale each to a mean of 1."""
    totals = channels.sum(axis=1, dtype=np.float64)
    order = [row for row in np.argsort(-totals) if totals[row] >= _LEAST_SHARE * totals.max()]
    rows = [order[round(at)] for at in np.linspace(0, len(order) - 1, min(len(order), _MOST_CHANNELS))]
    flows: Floats = channels[rows] * (channels.shape[1] / totals[rows, None])
    return flows


def _averaged(flows: Floats, bins: float) -> Floats:
    width, sums = max(1, round(bins)), np.cumsum(flows, axis=1)
    return (sums[:, width:] - sums[:, :-width]) / width


def _moving(flows: Floats) -> Floats:
    if not flows.size:
        return flows[:0]
    moving: Floats = flows[np.abs(flows - flows.mean(axis=1, keepdims=True)).mean(axis=1) > _MOVING]
    return moving


def _smoothed(flows: Floats) -> Floats:
    return np.array([np.convolve(flow, [1, 2, 3, 2, 1])[2:-2] for flow in flows])


def _first_peak(flows: Floats, shortest: float, least: float) -> Period | None:
    peaks = list(_peaks(flows, shortest, _LONGEST * flows.shape[1]))
    least = max([least, *(_NEAR_BEST * peak.strength for peak in peaks)])

    def stands_out(peak: Period) -> bool:
        return all(peak.strength >= other.strength for other in peaks if 0.75 < other.bins / peak.bins < 1.33)

    if not (first := next((peak for peak in peaks if peak.strength >= least and stands_out(peak)), None)):
        return None
    # Uneven iterations agree better in twos or threes than singly, as their differences average out.
    parts = (peak for peak in peaks for count in (4, 3, 2) if abs(count * peak.bins / first.bins - 1) < _SLIP / 2)
    return next((peak for peak in parts if peak.strength >= _PART * first.strength and stands_out(peak)), first)


def _peaks(flows: Floats, shortest: float, longest: float) -> Iterator[Period]:
    """Yield the peaks of the flows' autocorrelation, in order of lag."""
    width = 1
    while (first := _LAGS - 2 if width > 1 else 1) * width <= longest:
        if (2 * _LAGS + 2) * width >= shortest:
            whole = flows[:, : flows.shape[1] // width * width]
            scores = _scores(_smoothed(summed(whole, width)), 2 * _LAGS + 4)
            for lag in range(first, len(scores) - 1):
                before, here, after = scores[lag - 1 : lag + 2].tolist()
                if before < here >= after:
                    top = (lag + (before - after) / (2 * (before - 2 * here + after))) * width
                    if shortest <= top <= longest:
                        yield Period(top, here)
        width *= 2


def _scores(flows: Floats, lags: int) -> Floats:
    """Average McLeod's normalised autocorrelations. A flow counts only once it has differed from itself.

    Otherwise a slow flow would agree with every short lag.
    """
    length = flows.shape[1]
    lags, size = min(lags, length), 1 << (length + lags).bit_length()
    scores = np.zeros(lags)
    for flow in flows - flows.mean(axis=1, keepdims=True):
        products = np.fft.irfft(np.abs(np.fft.rfft(flow, size)) ** 2)[:lags]
        energy = np.append(0, np.cumsum(flow**2))
        score = 2 * products / (energy[::-1][:lags] + energy[-1] - energy[:lags] + 1e-9)
        scores += np.where(np.minimum.accumulate(score) < 0, score, 0)
    return scores / len(flows)
