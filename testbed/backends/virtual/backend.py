"""The virtual clock's backend, which lends each trial a guest from the pool."""

import math

from testbed.backends.base import Backend, OnPackets
from testbed.backends.emulation.client import network_of
from testbed.backends.trial import Trial, TrialReport
from testbed.backends.virtual.pool import POOL
from testbed.kernel.cache import Kernel
from testbed.spec.scenario import Scenario

_OWN_BYTES = 2**30
"""For the kernel, torch, the server and the sockets."""
_MARGIN = 1.25
_BURST_S = 20e-6
"""A guest's timers are never late. Its links may be fast, and then the usual burst would be a megabyte or more."""
_STEP_BYTES = 2**29
"""Sizes are rounded up to this, so that one guest serves many scenarios."""


class VirtualBackend(Backend):
    """Use it only while the pool is entered."""

    clock = "virtual"

    def __init__(self, kernel: Kernel, scenario: Scenario, members_bytes: float, most_at_once: int) -> None:
        """Its guests begin to boot now, with memory for members that need `members_bytes` together."""
        self.kernel = kernel.release
        self._built = kernel
        self._scenario = scenario
        self._network = network_of(scenario)
        self._memory_bytes = guest_bytes(members_bytes)
        self.width = min(most_at_once, POOL.room(self._memory_bytes))
        POOL.warm(kernel, self._memory_bytes, self.width)

    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        captured_bytes = trial.capture * trial.capture_limit_bytes
        memory_bytes = max(self._memory_bytes, guest_bytes(trial.memory_bytes + captured_bytes))
        with POOL.lease(self._built, memory_bytes, self._network) as guest:
            guest.build(self._scenario)
            return guest.run(trial.model_copy(update={"burst_s": _BURST_S}), on_packets)


def guest_bytes(members_bytes: float) -> int:
    """A guest takes from the machine only as much of this as it touches."""
    return _OWN_BYTES + max(1, math.ceil(_MARGIN * members_bytes / _STEP_BYTES)) * _STEP_BYTES
