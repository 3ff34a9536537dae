"""Rows that add up other rows, and so must not count again: totals, averages and modules that hold others."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.workloads.readers.rows import Row, quote

_NOTE = r"(?: ?\(.*\))? ?:?"
TOTAL = re.compile(
    r"(?:(?:grand |sub ?-?)?total[es]?|sum|summe|gesamt(?:summe|ergebnis)?|ergebnis|somme|suma|somma|soma"
    rf"|totaal|итого|合计|合計){_NOTE}|",
    re.IGNORECASE,
)
_AVERAGE = re.compile(rf"(?:average|avg|mean){_NOTE}", re.IGNORECASE)
_NUMBERED = re.compile(r"[0-9]+: ")
"""How `testbed profile` names its layers. Such a row is never taken for a summary."""
_TORCHINFO_DEPTH = re.compile(r": ([0-9]+)(?:-[0-9]+)?$")
_BRANCHES = re.compile(r"(?:[\s│├└─|]|[`+]?--+)*")
_CONTAINER = re.compile(r"Sequential|Module(?:List|Dict)")
_BLOCK = re.compile(r"\w*(?:Block|Bottleneck|Encoder|Decoder|Attention|Embeddings|MLP|Model|Net)|model")
"""The names of classes that hold other modules."""
# With fewer, rows of 1, 2 and 3 MB would be taken for two layers and their total.
_MIN_ROWS_OF_UNNAMED_TOTAL = 3
ROUNDING = 0.01
"""How far a sum may be from its parts, where a tool printed three digits."""
_TIME_RATIOS = (0.95, 1.25)
"""A module's time over that of its parts. It is measured apart from theirs, and includes the calls to them."""


class _Sum(NamedTuple):
    bytes: int = 0
    forward_ms: float = 0.0
    backward_ms: float = 0.0

    def plus(self, other: "Row | _Sum", times: int = 1) -> "_Sum":
        return _Sum(
            self.bytes + times * other.bytes,
            self.forward_ms + times * other.forward_ms,
            self.backward_ms + times * other.backward_ms,
        )


def without_summaries(rows: list[Row], indents: Sequence[int], source: str) -> list[Row]:
    """Take out of each parent what its children hold, and refuse a summary that only its numbers give away."""
    rows = _own_parts(rows, _parents(rows, indents), source)
    _refuse_named(rows)
    _refuse_whole(rows[0], rows[1:], "below")
    _refuse_whole(rows[-1], rows[:-1], "above")
    _check_runs(rows)
    return rows


def _sum(rows: Iterable[Row]) -> _Sum:
    total = _Sum()
    for row in rows:
        total = total.plus(row)
    return total


def _ms(row: Row | _Sum) -> float:
    return row.forward_ms + row.backward_ms


def _parents(rows: list[Row], indents: Sequence[int]) -> dict[int, int]:
    """The position of each row's parent, as far as the names tell."""
    names = [row.name for row in rows]
    if all(map(_NUMBERED.match, names)):
        return {}
    depths = [int(match[1][:9]) if (match := _TORCHINFO_DEPTH.search(name)) else 0 for name in names]
    if not any(depths):
        drawn = (match.end() if (match := _BRANCHES.match(name)) else 0 for name in names)
        depths = [indent + width for indent, width in zip(indents, drawn, strict=True)]
    found = _nest(range(len(rows)), lambda outer, inner: depths[outer] < depths[inner])
    if found and (any("─" in name for name in names) or _has_a_family(rows, found)):
        return found

    def holds(outer: int, inner: int) -> bool:
        """`named_modules` calls the model itself by the empty name."""
        return names[inner].startswith((f"{names[outer]}.", f"{names[outer]}/")) or not (outer or names[0])

    # Hooks that write a row when a module ends put the parent after its children.
    before, after = _nest(range(len(rows)), holds), _nest(reversed(range(len(rows))), holds)
    return after if len(after) > len(before) else before


def _has_a_family(rows: list[Row], parents: dict[int, int]) -> bool:
    """Whether some row has several children that add up to it. Without one, a depth may be a stray space."""
    children = defaultdict[int, list[Row]](list)
    for child, parent in parents.items():
        children[parent].append(rows[child])
    return any(
        math.isclose(rows[at].bytes, _sum(its).bytes, rel_tol=ROUNDING)
        if rows[at].bytes
        else _ms(rows[at]) >= _TIME_RATIOS[0] * _ms(_sum(its))
        for at, its in children.items()
        if len(its) > 1
    )


def _nest(order: Iterable[int], holds: Callable[[int, int], bool]) -> dict[int, int]:
    """Each parent comes before its children, in `order` and in the result."""
    parents, open_rows = {}, list[int]()
    for position in order:
        while open_rows and not holds(open_rows[-1], position):
            open_rows.pop()
        if open_rows:
            parents[position] = open_rows[-1]
        open_rows.append(position)
    return parents


