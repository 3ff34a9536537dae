"""Numbers and names as a report writes them.

What the terminal and the report say about the clock that a measurement ran on.
"""

import re
from collections.abc import Sequence

from testbed.analysis.sentences import describe_tcp
from testbed.report.page import Cell, Untrusted
from testbed.schema.result import Interval, Measurement
from testbed.schema.scenario import Clock, Tcp

NONE = "–"


def ms(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:.4g}"


def percent(share: float | None) -> str:
    return NONE if share is None else f"{share:z.0%}".replace("-", "−")


def error(share: float) -> str:
    return f"{share:+z.1%}".replace("-", "−")


def interval(times: Interval | None) -> str:
    if times is None or times.low is None or times.high is None:
        return NONE
    return f"{ms(times.low)} to {ms(times.high)}"


def share_interval(low: float | None, high: float | None) -> str:
    return NONE if low is None or high is None else f"{percent(low)} to {percent(high)}"


def figure(text: str, trusted: bool | None) -> Cell:
    """Every measured figure in a table goes through here."""
    return text if trusted or text == NONE else Untrusted(text)


def tcp(settings: Tcp, stored: Measurement) -> str:
    """What was in force depends on the kernel that carried the packets."""
    return describe_tcp(settings, stored.kernel)


def knows(knowledge: Sequence[str]) -> str:
    return ", ".join(knowledge) or "nothing"


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]


REMEDY: dict[Clock, str] = {
    "real": "Use the virtual clock or an idle machine, and leave --slow and --thin automatic or raise --slow.",
    "virtual": "Leave --slow and --thin automatic, or raise --slow and lower --thin.",
}
"""For untrusted runs."""


def clock_of(stored: Measurement) -> str:
    return f"the {stored.clock} clock, in Linux {stored.kernel}"
