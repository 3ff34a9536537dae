"""The simulated network under a queue that sees each connection's bursts."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from testbed.core.errors import InputError
from testbed.core.units import format_duration
from testbed.queues.base import FlowInfo, Placement, Queue
from testbed.queues.history import ByHistory, History, restart
from testbed.schema.scaling import MAX_PACKET_BYTES
from testbed.simulator.fabric import Connection, Fabric


def fabric_for(queues: Sequence[Queue], foreseen: int = 0) -> Fabric:
    """A network that keeps histories only if its queue reads them."""
    queue = next((queue for queue in queues if isinstance(queue, ByHistory)), None)
    return HistoryFabric(queues, queue) if queue else Fabric(queues, foreseen)


class HistoryFabric(Fabric):
    """Keeps a history for each connection, and places that once in each period, as the tracker does."""

    def __init__(self, queues: Sequence[Queue], queue: ByHistory) -> None:
        super().__init__(queues)
        self._queue = queue
        self._period_s = queue.period
        self._histories: dict[Connection, tuple[int, History]] = {}
        self._in_bursts: dict[Connection, History] = {}
        self._ranked = 0
        self._look = 0
        self._places: dict[Connection, Placement] = {}
        """The answers of the present look, which hold until the next."""

    def begin(self) -> None:
        restart([history for _, history in self._histories.values()])
        self._places.clear()
        super().begin()

    def _flow(
        self, connection: Connection, size: float, done: Callable[[], None], most_bytes_per_s: float | None = None
    ) -> None:
        if (number := len(self._histories)) == 0 and self._origin_s == math.inf:
            self._origin_s = self.now_s  # a warm-up's time counts from its first data
        if connection not in self._histories:
            self._check_idle(connection)
            self._histories[connection] = number, History()
            connection.position, connection.among = number, number + 1  # until the next period ranks it
        self._placed(connection)  # a burst starts in the class that its flow got while it was silent
        history = self._in_bursts[connection] = self._histories[connection][1]
        history.busy(0.0, self.timed_s, self.timed_s)
        super()._flow(connection, size, done, most_bytes_per_s)

    def _check_idle(self, connection: Connection) -> None:
        round_trip_s = connection.route().round_trip_s
        if self._queues[connection.job].remembers and round_trip_s >= self._queue.idle:
            raise InputError(
                f"the queue ends a burst after a silence of {format_duration(self._queue.idle)}, but a transfer "
                f"can pause for a round trip of {format_duration(round_trip_s)}. Give the queue a longer `idle`."
            )

    def _next_turn_s(self) -> float:
        return (self._last_look() + 1) * self._queue.period - self.timed_s if self._streams else math.inf

    def _last_look(self) -> int:
        """The number of the latest look. One that ties with the start of a burst comes first."""
        return int(self.timed_s / self._queue.period + 1e-6)

    def _advance(self, seconds: float) -> None:
        if seconds <= 0:
            return
        sent_bytes: defaultdict[Connection, float] = defaultdict(float)
        for stream, (connection, _, _) in self._streams.items():
            sent_bytes[connection] += stream.bytes_per_s * stream.payload * seconds
        from_s = self.timed_s
        for connection, history in list(self._in_bursts.items()):
            if connection in sent_bytes:
                history.busy(sent_bytes[connection], from_s, from_s + seconds)
                continue
            busy, urgent = self._use_of_ports(connection)
            route = connection.route()
            packet_s = MAX_PACKET_BYTES * route.seconds_per_byte / route.payload
            history.silent(
                self._queue, idle_s=seconds * (1 - busy), others_s=seconds * (busy - urgent), packet_s=packet_s
            )
            if history.started_s is None:
                del self._in_bursts[connection]
        super()._advance(seconds)

    def _use_of_ports(self, connection: Connection) -> tuple[float, float]:
        """The shares of the time in which a silent connection's ports serve any stream, and more urgent ones."""
        level = self._placed(connection).level
        busy: dict[Hashable, float] = dict.fromkeys(self._ports.of(connection.route()), 0.0)
        urgent = dict(busy)
        for stream in self._streams:
            if stream.bytes_per_s:
                for port in busy.keys() & (needs := stream.needs):
                    busy[port] += needs[port] * stream.bytes_per_s
                    urgent[port] += needs[port] * stream.bytes_per_s * (stream.level < level)
        return min(1.0, max(busy.values(), default=0.0)), min(1.0, max(urgent.values(), default=0.0))

    def _place_all(self) -> None:
        if self._ranked < len(self._seen):
            self._ranked = len(self._seen)
            self._rank()
            self._places.clear()
        super()._place_all()

    def _placed(self, connection: Connection) -> Placement:
        if (look := self._last_look()) != self._look:
            self._look, self._places = look, {}
        if connection not in self._places:
            self._places[connection] = super()._placed(connection)
        return self._places[connection]

    def _seen_as(self, connection: Connection) -> FlowInfo:
        number, history = self._histories[connection]
        ranks = connection.position, connection.among, connection.job, len(self._queues)
        return history.shown(FlowInfo(*ranks, now_s=self.timed_s, id=number))
