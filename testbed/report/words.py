"""Numbers and names as a page writes them."""

import re
from collections.abc import Callable, Sequence

from testbed.core.units import format_rate
from testbed.schema.result import Interval

NONE = "–"
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def ms(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:.4g}"


def factor(value: float | None) -> str:
    return f"{value:.2f}×" if value else NONE


def rate(bps: float, digits: int = 3) -> str:
    """A measured or derived rate, rounded to so many significant digits."""
    return format_rate(float(f"{bps:.{digits}g}"))


def percent(share: float | None) -> str:
    return NONE if share is None else f"{share:z.0%}".replace("-", "−")


def error(share: float) -> str:
    return f"{share:+z.1%}".replace("-", "−")


def interval(times: Interval | None) -> str:
    if times is None or times.low is None or times.high is None:
        return NONE
    return f"{ms(times.low)} to {ms(times.high)}"


def span(values: Sequence[float], write: Callable[[float], str]) -> str:
    """From the least to the most, or one figure if they read alike."""
    return " to ".join(dict.fromkeys((write(min(values)), write(max(values))))) if values else NONE


def knows(knowledge: Sequence[str]) -> str:
    return ", ".join(knowledge) or "nothing"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]


def printable(text: str) -> str:
    """The text, with escapes for what XML or UTF-8 cannot hold, or would command a terminal or reverse text."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
