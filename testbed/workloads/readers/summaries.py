"""Keeps a table's rows from counting twice where one adds up others: a total, a mean, or a parent module.

Where the names show a tree, each parent keeps only what is its own. Where only the numbers give a sum away, the
table is refused, or gets a warning if the sum may be chance.
"""

import math
import operator
import re
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from testbed.core.errors import InputError
from testbed.core.text import quote
from testbed.workloads.readers.base import Row

_NOTE = r"(?: ?\(.*\))? ?:?"
TOTAL = re.compile(
    r"(?:(?:grand |sub ?-?)?total[es]?|sum|summe|gesamt(?:summe|ergebnis)?|ergebnis|somme|suma|somma|soma"
    rf"|totaal|итого|合计|合計){_NOTE}|",
    re.IGNORECASE,
)
_AVERAGE = re.compile(rf"(?:average|avg|mean){_NOTE}", re.IGNORECASE)
_NUMBERED = re.compile(r"[0-9]+: ")
"""`testbed profile` names its layers so. Such a row is never taken for a summary."""
_TORCHINFO_DEPTH = re.compile(r": ([0-9]+)(?:-[0-9]+)?$")
_BRANCHES = re.compile(r"(?:[\s│├└─|]|[`+]?--+)*")
_CONTAINER = re.compile(r"Sequential|Module(?:List|Dict)")
_BLOCK = re.compile(r"\w*(?:Block|Bottleneck|Encoder|Decoder|Attention|Embeddings|MLP|Model|Net)|model")
"""The names of classes that hold other modules."""
# With fewer, rows of 1, 2 and 3 MB would be taken for two layers and their total.
_MIN_ROWS_OF_UNNAMED_TOTAL = 3
ROUNDING = 0.01
"""A sum may be this far from its parts, where a tool printed three digits."""
# A module's time over that of its parts. It is measured apart from theirs, and includes the calls to them.
_LEAST_RATIO, _MOST_RATIO = 0.95, 1.25
_NOTHING = Row("", "", 0, 0.0, 0.0)


def without_summaries(rows: list[Row], indents: Sequence[int], source: str) -> list[Row]:
    """Take out of each parent what its children hold, and refuse a summary that only its numbers give away."""
    rows = _own_parts(rows, _parents(rows, indents), source)
    _refuse_named(rows)
    _refuse_whole(rows[0], rows[1:], "below")
    _refuse_whole(rows[-1], rows[:-1], "above")
    _check_runs(rows)
    return rows


def _parents(rows: list[Row], indents: Sequence[int]) -> dict[int, int]:
    """Map the position of each row to that of its parent, as far as the names tell."""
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
        # `named_modules` calls the model itself by the empty name.
        return names[inner].startswith((f"{names[outer]}.", f"{names[outer]}/")) or not (outer or names[0])

    # Hooks that write a row when a module ends put the parent after its children.
    before, after = _nest(range(len(rows)), holds), _nest(reversed(range(len(rows))), holds)
    return after if len(after) > len(before) else before


def _has_a_family(rows: list[Row], parents: dict[int, int]) -> bool:
    """Tell whether some row has several children that add up to it. Without one, a depth may be a stray space."""
    children = Counter(parents.values())
    return any(
        _is_near(rows[at].bytes, held.bytes) if rows[at].bytes else rows[at].ms >= _LEAST_RATIO * held.ms
        for at, held in _held(rows, parents).items()
        if children[at] > 1
    )


def _nest(order: Iterable[int], holds: Callable[[int, int], bool]) -> dict[int, int]:
    """Map each row to the nearest that holds it. Parents come before their children, in `order` and the result."""
    parents, open_rows = {}, list[int]()
    for position in order:
        while open_rows and not holds(open_rows[-1], position):
            open_rows.pop()
        if open_rows:
            parents[position] = open_rows[-1]
        open_rows.append(position)
    return parents


def _held(rows: list[Row], parents: dict[int, int]) -> dict[int, Row]:
    """Add up the rows inside each parent."""
    held: dict[int, Row] = {}
    for child, parent in reversed(parents.items()):
        # A container that is never called has no time, and torchinfo gives one no size.
        whole = _combine(max, rows[child], held.get(child, _NOTHING))
        held[parent] = _combine(operator.add, held.get(parent, _NOTHING), whole)
    return held


def _combine(how: Callable[[Any, Any], Any], a: Row, b: Row) -> Row:
    return Row(
        a.place, a.name, how(a.bytes, b.bytes), how(a.forward_ms, b.forward_ms), how(a.backward_ms, b.backward_ms)
    )


