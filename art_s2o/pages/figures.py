"""Figures without pyplot, so that drawing changes no global state."""

import base64
import io
from pathlib import Path
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from art_s2o.support import store

BLUE, ORANGE, GREY = "#1f5fa8", "#d9731a", "#8a8f98"


def new_grid(rows: int, columns: int, width: float, height: float) -> list[list[Axes]]:
    grid = Figure(figsize=(width, height), layout="constrained").subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return grid.tolist()


def new_axes(width: float, height: float) -> Axes:
    return new_grid(1, 1, width, height)[0][0]


def literal(text: str) -> str:
    """Keep matplotlib from reading dollar signs as mathematics."""
    return text.replace("$", r"\$")


def as_data_uri(plot: Figure | Axes) -> str:
    buffer, figure = io.BytesIO(), cast(Figure, plot.figure)
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def save(axes: Axes, path: Path) -> None:
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise ValueError(f"the plot's name must end in .png, .svg or .pdf, not {path.name!r}")
    with store.atomic(path) as file:
        cast(Figure, axes.figure).savefig(file, format=kind, dpi=150)
