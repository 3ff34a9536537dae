"""What is wrong with a figure's layout, from the boxes that matplotlib gives its texts."""

import itertools

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

LEAST_PT = 6.5


def drawn_texts(figure):
    """Each text that a drawing of the figure shows, with its box."""
    seen, draw = {}, Text.draw

    def noting(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            seen[text] = Text.get_window_extent(text, renderer).padded(-1.5)

    Text.draw = noting
    try:
        FigureCanvasAgg(figure).draw()
    finally:
        Text.draw = draw
    return seen


def flaws(figure):
    boxes, found = drawn_texts(figure), []
    for text, box in boxes.items():
        if not all(figure.bbox.contains(*corner) for corner in box.corners()):
            found.append(f"{text.get_text()!r} is cut off")
        if text.get_fontsize() < LEAST_PT:
            found.append(f"{text.get_text()!r} is too small")
    for (one, first), (other, second) in itertools.combinations(boxes.items(), 2):
        if first.overlaps(second):
            found.append(f"{one.get_text()!r} runs into {other.get_text()!r}")
    for axes in figure.axes:
        if axes.get_label() != "<colorbar>" and min(axes.bbox.size) < 0.6 * figure.dpi:
            found.append("a panel is squeezed")
        if any(legend.get_window_extent().overlaps(axes.bbox) for legend in figure.legends):
            found.append("the legend covers a panel")
    return found
