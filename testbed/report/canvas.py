"""A matplotlib figure that brings its own style, and so needs neither pyplot nor a change to `rcParams`.

This module imports matplotlib, so import it only where a figure is made.
"""

import io
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.figure import Figure

_USERS_OWN = ("text.latex.", "pgf.", "font.serif")
"""The settings that count only once a user has restyled a figure, and so are left as they are."""
_NOTEBOOK_DPI = 110


class StyledFigure(Figure):
    """matplotlib reads some settings only when it draws or saves, so both happen under the figure's own."""

    caption = ""
    """What the figure's marks mean, which its legend does not say."""
    settings: dict[str, Any]

    def draw(self, renderer: Any) -> None:
        with styled(self.settings):
            super().draw(renderer)

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with styled(self.settings):
            super().savefig(*arguments, **keywords)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """The picture for Jupyter, at twice the resolution at which it is shown."""
        self.savefig(file := io.BytesIO(), format="png", dpi=2 * _NOTEBOOK_DPI)
        return file.getvalue(), {"width": round(_NOTEBOOK_DPI * self.get_figwidth())}


def styled(settings: dict[str, Any]) -> AbstractContextManager[None]:
    """These settings over matplotlib's defaults, since the user's own may send every text through TeX."""
    own: dict[str, Any] = {
        key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key.startswith(_USERS_OWN)
    }
    return matplotlib.style.context(["default", {**own, **settings}])
