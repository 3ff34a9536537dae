"""The interface of every backend, and the client through which the emulating ones talk to their server.

The client lives in the caller's own process, which never imports torch or Mininet.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from testbed.backends.channel import Message
from testbed.backends.machine import DCTCP, FOR_ECN, MARKING
from testbed.queues import queue_of
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.scenario import Clock, Scenario

OnPackets = Callable[[Message], None]
"""A function that receives the pieces of a capture."""


class Backend(ABC):
    """A backend runs trials on the network of one scenario."""

    clock: Clock = "real"
    kernel: str
    """The release of the kernel that carries the packets."""
    width: int = 1
    """The number of threads that may call `run` at once."""

    @abstractmethod
    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        """Run the trial on new ranks, connections and queues. Raises RunError if that fails."""


class Client(ABC):
    """The requests to an emulation server. A subclass carries the messages there and back."""

    def probe(self) -> dict[str, str | None]:
        """Try each feature of the server's kernel, and return what went wrong with it, or None."""
        self.send("probe")
        return dict(self.receive()["failures"])

    def build(self, scenario: Scenario) -> None:
        """Build the scenario's network. It is refused if a policy needs what the server's kernel lacks."""
        self.send("build", **network_of(scenario))
        self.receive()

    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        self.send("run", trial=trial.model_dump(mode="json"))
        while (answer := self.receive())["kind"] != "report":
            if answer["kind"] == "packets":
                on_packets(answer)
        return TrialReport.model_validate(answer["report"])

    @abstractmethod
    def send(self, kind: str, **fields: object) -> None: ...

    @abstractmethod
    def receive(self) -> Message:
        """Return the server's next message. Raises an error if the message is one, or if the server has gone."""


def network_of(scenario: Scenario) -> Message:
    """Return all that the server needs to build a scenario's network."""
    for_ecn = {MARKING: scenario.topology.marks, DCTCP: scenario.tcp.congestion_control == "dctcp"}
    return {
        "topology": scenario.topology.model_dump(mode="json"),
        "jobs": len(scenario.jobs) + len(scenario.background),
        # The optional kernel features that it needs, each with what to say if it is missing.
        "needs": {
            queue.needs: f"{policy.name} needs it. The nearest policy that runs here is {queue.nearest}."
            for policy in scenario.policies
            if (queue := queue_of(policy.queue)).needs
        }
        | {feature: f"{FOR_ECN[feature]} The virtual clock has it." for feature in FOR_ECN if for_ecn[feature]},
    }
