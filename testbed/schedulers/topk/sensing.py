"""Sense the network from pings and from the exchanges themselves, and tell which exchange is cheapest on it.

The first and the last worker ping each other, which tells the `Sensor` the latency and at times the bandwidth. A
ping that meets the job's own gradients waits behind them, and looks like a long delay. In a *quiet* step the two
workers keep their gradients back until it is over. Only such a ping can raise the latency, and any can lower it.
"""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence

from testbed.core.actions import PADDING, Slice, Transfer
from testbed.core.timeline import TransferSpan
from testbed.schedulers.topk.base import EXCHANGES, WORD_BYTES, Exchange, Network, gloo_s

WORTH_SWITCHING = 0.96
_OPTIMISM = 0.85
"""The formulas can be this far too high, so an exchange that comes near gets one try."""
_SAMPLES = 2
"""A switch must pay under each of this many steps' samples, so that no single slow step causes one."""
_CHANGED = 1.35
_JUMPED = 4
"""A ping that moves this many times over is believed at once, if the exchange's time moves as well."""
_DOUBTED_PINGS = 6
"""A slow ping that the exchange does not bear out is believed only after this many in a row."""
_TELLING = 0.25
"""An exchange tells the bandwidth if its bytes took at least this share of its time."""
_REMEMBERED_STEPS = 8
_FASTEST_S_PER_BYTE = 1e-13
"""This stands for a link whose bytes took no time that could be measured."""

PINGS = 2
"""The lane of the pings."""
_PING_BYTES = 2 * WORD_BYTES
_BANDWIDTH_EVERY = 4
_QUIET_SHARE = 0.02
"""The most of the time that quiet steps may add."""
_QUIET_LATENCIES = 7
"""A quiet step waits this many latencies: up to three for the order to arrive, and then two round trips."""


class Sensor:
    """Estimates the network, and the time of each exchange on it.

    Times that were seen overrule the formulas until the network changes, so a wrong formula causes no flapping.
    """

    def __init__(self, workers: int, exchanges: Sequence[Exchange] = EXCHANGES) -> None:
        self._workers = workers
        self.exchanges = exchanges
        self._samples: deque[Network] = deque(maxlen=_SAMPLES)
        self._recent_s: deque[float] = deque(maxlen=_SAMPLES)
        self._seen_s: dict[tuple[Exchange, int], deque[float]] = {}
        self._seen_latency_s: float | None = None
        self._last: tuple[Exchange, int] | None = None
        self._latency_s: float | None = None
        self._just_probed: float | None = None
        self._doubted = 0
        self.probed: float | None = None
        self.wants_bandwidth = False
        """Whether the exchanges are too small to tell the bandwidth, so that a large ping has to."""

    @property
    def network(self) -> Network | None:
        """The estimate, once there is one. A busy machine only adds time, so each figure is its least sample."""
        return Network(*map(min, zip(*self._samples, strict=True))) if len(self._samples) == _SAMPLES else None

    @property
    def sensed(self) -> dict[str, float | None]:
        """The estimate for the timeline, where a guess must not pass for a measurement."""
        if (network := self.network) is None:
            return {}
        known = network.seconds_per_byte > 2 * _FASTEST_S_PER_BYTE and (self.probed or not self.wants_bandwidth)
        return {"latency_s": network.latency_s, "goodput_bps": 8 / network.seconds_per_byte if known else None}

    def pinged(self, round_trip_s: float, seconds_per_byte: float | None) -> None:
        self._latency_s = round_trip_s / 2
        if seconds_per_byte is not None:
            self._just_probed = max(seconds_per_byte, _FASTEST_S_PER_BYTE)

    def exchanged(self, exchange: Exchange, keep: int, seconds: float) -> None:
        """Note a step's time. The first after a switch is left out, as the old exchange staggers the ranks."""
        key, last = (exchange, keep), self._last
        self._last = key
        if key != last:
            self._recent_s.clear()
        if last is None or last[0] != exchange or self._latency_s is None:
            return
        latency_s, self._latency_s = self._latency_s, None
        probed, self._just_probed = self._just_probed, None
        if self._doubted < _DOUBTED_PINGS and self._only_ping_is_slow(key, latency_s, seconds):
            self._doubted += 1
            return
        self._doubted, self.probed = 0, probed or self.probed
        self.wants_bandwidth = self.modelled_s(exchange, keep, Network(latency_s, 0.0)) > (1 - _TELLING) * seconds
        if not self.wants_bandwidth:
            self.probed = None
        # A probe that found the link slower than the exchange did is out of date.
        solved = self._solve(exchange, keep, latency_s, seconds)
        stale = (
            self.probed is None
            or self.modelled_s(exchange, keep, Network(latency_s, self.probed)) > _CHANGED * seconds
        )
        sample = Network(latency_s, solved if stale or self.probed is None else self.probed)
        for _ in range(_SAMPLES if self._jumped(key, latency_s, seconds) else 1):
            self._samples.append(sample)
            self._remember(key, seconds)

    def cheapest(self, keep: int, current: Exchange | None = None) -> Exchange:
        """The exchange to use next, which is `current` unless another is clearly cheaper."""
        network = self.network
        if network is None:
            return current or self.exchanges[0]
        best = min(self.exchanges, key=lambda exchange: self.expected_s(exchange, keep, network))
        if current is None:
            return best
        settled = self._last == (current, keep) and len(self._recent_s) == _SAMPLES
        pays = all(
            self.expected_s(best, keep, sample) < WORTH_SWITCHING * self.expected_s(current, keep, sample)
            for sample in self._samples
        )
        return best if settled and pays else current

    def expected_s(self, exchange: Exchange, keep: int, network: Network) -> float:
        seen_s = self._seen_s.get((exchange, keep))
        return statistics.median(seen_s) if seen_s else _OPTIMISM * self.modelled_s(exchange, keep, network)

    def _only_ping_is_slow(self, key: tuple[Exchange, int], latency_s: float, seconds: float) -> bool:
        """Tell whether only the ping is slow. It has then most likely waited behind the job's own gradients."""
        if not self._samples or latency_s <= _CHANGED * self._samples[-1].latency_s:
            return False
        # Against every sample: a change that comes just after a ping slows that step's exchange already.
        return all(1 / _CHANGED < seconds / self.modelled_s(*key, each) < _CHANGED for each in self._samples)

    def _jumped(self, key: tuple[Exchange, int], latency_s: float, seconds: float) -> bool:
        if key not in self._seen_s or not self._seen_latency_s:
            return False
        pings, exchanges = latency_s / self._seen_latency_s, seconds / statistics.median(self._seen_s[key])
        return (pings > _JUMPED and exchanges > _JUMPED / 2) or (pings < 1 / _JUMPED and exchanges < 2 / _JUMPED)

    def _remember(self, key: tuple[Exchange, int], seconds: float) -> None:
        self._recent_s.append(seconds)
        seen_s, latencies_s = self._seen_s.get(key), [sample.latency_s for sample in self._samples]
        if _moved(latencies_s, self._seen_latency_s) or (
            seen_s and _moved(self._recent_s, statistics.median(seen_s))
        ):
            self._seen_s.clear()
            self._seen_latency_s = None
        if len(self._recent_s) < _SAMPLES:
            return
        if key not in self._seen_s:
            self._seen_s[key] = deque([min(self._recent_s)], maxlen=_REMEMBERED_STEPS)
        if self._seen_latency_s is None:
            self._seen_latency_s = min(latencies_s)
        if not _moved([seconds] * _SAMPLES, statistics.median(self._seen_s[key])):
            self._seen_s[key].append(seconds)

    def _solve(self, exchange: Exchange, keep: int, latency_s: float, seconds: float) -> float:
        """The cost per byte at which the formulas give this time, by bisection of its logarithm."""
        low, high = _FASTEST_S_PER_BYTE, 1.0
        for _ in range(16):
            middle = (low * high) ** 0.5
            slower = self.modelled_s(exchange, keep, Network(latency_s, middle)) > seconds
            low, high = (low, middle) if slower else (middle, high)
        return float(low)

    def modelled_s(self, exchange: Exchange, keep: int, network: Network) -> float:
        return gloo_s(exchange, self._workers, keep, network)


