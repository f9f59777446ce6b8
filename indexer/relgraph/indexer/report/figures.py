"""Plots in the pages' colors, as embeddable images. User text belongs in the surrounding HTML, never in a plot."""

import base64
import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# These colors are legible on both the light and the dark theme.
ACCENT = "#3b82d6"
ALERT = "#e0483e"
CAUTION = "#d99a1c"
MUTED = "#858d99"
DOTS_PER_INCH = 160


def create_plot(width_inches: float, height_inches: float) -> tuple[Figure, Axes]:
    figure = Figure((width_inches, height_inches), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(MUTED)
    axes.tick_params(colors=MUTED, labelsize=9)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set_color(MUTED)
    return figure, axes


def to_data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH, transparent=True)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
