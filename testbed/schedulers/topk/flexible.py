"""Switch to the cheapest exchange as the network changes. The first rank senses and decides."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from pydantic import Field

from testbed.core.actions import NUMBERS, VALUES, Action, Compress, Compressed, Hold, Slice, Transfer
from testbed.core.program import Phase
from testbed.core.timeline import StepChoice, TransferSpan
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.topk.base import Compressing, Order, RatioSettings, TopkPlan, TopkSettings
from testbed.schedulers.topk.exchanges import EXCHANGES, WORD_BYTES, Exchange, kept
from testbed.schedulers.topk.sensing import PINGS, Pinger, Sensor, pings, timed_name

ORDERS = 1
"""The lane of the decisions. Lane 0 carries the gradients, and PINGS is the third."""
SETTLING_STEPS = 20

NOTHING, SAVE, RESTORE = range(3)


class Decision(NamedTuple):
    """What the first rank broadcasts during one step for the next, so that none waits and all switch at once."""

    exchange: int = 0
    """A position in EXCHANGES."""
    ratio: int = 0
    """A position in the plan's ratios."""
    trial: int = 0
    then: int = NOTHING
    """Whether to SAVE a checkpoint after the step, or to RESTORE it."""
    ping_words: int = 0
    """If above 0, the first and the last worker ping each other now, and if above 1 also with this many words."""
    quiet: int = 0
    """In its step those two keep their gradients back until they have timed a round trip."""


class SwitchingSettings(TopkSettings):
    exchanges: tuple[Exchange, ...] = Field(default=EXCHANGES, min_length=1)
    """The exchanges to choose among. It begins with the first."""


class SwitchingPlan(TopkPlan):
    """The plan of a scheduler that senses the network as it runs. Nothing in the plan depends on the network."""

    @classmethod
    def sensing(
        cls,
        ratios: Sequence[float],
        scheduler: type[Scheduler],
        context: PlanContext,
        settings: SwitchingSettings,
        **fields: Any,
    ) -> Self:
        """As `keeping`, with the lanes for orders and for pings."""
        workers = context.workers
        lanes = (workers, workers, (workers[0], workers[-1]))
        return cls.keeping(
            ratios, scheduler, context, settings, lanes=lanes, exchanges=settings.exchanges, **fields
        )

    @property
    def data_lanes(self) -> int:
        """Only one lane carries data. The others sense and decide."""
        return 1


class Flexible(Compressing):
    """Keeps one ratio. Every rank follows the first one's decisions, and two of them also ping."""

    switches = True

    class Settings(RatioSettings, SwitchingSettings):
        pass

    @classmethod
    def plan(cls, context: PlanContext, settings: Any) -> Plan:
        chosen = {"ratio": settings.ratio}
        return SwitchingPlan.sensing(
            [settings.ratio], cls, context, settings, chosen=chosen, least_warmup=SETTLING_STEPS
        )

    def __init__(self, plan: SwitchingPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self.ratios = plan.ratios
        self.leading = rank == self.workers[0]
        self.sensor = Sensor(len(self.workers), plan.exchanges)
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
        """The ratio for this iteration, with anything to note about it in the timeline."""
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
        """A step's exchange has ended. Only the first rank hears this, with the gain of what it really sent."""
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
