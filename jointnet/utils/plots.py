"""The layout and the encoding that all plots share."""

import io
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

FULL_WIDTH_INCHES = 11


def create_subplots(panel_count: int, column_count: int, row_height: float = 2.2) -> tuple[Figure, list[Axes]]:
    """A figure in which `column_count` panels fill the page's width. `row_height` is in inches."""
    row_count = math.ceil(panel_count / column_count)
    used_column_count = min(panel_count, column_count)
    width = FULL_WIDTH_INCHES * used_column_count / column_count
    figure = Figure(figsize=(width, row_height * row_count), dpi=90, layout="constrained")
    panels = [figure.add_subplot(row_count, used_column_count, index + 1) for index in range(panel_count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, panels


def encode_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()