def _own_parts(rows: list[Row], parents: dict[int, int], source: str) -> list[Row]:
    """Some tools count a module's children in its row, and some do not. The table's parents together tell which."""
    held = _held(rows, parents)
    sized = [(rows[at].bytes, inner.bytes) for at, inner in held.items() if rows[at].bytes and inner.bytes]
    covering = sum(own >= (1 - ROUNDING) * inner for own, inner in sized)
    timed = [at for at, inner in held.items() if rows[at].ms and inner.ms]
    has_times = bool(timed) and sum(rows[at].ms for at in timed) >= 0.9 * sum(held[at].ms for at in timed)
    has_bytes = 2 * covering > len(sized) and any(_is_near(*pair) for pair in sized)
    if not has_bytes and all(rows[at].bytes for at in timed):
        if has_times and covering == len(sized) > 0:
            row = rows[timed[0]]
            _warn(f"{row.place}: {quote(row.name)} counts in full. If it includes its children, subtract them.")
        return rows
    if not (has_bytes or has_times):
        return rows
    own = list(rows)
    for at, inner in held.items():
        less = Row("", "", inner.bytes * has_bytes, inner.forward_ms * has_times, inner.backward_ms * has_times)
        own[at] = _combine(lambda a, b: max(0, a - b), rows[at]._replace(name=rows[at].name or "model"), less)
    name = quote(own[min(held)].name)
    _warn(f"{source}: rows that include other rows, such as {name}, count only for what is their own.")
    return own


def _refuse_named(rows: list[Row]) -> None:
    """Refuse a row that is called a total or a mean. The reader has already taken off a correct last total."""
    others = [row for row in rows if not TOTAL.fullmatch(row.name) and not _AVERAGE.fullmatch(row.name)]
    largest = max((row.bytes for row in others), default=0)
    for position, row in enumerate(rows):
        if not row.name:
            raise InputError(f"{row.place}: the layer has no name. Name it, or delete the row if it is a sum.")
        # A model may well have a layer called `sum` or `mean`, so with those names the numbers decide.
        is_total = TOTAL.fullmatch(row.name) and (row.name != "sum" or row.bytes > largest > 0)
        is_average = position in (0, len(rows) - 1) and _AVERAGE.fullmatch(row.name) and _is_average(row, others)
        if row.bytes and (is_total or is_average):
            raise InputError(
                f"{row.place}: {quote(row.name)} looks like a summary, but is not a last row that adds up "
                "the bytes above it. Delete the row, or rename it if it is a layer."
            )


def _is_average(row: Row, others: list[Row]) -> bool:
    if not others or not _is_near(row.bytes, fmean(each.bytes for each in others)):
        return False
    return math.isclose(row.ms, fmean(each.ms for each in others), rel_tol=0.1)


def _refuse_whole(row: Row, others: list[Row], where: str) -> None:
    """Refuse a first or last row that stands for the whole model."""
    if len(others) < _MIN_ROWS_OF_UNNAMED_TOTAL or not row.bytes or _NUMBERED.match(row.name):
        return
    size, ms = sum(each.bytes for each in others), sum(each.ms for each in others)
    is_exact = row.bytes == size and (row.ms >= _LEAST_RATIO * ms or not row.ms)
    if is_exact or (_is_near(row.bytes, size) and _LEAST_RATIO * ms <= row.ms <= _MOST_RATIO * ms):
        raise _is_a_sum(row, f"the rows {where} it")


def _check_runs(rows: list[Row]) -> None:
    """Refuse a row that equals the rows right after it. Equal layers can do that by chance, so some only warn."""
    sizes = list(accumulate(row.bytes for row in rows))
    times = list(accumulate(row.ms for row in rows))
    layers = list(accumulate(int(row.bytes > 0) for row in rows))
    doubt = None
    for at, row in enumerate(rows):
        # Rows without bytes at the end of the run may or may not belong to it.
        ends = range(bisect_left(sizes, sizes[at] + row.bytes), bisect_right(sizes, sizes[at] + row.bytes))
        if not ends or not row.bytes or _NUMBERED.match(row.name):
            continue
        least, most, parts = times[ends[0]] - times[at], times[ends[-1]] - times[at], layers[ends[0]] - layers[at]
        is_timed = _LEAST_RATIO * least <= row.ms <= _MOST_RATIO * most
        what = f"the {parts} layers below it" if parts > 1 else "the layer below it"
        if _CONTAINER.search(row.name) and not _CONTAINER.search(rows[at + 1].name) and (is_timed or not row.ms):
            raise _is_a_sum(row, what)
        if parts > 1 and is_timed:
            is_telling = parts > 2 or _is_near(row.ms, least) or _is_near(row.ms, most)
            run = rows[at + 1 : min(ends[0], at + 100) + 1]
            if _BLOCK.fullmatch(row.name) or (is_telling and not _is_proportional(run)):
                raise _is_a_sum(row, what)
            doubt = doubt or f"{row.place}: {quote(row.name)} equals the sum of {what}"
    if doubt:
        _warn(f"{doubt}, and counts as a layer. Delete it, and any like it, if it is a module that holds them.")


def _is_proportional(rows: list[Row]) -> bool:
    """Times that were estimated from the sizes add up whenever the sizes do, and so are no further evidence."""
    speeds = [row.ms / row.bytes for row in rows if row.bytes]
    return max(speeds, default=0) <= _MOST_RATIO * min(speeds, default=0)


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=ROUNDING)


def _is_a_sum(row: Row, what: str) -> InputError:
    return InputError(
        f"{row.place}: {quote(row.name)} is the sum of {what}, which would count twice. Delete each row that is a "
        f"total or a module that holds others. If it is a layer, number its name, as in {quote('1: ' + row.name)}."
    )


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)