def _own_parts(rows: list[Row], parents: dict[int, int], source: str) -> list[Row]:
    """Some tools count a module's children in its row, and some do not. The table's parents together tell which."""
    inner: dict[int, _Sum] = {}
    for child, parent in reversed(parents.items()):
        # A container that is never called has no time, and torchinfo gives one no size.
        row, held = rows[child], inner.get(child, _Sum())
        whole = _Sum(
            max(row.bytes, held.bytes), max(row.forward_ms, held.forward_ms), max(row.backward_ms, held.backward_ms)
        )
        inner[parent] = inner.get(parent, _Sum()).plus(whole)
    sized = [(rows[at].bytes, held.bytes) for at, held in inner.items() if rows[at].bytes and held.bytes]
    covering = sum(own >= (1 - ROUNDING) * held for own, held in sized)
    timed = [at for at, held in inner.items() if _ms(rows[at]) and _ms(held)]
    has_times = bool(timed) and sum(_ms(rows[at]) for at in timed) >= 0.9 * sum(_ms(inner[at]) for at in timed)
    has_bytes = 2 * covering > len(sized) and any(math.isclose(*pair, rel_tol=ROUNDING) for pair in sized)
    if not has_bytes and all(rows[at].bytes for at in timed):
        if has_times and covering == len(sized) > 0:
            row = rows[timed[0]]
            _warn(f"{row.place}: {quote(row.name)} counts in full. If it includes its children, subtract them.")
        has_times = False
    own = list(rows)
    if has_bytes or has_times:
        for at, held in inner.items():
            less = _Sum(held.bytes * has_bytes, held.forward_ms * has_times, held.backward_ms * has_times)
            size, forward_ms, backward_ms = _sum([rows[at]]).plus(less, -1)
            own[at] = Row(
                rows[at].place, rows[at].name or "model", max(size, 0), max(forward_ms, 0), max(backward_ms, 0)
            )
        _warn(
            f"{source}: rows that include other rows, such as {quote(own[min(inner)].name)}, count only for what "
            "is their own."
        )
    return own


def _refuse_named(rows: list[Row]) -> None:
    others = [row for row in rows if not TOTAL.fullmatch(row.name) and not _AVERAGE.fullmatch(row.name)]
    sizes = [row.bytes for row in others] or [0]
    for position, row in enumerate(rows):
        if not row.name:
            raise InputError(f"{row.place}: the layer has no name. Name it, or delete the row if it is a sum.")
        # A model may well have a layer called `sum` or `mean`, so with those names the numbers decide.
        is_total = TOTAL.fullmatch(row.name) and (row.name != "sum" or row.bytes > max(sizes) > 0)
        at_an_end = position in (0, len(rows) - 1)
        is_average = at_an_end and _AVERAGE.fullmatch(row.name) and _is_average(row, others)
        if row.bytes and (is_total or is_average):
            raise InputError(
                f"{row.place}: {quote(row.name)} looks like a summary, but is not a last row that adds up "
                "the bytes above it. Delete the row, or rename it if it is a layer."
            )


def _is_average(row: Row, others: list[Row]) -> bool:
    if not others or not math.isclose(row.bytes, fmean(each.bytes for each in others), rel_tol=ROUNDING):
        return False
    return math.isclose(_ms(row), fmean(map(_ms, others)), rel_tol=0.1)


def _refuse_whole(row: Row, others: list[Row], where: str) -> None:
    """A first or last row for the whole model."""
    held = _sum(others)
    if len(others) < _MIN_ROWS_OF_UNNAMED_TOTAL or not row.bytes or _NUMBERED.match(row.name):
        return
    least, most = (ratio * _ms(held) for ratio in _TIME_RATIOS)
    exact = row.bytes == held.bytes and (_ms(row) >= least or not _ms(row))
    if exact or (math.isclose(row.bytes, held.bytes, rel_tol=ROUNDING) and least <= _ms(row) <= most):
        raise _is_a_sum(row, f"the rows {where} it")


def _check_runs(rows: list[Row]) -> None:
    """Find a row that equals the rows right after it. Equal layers can do that by chance, so some only warn."""
    kept: list[Row] = []
    # Of the table's last so many rows: their sum, and how many have bytes. The dictionaries find it by its bytes.
    sums, counts = [_Sum()], [0]
    first_with, last_with = {0: 0}, {0: 0}
    doubtful = None
    for row in reversed(rows):
        beyond = sums[-1].bytes - row.bytes
        if row.bytes and beyond in last_with and not _NUMBERED.match(row.name):
            # Rows without bytes at the end of the run may or may not belong to it.
            least, most = (sums[-1].plus(sums[ends[beyond]], -1) for ends in (last_with, first_with))
            parts = counts[-1] - counts[last_with[beyond]]
            is_timed = _TIME_RATIOS[0] * _ms(least) <= _ms(row) <= _TIME_RATIOS[1] * _ms(most)
            what = f"the {parts} layers below it" if parts > 1 else "the layer below it"
            if _CONTAINER.search(row.name) and not _CONTAINER.search(kept[-1].name) and (is_timed or not _ms(row)):
                raise _is_a_sum(row, what)
            if parts > 1 and is_timed:
                exact = any(math.isclose(_ms(row), _ms(each), rel_tol=ROUNDING) for each in (least, most))
                run = kept[max(last_with[beyond], len(kept) - 100) :]
                if _BLOCK.fullmatch(row.name) or ((exact or parts > 2) and not _is_proportional(run)):
                    raise _is_a_sum(row, what)
                doubtful = f"{row.place}: {quote(row.name)} equals the sum of {what}"
        kept.append(row)
        sums.append(sums[-1].plus(row))
        counts.append(counts[-1] + bool(row.bytes))
        first_with.setdefault(sums[-1].bytes, len(kept))
        last_with[sums[-1].bytes] = len(kept)
    if doubtful:
        _warn(f"{doubtful}, and counts as a layer. Delete it, and any like it, if it is a module that holds them.")


def _is_proportional(rows: list[Row]) -> bool:
    """Times that were estimated from the sizes add up whenever the sizes do, and so are no further evidence."""
    speeds = [_ms(row) / row.bytes for row in rows if row.bytes]
    return max(speeds, default=0) <= _TIME_RATIOS[1] * min(speeds, default=0)


def _is_a_sum(row: Row, what: str) -> InputError:
    return InputError(
        f"{row.place}: {quote(row.name)} is the sum of {what}, which would count twice. Delete each row that is a "
        f"total or a module that holds others. If it is a layer, number its name, as in {quote('1: ' + row.name)}."
    )


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)