def _moved(samples: Sequence[float], usual: float | None) -> bool:
    if usual is None or len(samples) < _SAMPLES:
        return False
    return min(samples) > _CHANGED * usual or max(samples) < usual / _CHANGED


def timed_name(order: int) -> str:
    return f"{order}/order/small"


def pings(order: int, pair: tuple[int, ...], words: int) -> Iterator[Transfer]:
    """The pings after an order, each an all-gather of two. The first only waits until both have come."""
    sizes = {f"{order}/order/sync": _PING_BYTES, timed_name(order): _PING_BYTES}
    if words > 1:
        sizes[f"{order}/order/large"] = 2 * WORD_BYTES * words
    after: tuple[str, ...] = ()
    for name, size in sizes.items() if words else ():
        yield Transfer(name, "all-gather", pair, PINGS, (Slice(0, 0, size),), after, PADDING)
        after = (name,)


class Pinger:
    """The first worker's part: it says when to ping, and times the answers."""

    def __init__(self, sensor: Sensor, backward_s: float, most_words: int) -> None:
        self._sensor = sensor
        self._backward_s = backward_s
        self._most_words = min(most_words, 2**24)
        self._asked: dict[int, tuple[int, bool]] = {}
        self._latency_s = self._quiet_at_s = self.now_s = 0.0

    def affords_quiet(self) -> bool:
        """Whether the next step can be quiet. That is free while the pings fit into the backward pass."""
        cost_s = _QUIET_LATENCIES * self._latency_s - self._backward_s
        if cost_s > _QUIET_SHARE * (self.now_s - self._quiet_at_s):
            return False
        self._quiet_at_s = self.now_s
        return True

    def ask(self, order: int, *, quiet: bool) -> int:
        """The words in this order's pings. A quiet step always has some, as its gradients wait for them."""
        if self._asked and not quiet:
            return 0
        self._asked[order] = (words := self._words(order), quiet)
        return words

    def hear(self, order: int, span: TransferSpan) -> None:
        (words, quiet), seconds = self._asked[order], span.end_s - span.start_s
        if span.name == timed_name(order):
            self._latency_s = seconds / 2 if quiet or not self._latency_s else min(self._latency_s, seconds / 2)
            if words > 1:
                return
            self._sensor.pinged(2 * self._latency_s, None)
        elif span.name.endswith("/large"):
            self._sensor.pinged(2 * self._latency_s, (seconds - 2 * self._latency_s) / (span.bytes / 2))
        else:
            return
        del self._asked[order]

    def _words(self, order: int) -> int:
        """A large ping lasts about a round trip, or half of the backward pass, during which the links are idle."""
        sensor, network = self._sensor, self._sensor.network
        if not (network and sensor.wants_bandwidth) or (sensor.probed and order % _BANDWIDTH_EVERY):
            return 1
        lasting_s = max(2 * network.latency_s, self._backward_s / 2)
        return max(2, min(round(lasting_s / network.seconds_per_byte / WORD_BYTES), self._most_words))
