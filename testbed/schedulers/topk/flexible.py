"""Switch to the cheapest exchange as the network changes. The first rank senses and decides."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field

from testbed.core.actions import NUMBERS, VALUES, Action, Compress, Compressed, Hold, Slice, Transfer
from testbed.core.program import Phase
from testbed.core.timeline import StepChoice, TransferSpan
from testbed.schedulers.base import Plan, PlanContext, workers_of
from testbed.schedulers.topk.base import (
    EXCHANGES,
    WORD_BYTES,
    Compressing,
    Exchange,
    Order,
    RatioSettings,
    TopkSettings,
    kept,
)
from testbed.schedulers.topk.sensing import PINGS, Pinger, Sensor, pings, timed_name

ORDERS = 1
"""A lane. Lane 0 carries the gradients, and PINGS is the third."""
SETTLING_STEPS = 20

Then = Literal[0, 1, 2]
NOTHING: Then = 0
SAVE: Then = 1
RESTORE: Then = 2


class Decision(NamedTuple):
    """Broadcast during one step, for the step after it. So no rank waits for it, and all switch at once."""

    exchange: int = 0
    ratio: int = 0
    """Positions in EXCHANGES, and in the plan's ratios."""
    trial: int = 0
    then: int = NOTHING
    ping_words: int = 0
    """If above 0, the first and the last worker ping each other now, and if above 1 also with this many words."""
    quiet: int = 0
    """In its step those two keep their gradients back until they have timed a round trip."""


class SwitchingSettings(TopkSettings):
    exchanges: tuple[Exchange, ...] = Field(default=EXCHANGES, min_length=1)
    """It begins with the first."""


class Flexible(Compressing):
    switches = True

    class Settings(RatioSettings, SwitchingSettings):
        pass

    @classmethod
    def plan(cls, context: PlanContext, settings: Any) -> Plan:
        chosen = {"ratio": settings.ratio}
        return cls.sensing_plan(context, settings, [settings.ratio], {}, chosen=chosen, least_warmup=SETTLING_STEPS)

    @classmethod
    def sensing_plan(
        cls,
        context: PlanContext,
        settings: SwitchingSettings,
        ratios: Sequence[float],
        details: dict[str, Any],
        **fields: Any,
    ) -> Plan:
        """The largest ratio comes first. Nothing in the plan depends on the network."""
        workers = workers_of(context.roles)
        lanes = (workers, workers, (workers[0], workers[-1]))
        details = {"ratios": list(ratios), "exchanges": list(settings.exchanges), **details}
        return cls.compressing_plan(context, settings, ratios[0], lanes=lanes, details=details, **fields)

    def __init__(self, plan: Plan, rank: int) -> None:
        super().__init__(plan, rank)
        self.ratios: list[float] = plan.details["ratios"]
        self.leading = rank == self.workers[0]
        self.sensor = Sensor(len(self.workers), plan.details["exchanges"])
        self._latest = Decision(exchange=EXCHANGES.index(self.sensor.exchanges[0]))
        self.decisions = {0: self._latest}
        self._found = Compressed(0.0)
        self._sensed = {0: self.sensor.sensed}
        self._began_s: float | None = None
        self._pinger = Pinger(self.sensor, self.buckets[0].backward_s, self.keep(0))

    def order(self, iteration: int) -> Order:
        decision = self.decisions[iteration]
        return Order(EXCHANGES[decision.exchange], self.ratios[decision.ratio], bool(decision.trial))

    def keep(self, ratio: int) -> int:
        return kept(self.values[0], self.ratios[ratio])

    def waits_for(self, iteration: int, bucket: int) -> tuple[str, ...]:
        quiet = self.decisions[iteration].quiet and self.rank in self.lanes[PINGS]
        return (timed_name(iteration + 1),) if quiet else ()

    def choose_ratio(self, iteration: int) -> tuple[Decision, Sequence[Action]]:
        """For this iteration, with anything to note about it."""
        return Decision(), ()

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        """After a forward pass the last exchange has been timed, and the pings can begin."""
        if phase == "backward":
            return
        self.decisions.pop(iteration - 2, None)
        decision = Decision()
        if self.leading:
            decision, notes = self.choose_ratio(iteration + 1)
            yield from notes
            same = decision.ratio == self._latest.ratio
            exchange = self.sensor.cheapest(
                self.keep(decision.ratio), EXCHANGES[self._latest.exchange] if same else None
            )
            decision = decision._replace(
                exchange=EXCHANGES.index(exchange),
                ping_words=self._pinger.ask(iteration + 1, quiet=bool(self._latest.quiet)),
                quiet=self._pinger.affords_quiet(),
            )
            self._latest, self._sensed[iteration + 1] = decision, self.sensor.sensed
        size, numbers = (Slice(0, 0, WORD_BYTES * len(decision)),), tuple(map(float, decision))
        # Orders must end in turn, so that both workers that ping begin their pings in the same order.
        name, after = f"{iteration + 1}/order", (f"{iteration}/order",) if iteration else ()
        yield Transfer(name, "tree-broadcast", self.workers, ORDERS, size, after, NUMBERS, numbers)

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "backward" and iteration not in self.decisions:
            yield Hold(f"{iteration}/wait", (0,), (f"{iteration}/order",))

    def on_compressed(self, asked: Compress, found: Compressed) -> Iterator[Action]:
        self._found = found
        return super().on_compressed(asked, found)

    def on_exchanged(self, iteration: int, found: Compressed) -> Iterator[Action]:
        """On the first rank, with the gain of what it really sent."""
        (exchange, ratio, trial), sensed = self.order(iteration), self._sensed.pop(iteration)
        yield StepChoice(
            iteration=iteration, exchange=exchange, ratio=ratio, gain=found.gain, exploring=trial, **sensed
        )

    def hear(self, span: TransferSpan, numbers: tuple[float, ...]) -> None:
        iteration, self._pinger.now_s = int(span.name.partition("/")[0]), span.end_s
        if span.lane == ORDERS:
            self.decisions[iteration] = Decision(*map(round, numbers))
        elif self.leading and span.lane == PINGS:
            self._pinger.hear(iteration, span)
        elif self.leading:
            self._began_s = span.start_s if self._began_s is None else self._began_s
            if span.name == f"{iteration}/0":
                keep = self.keep(self.decisions[iteration].ratio)
                self.sensor.exchanged(self.order(iteration).exchange, keep, span.end_s - self._began_s)
                self._began_s = None

    def on_transfer_done(self, transfer: Transfer) -> Iterator[Action]:
        yield from super().on_transfer_done(transfer)
        if transfer.buffer == VALUES and transfer.numbers:
            self._found = self._found._replace(gain=transfer.numbers[0])
        if self.leading and transfer.name.endswith("/0"):
            yield from self.on_exchanged(int(transfer.name.partition("/")[0]), self._found)
        if transfer.lane == ORDERS and self.rank in self.lanes[PINGS]:
            words = Decision(*map(round, transfer.numbers)).ping_words
            yield from pings(int(transfer.name.partition("/")[0]), self.lanes[PINGS], words)
