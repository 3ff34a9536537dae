"""What the terminal and the report say about the clock that a measurement ran on."""

from testbed.results.format import Measurement
from testbed.spec.scenario import Clock

REMEDY: dict[Clock, str] = {
    "real": "Use the virtual clock or an idle machine, and leave --slow and --thin automatic or raise --slow.",
    "virtual": "Leave --slow and --thin automatic, or raise --slow and lower --thin.",
}
"""For untrusted runs."""


def clock_of(stored: Measurement) -> str:
    return f"the {stored.clock} clock, in Linux {stored.kernel}"
