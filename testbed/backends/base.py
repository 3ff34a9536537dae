"""The interface that every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from testbed.backends.channel import Message
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.scenario import Clock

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
