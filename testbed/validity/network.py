"""Checks on the network: whether the ports, the links and TCP carried the traffic as the scenario asked."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator

from testbed.runtime.trial import PortReport
from testbed.validity.check import Check, FaultCheck, Remedy
from testbed.validity.evidence import AnyRun, EmulatedRun, TrialRun


class MissingBytes(Check[TrialRun]):
    id, title = "bytes_low", "Bytes counted, of the payload"
    limit, at_least, remedy = 0.99, True, Remedy.NONE

    def measure(self, run: TrialRun) -> float | None:
        return run.counted.low if run.counted else None

    def doubts(self, run: TrialRun, value: float) -> Iterable[str]:
        question = ": does the route to the other hosts leave by it?" if run.report.on_real_hosts else ""
        return [f"a port counted only {value:.0%} of the expected bytes{question}"]


class ExtraBytes(Check[TrialRun]):
    id, title = "bytes_high", "Bytes counted, of payload and messages"
    limit, remedy = 1.05, Remedy.EASE
    doubt = "a port counted {value:.0%} of the expected bytes, so it had other traffic or sent much again"

    def measure(self, run: TrialRun) -> float | None:
        return run.counted.high if run.counted else None

    def applies(self, run: TrialRun) -> bool:
        """TCP sends bytes again after a drop, and when a flow that changes class overtakes its own packets."""
        return not (run.expects_drops or run.queue.period_s or run.queue.thresholds_bytes)


class Unranked(Check[TrialRun]):
    id, title = "unranked", "Data outside the flow classes"
    limit, remedy = 0.1, Remedy.EASE
    doubt = "{value:.0%} of a port's data bypassed its flow classes"

    def measure(self, run: TrialRun) -> float | None:
        return run.counted.unranked if run.counted else None


class Drops(Check[AnyRun]):
    id, title, unit = "drops", "Packets dropped", "count"
    limit, remedy = 0, Remedy.EASE
    doubt = "the queues dropped {value} packets"

    def measure(self, run: AnyRun) -> float | None:
        return sum(port.final.drops for port in run.report.ports.values()) if run.report.ports else None

    def applies(self, run: AnyRun) -> bool:
        return not run.expects_drops


class _PortCheck(FaultCheck[AnyRun]):
    """A check of every port that has a queue of the testbed's. Ports with the same fault share one doubt."""

    @abstractmethod
    def fault(self, run: AnyRun, position: int, port: PortReport) -> str | None:
        """What is wrong with the port at this position in the topology."""

    def faults(self, run: AnyRun) -> Iterator[str]:
        names_with: defaultdict[str, list[str]] = defaultdict(list)
        for position, port in enumerate(run.scenario.topology.ports):
            if run.shaped(port.name) and (fault := self.fault(run, position, run.report.ports[port.name])):
                names_with[fault].append(port.name)
        for fault, names in names_with.items():
            yield f"{fault} at {', '.join(names[:4])}{' and more' if len(names) > 4 else ''}"

    def applies(self, run: AnyRun) -> bool:
        return bool(run.report.ports)


class WatcherFailed(_PortCheck):
    id, title = "watcher_failed", "Failures of a flow watcher"

    def fault(self, run: AnyRun, position: int, port: PortReport) -> str | None:
        return f"the flow watcher failed ({port.watcher_failure})" if port.watcher_failure else None


class OtherQueue(_PortCheck):
    id, title = "other_queue", "Queues that read back differently"

    def fault(self, run: AnyRun, position: int, port: PortReport) -> str | None:
        return None if port.as_asked else "the queue that was read back is not the one that was set"


class AboveRate(_PortCheck):
    id, title = "above_rate", "Traffic above a link's rate"

    def fault(self, run: AnyRun, position: int, port: PortReport) -> str | None:
        fastest_bps = max(phase.ports[position].link.rate_bps for _, phase in run.scenario.topology.phases)
        at_rate_bytes, tree = run.trial.scaling.rate_bps(fastest_bps) / 8 * run.report.timed_s, port.final
        allowed_bytes = 1.02 * at_rate_bytes + tree.burst_bytes + 2 * tree.quantum_bytes
        too_fast = tree.sent_bytes - port.settled.sent_bytes > allowed_bytes
        return "traffic left faster than the link's rate" if too_fast else None


