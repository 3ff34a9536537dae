"""Note the time at which a device gets to a point. A GPU gets there later than the thread that feeds it."""

import time
from typing import Any

import torch

Stamp = Any


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuda: Any = torch.cuda if device.type == "cuda" else None

    def stamp(self) -> Stamp:
        """It does not wait for the device."""
        if not self._cuda:
            return time.perf_counter()
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def between_s(self, earlier: Stamp, later: Stamp) -> float:
        if not self._cuda:
            return float(later - earlier)
        earlier.synchronize()
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1000

    def catch_up(self) -> None:
        """Wait until the device has done what it was given."""
        if self._cuda:
            self._cuda.current_stream(self._device).synchronize()
