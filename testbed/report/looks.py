"""How each policy is drawn. A look follows from the policy's name, so it is the same in every figure and result."""

import hashlib
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from testbed.core.text import listed
from testbed.schema.result import PolicyPrediction
from testbed.schema.sweep import PointPolicy

Style = dict[str, Any]
"""Keyword arguments for one of matplotlib's artists. A `label` among them puts the artist into the legend."""
AnyPolicy = PolicyPrediction | PointPolicy
Marker = str | tuple[int, int, int] | tuple[tuple[float, float], ...]

_RIM_PT, _ALL_RIMS_PT = 1.5, 4.2
"""How much wider a line is than one that hides it, and the most that this may add up to."""
_TIED, _OFTEN = 0.015, 0.6
"""Two curves are tied if they lie within this share of a panel's range, at this share of their points there."""
_BLIND, _HINTED, _KNOWING, _LOSSY = "Model-blind", "With hints", "Knowing the model", "Lossy"


class Look(NamedTuple):
    """How one policy is drawn. Its marker and its dashes also tell it apart in black and white."""

    colour: str
    marker: Marker
    dashes: tuple[float, ...] = ()
    kind: str = ""
    """What a caption says of the policy."""
    rim_pt: float = 0.0
    """How much wider it is drawn in one figure, so that it shows around the policies that tie with it."""

    @property
    def remark(self) -> str:
        """What must follow the policy's name even where a figure has no caption."""
        return " (lossy)" * (self.kind == _LOSSY)

    @property
    def line(self) -> Style:
        style = (0, self.dashes) if self.dashes and not self.rim_pt else "-"
        wide = {"linewidth": 1.1 + self.rim_pt, "zorder": 2.7 - self.rim_pt / 10, "solid_capstyle": "butt"}
        return {"color": self.colour, "linestyle": style, **wide}

    def point(self, *, filled: bool = True, scale: float = 1.0) -> Style:
        plain = isinstance(self.marker, str) and self.marker != "*"  # a white edge would swallow thin arms
        return {
            "marker": self.marker,
            "markersize": scale * ((5.5 if plain else 6.5) + 1.5 * self.rim_pt),
            "markerfacecolor": self.colour if filled else "white",
            "markeredgecolor": "white" if filled and plain else self.colour,
            "markeredgewidth": 0.3 if filled else 0.8,
            "linestyle": "",
            "zorder": 3.7 - self.rim_pt / 10,
        }


_USUAL = {
    "serial": Look("#8c959f", "X", (1, 1)),
    "overlap": Look("#4a525b", "v"),
    "ddp": Look("#1b1f24", "h", (2, 1)),
    "overlap-fair": Look("#a37a00", "P", (1, 2.5)),
    "lanes": Look("#7b5ea7", "d", (6, 1.5, 1, 1.5, 1, 1.5)),
    "net-fair": Look("#d55e00", "o", (4, 1.6)),
    "net-newest": Look("#00508f", "^", (1.2, 1.2)),
    "net-least-sent": Look("#b8508a", "D", (5, 1.2, 1, 1.2)),
    "net-marked": Look("#3a9bd0", "<", (8, 2)),
    "net-smallest": Look("#6b4226", ">", (2.5, 2.5)),
    "net-split": Look("#5c6b00", "*", (3, 1, 1, 1, 1, 1)),
    "app-priority": Look("#5fc4a0", "s"),
    "app-split": Look("#00795a", "p", (7, 1.2, 2.5, 1.2)),
    "app-shards": Look("#4f9a00", "8", (10, 1.5)),
}
"""The policies that most comparisons have. No other policy has one of their colours or markers."""


def _polygon(*corners: tuple[float, float]) -> Marker:
    return *corners, corners[0]


_COLOURS = (
    *("#12a5b8", "#e7298a", "#e6a800", "#7a1fa2", "#2ca02c", "#9e0142", "#5b7fff"),
    *("#b5794a", "#006d77", "#e31a1c", "#9aa800", "#b06fe0", "#d24fd6"),
)
_MARKERS: tuple[Marker, ...] = (
    _polygon((-1, -0.8), (1, 0.8), (1, -0.8), (-1, 0.8)),  # a bow tie
    _polygon((-1, -0.5), (1, -0.5), (1, 0.5), (-1, 0.5)),
    (4, 1, 0),
    _polygon((-0.8, -1), (0.8, 1), (-0.8, 1), (0.8, -1)),  # an hourglass
    _polygon((-1, -0.7), (1, -0.7), (0.4, 0.7), (-0.4, 0.7)),
    (6, 1, 0),
    _polygon((-0.5, -1), (0.5, -1), (0.5, 1), (-0.5, 1)),
    _polygon((0, 1), (-1, -1), (0, -0.3), (1, -1)),  # an arrow's head
    _polygon((-1, -0.7), (0.3, -0.7), (1, 0.7), (-0.3, 0.7)),
    _polygon((-1, 0.7), (1, 0.7), (0.4, -0.7), (-0.4, -0.7)),
    _polygon((0, -1), (-1, 1), (0, 0.3), (1, 1)),
    _polygon((-1, 0), (0, 0.55), (1, 0), (0, -0.55)),
)
_DASHES = ((6, 1.5), (2, 1.5), (4, 1, 1, 1), (9, 1.5, 2, 1.5), (3, 3), (1, 1, 1, 3), (7, 3))
_SHADES = ((0, 0.0), (0, 0.45), (255, 0.3))
"""Each colour as it is, darker and lighter: the level of grey that it is mixed with, and how much of that."""
_SHIPPED = """
    job-fair job-priority job-rotate job-weighted kernel-cake kernel-drr kernel-fq kernel-fq-codel kernel-prio
    kernel-sfq overlap-lanes striped split-lanes app-no-credit app-no-crossing app-no-partition app-no-priority
    app-priority-tuned bytescheduler-16mb us-byte deft deft-two-links wfbp mg-wfbp asc-wfbp fusion-optimal
    fused-newest topk-lanes topk-net-fair topk-net-newest topk-overlap topk-allgather topk-allgather-direct
    topk-star topk-star-tree topk-var topk-var-tree topk-flexible topk-adaptive
""".split()  # noqa: SIM905
"""These take the colours and the markers in turn, so those of one family differ in both, and no pair repeats."""