class OutsideClasses(_PortCheck):
    id, title = "outside_classes", "Traffic outside every class"

    def fault(self, run: AnyRun, position: int, port: PortReport) -> str | None:
        tree = port.final
        outside = sum(leaf.sent_bytes for leaf in tree.leaves) < 0.999 * tree.sent_bytes - 2 * tree.quantum_bytes
        return "traffic left outside every class" if outside else None


class LateChange(Check[AnyRun]):
    """It may take a quarter of an iteration. The fixed limit is for a command, whose iterations are unknown."""

    id, title, unit = "change_late_s", "Scheduled change late", "s"
    limit, remedy = 0.1, Remedy.EASE
    doubt = "a change of the links was {ms:.0f} ms late"

    def measure(self, run: AnyRun) -> float | None:
        return run.report.changes_late_s if run.scenario.topology.schedule else None

    def limit_for(self, run: AnyRun) -> float:
        return self.limit if run.real_iteration_s is None else 0.25 * run.real_iteration_s


class WireFailed(FaultCheck[AnyRun]):
    id, title = "wire_failed", "Failures of netem or the relay"

    def faults(self, run: AnyRun) -> Iterator[str]:
        if (wire := run.report.wire) and wire.failure:
            yield f"the {wire.method} failed: {wire.failure}"

    def applies(self, run: AnyRun) -> bool:
        return run.report.wire is not None


class WireOverflowed(Check[AnyRun]):
    id, title, unit = "wire_overflowed", "Packets lost by accident", "count"
    limit, remedy = 0, Remedy.EASE
    doubt = "the {run.report.wire.method} lost {value} packets that it should have carried"

    def measure(self, run: AnyRun) -> float | None:
        return run.report.wire.overflowed if run.report.wire else None


class RelayStalled(Check[AnyRun]):
    """It may stall for 5% of an iteration, or 20 ms. The fixed limit is for a command, as if one took a second."""

    id, title, unit = "relay_stall_s", "Relay's longest stall", "s"
    limit, remedy = 0.05, Remedy.EASE
    doubt = "the relay stalled for {ms:.0f} ms"

    def measure(self, run: AnyRun) -> float | None:
        return run.relay.late_max_s if run.relay else None

    def limit_for(self, run: AnyRun) -> float:
        return self.limit if run.real_iteration_s is None else max(0.05 * run.real_iteration_s, 0.02)


class RelayLate(Check[AnyRun]):
    """It may be late by 5% of the links' delay, and by the fixed limit however short that is."""

    id, title, unit = "relay_late_s", "Relay late on average", "s"
    limit, remedy = 0.001, Remedy.EASE
    doubt = "the relay was late by {ms:.1f} ms on average"

    def measure(self, run: AnyRun) -> float | None:
        return run.relay.late_mean_s if run.relay else None

    def limit_for(self, run: AnyRun) -> float:
        return max(0.05 * run.real_delay_s, self.limit)


class OtherCongestionControl(FaultCheck[TrialRun]):
    id, title = "other_congestion_control", "Other congestion controls"

    def faults(self, run: TrialRun) -> Iterator[str]:
        used, asked = (
            {name for rank in run.ranks for name in rank.congestion_controls},
            run.trial.tcp.congestion_control,
        )
        if used != {asked}:
            yield f"the connections used {sorted(used)}, not {asked}"


class CaptureCost(Check[AnyRun]):
    id, title = "capture_change", "Time with capture, against without"
    limit, remedy = 0.03, Remedy.EASE
    doubt = "{run.timed_name} with capture differed by {value:+.1%} from the same run without"

    def measure(self, run: AnyRun) -> float | None:
        return run.report.capture.time_change if run.report.capture else None

    def remedy_for(self, run: AnyRun) -> Remedy:
        """Where iterations differ by design, no scaling makes two runs agree."""
        return self.remedy if run.scenario.steady else Remedy.NONE


class WrongScaling(FaultCheck[EmulatedRun]):
    id, title = "wrong_scaling", "Scalings that change the physics"

    def faults(self, run: EmulatedRun) -> Iterator[str]:
        if run.load.why_not_thin and run.trial.scaling.thin > 1:
            yield f"thinning changes the physics of {run.load.why_not_thin}: use --thin 1"
        if run.scenario.cannot_be_slowed and run.trial.scaling.slow != 1:
            yield (
                f"{run.trial.tcp.congestion_control} recovers from drops by a clock that --slow does not stretch: "
                "use reno, or rates that run with --slow 1"
            )
