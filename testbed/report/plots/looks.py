"""How each policy is drawn. Marker and dashes tell policies apart, so colour is never needed."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from matplotlib.lines import Line2D

from testbed.report.plots.sheet import ALARM
from testbed.schema.scenario import PolicyRole

CROSS: dict[str, Any] = {"marker": "x", "markersize": 6.5, "markeredgewidth": 1.2, "color": ALARM, "linestyle": ""}
"""Strikes out an untrusted point."""


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def role(self) -> PolicyRole: ...

    @property
    def knows(self) -> tuple[str, ...]: ...

    @property
    def lossless(self) -> bool: ...


class Look(NamedTuple):
    colour: str
    marker: str | tuple[int, int, int]
    dashes: tuple[float, ...] = ()
    broad: bool = False
    """Drawn wide and beneath the others, since the policies that tie with a rival lie on top of it."""
    remark: str = ""
    """Follows its name in a legend."""

    @property
    def line(self) -> dict[str, Any]:
        style = (0, self.dashes) if self.dashes else "-"
        width, order = (3.4, 2.0) if self.broad else (1.1, 2.5)
        return {"color": self.colour, "linestyle": style, "linewidth": width, "zorder": order}

    def point(self, *, filled: bool = True, scale: float = 1.0) -> dict[str, Any]:
        plain = isinstance(self.marker, str)  # a white edge would swallow a star's thin arms
        return {
            "marker": self.marker,
            "markersize": scale * (8.0 if self.broad else 6.2 if self.marker == "o" else 5.0),  # so that ties nest
            "markerfacecolor": self.colour if filled else "white",
            "markeredgecolor": "#2c6b57" if self.broad else "white" if filled and plain else self.colour,
            "markeredgewidth": 0.3 if filled else 0.8,
            "linestyle": "",
            "zorder": 3.0 if self.broad else 3.5,
        }


_LOOKS: dict[PolicyRole, list[Look]] = {
    "baseline": [Look("#4a525b", "v"), Look("#8c959f", "X", (1, 1))],
    "control": [Look("#a37a00", "P", (1, 2.5)), Look("#7b5ea7", "d", (6, 1.5, 1, 1.5, 1, 1.5))],
    "network": [
        Look("#d55e00", "o", (4, 1.6)),
        Look("#00508f", "^", (1.2, 1.2)),
        Look("#b8508a", "D", (5, 1.2, 1, 1.2)),
        Look("#3a9bd0", "<", (8, 2)),
        Look("#6b4226", ">", (2.5, 2.5)),
        Look("#5c6b00", "*", (3, 1, 1, 1, 1, 1)),
    ],
    "application": [
        Look("#9bd8c2", "s", broad=True),
        Look("#00795a", "p", (7, 1.2, 2.5, 1.2)),
        Look("#1b1f24", "h", (2, 1)),
        Look("#4f9a00", "8", (10, 1.5)),
    ],
}


def looks_of(policies: Iterable[Named]) -> dict[str, Look]:
    """By role and then by order, so that the default policies look alike in all reports."""
    unused = {role: list(looks) for role, looks in _LOOKS.items()}
    chosen: dict[str, Look] = {}
    crowded = []
    named = {policy.name: policy for policy in policies}
    for name, policy in sorted(named.items(), key=lambda item: item[0] == "serial"):  # which is seldom drawn
        if unused[policy.role]:
            chosen[name] = unused[policy.role].pop(0)
        else:
            crowded.append(name)
    spare = [look for looks in unused.values() for look in looks]
    for number, name in enumerate(crowded):
        star = Look(f"C{number % 10}", (3 + number - len(spare), 1, 45), (1 + number, 2))
        chosen[name] = spare[number] if number < len(spare) else star
    return {name: chosen[name]._replace(remark=_remark(policy)) for name, policy in named.items()}


def _remark(policy: Named) -> str:
    if not policy.lossless:
        return " (lossy)"
    if policy.role == "network":
        return " (with hints)" if policy.knows else " (model-blind)"
    return " (knows the model)" if policy.knows else ""


def key(*styles: dict[str, Any]) -> tuple[Line2D, ...]:
    """A legend's sample of these styles, one over the other."""
    return tuple(Line2D([], [], **style) for style in styles)