def _look(colour: int, marker: int, dashes: int) -> Look:
    """The look with these numbers, each of which wraps around."""
    shade, hue = divmod(colour, len(_COLOURS))
    grey, part = _SHADES[shade % len(_SHADES)]
    mixed = bytes(round(level + part * (grey - level)) for level in bytes.fromhex(_COLOURS[hue][1:]))
    return Look(f"#{mixed.hex()}", _MARKERS[marker % len(_MARKERS)], _DASHES[dashes % len(_DASHES)])


def looks_of(policies: Iterable[AnyPolicy]) -> dict[str, Look]:
    """Each policy's look. Give all the policies of a result, also those that a figure leaves out.

    A policy that is not listed here gets its look by a hash of its name. Only if another of these policies has
    its very colour does it move on to the next.
    """
    named = {policy.name: policy for policy in policies}
    known = _USUAL | {name: _look(at % len(_COLOURS), at, at) for at, name in enumerate(_SHIPPED)}
    looks = {name: known[name] for name in named if name in known}
    for name in sorted(named.keys() - known.keys()):
        colour, marker, dashes = struct.unpack_from("<3I", hashlib.sha256(name.encode(errors="replace")).digest())
        choices = [_look(colour + step, marker, dashes) for step in range(len(_COLOURS) * len(_SHADES))]
        colours, pairs = {look.colour for look in looks.values()}, {look[:2] for look in looks.values()}
        looks[name] = min(choices, key=lambda look: (look[:2] in pairs, look.colour in colours))
    return {name: looks[name]._replace(kind=_kind(policy)) for name, policy in named.items()}


def _kind(policy: AnyPolicy) -> str:
    if not policy.lossless:
        return _LOSSY
    if policy.role == "network":
        return _HINTED if policy.knows else _BLIND
    return _KNOWING if policy.knows else ""


def describe(looks: Mapping[str, Look]) -> str:
    """The end of a caption, which says what these policies know, and what a wider line or marker means."""
    kinds = (_BLIND, _HINTED, _KNOWING, _LOSSY)
    names = {kind: [name for name, look in looks.items() if look.kind == kind] for kind in kinds}
    text = "".join(f" {kind}: {listed(own)}." for kind, own in names.items() if own)
    return text + " Where policies tie, the one beneath is drawn wider." * (len(looks) > 1)


def nested(
    looks: Mapping[str, Look], panels: Iterable[Mapping[str, Sequence[float]]], least_range: float = 0.0
) -> dict[str, Look]:
    """The looks, each wider than those that would hide it in any panel. The rivals lie lowest.

    A panel has each policy's values at the same places, and NaN where one has none. `least_range` is how much its
    axis spans even if the values do not.
    """
    ties = {pair for curves in panels for pair in _ties(curves, least_range)}
    from_below = sorted(looks, key=lambda name: looks[name].kind != _KNOWING)
    depths: dict[str, int] = {}
    for name in reversed(from_below):
        depths[name] = max((1 + depth for above, depth in depths.items() if (name, above) in ties), default=0)
    rim_pt = min(_RIM_PT, _ALL_RIMS_PT / max([1, *depths.values()]))
    return {name: look._replace(rim_pt=rim_pt * depths[name]) for name, look in looks.items()}


def _ties(curves: Mapping[str, Sequence[float]], least_range: float) -> Iterator[tuple[str, str]]:
    values = [value for curve in curves.values() for value in curve if math.isfinite(value)] or [0.0]
    close = _TIED * max(max(values) - min(values), 0.02 * max(values), least_range)
    for one, other in itertools.permutations(curves, 2):
        gaps = [abs(a - b) for a, b in zip(curves[one], curves[other], strict=False) if math.isfinite(a - b)]
        if sum(gap <= close for gap in gaps) > _OFTEN * len(gaps):
            yield one, other
