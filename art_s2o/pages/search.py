"""A search's page: what goes with robustness, and which edges matter."""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.axes import Axes

from art_s2o.pages import figures
from art_s2o.pages.report import render
from art_s2o.support.tables import Rows

Trait = tuple[str, Sequence[float], float | None]  # its name, each candidate's value, and Pearson's r with robustness


def _scatter(robust: Sequence[float], name: str, values: Sequence[float], correlation: float | None) -> Axes:
    axes, colours = figures.new_axes(3.6, 2.9), [figures.ORANGE, *[figures.BLUE] * (len(robust) - 1)]
    axes.scatter(values, [100 * accuracy for accuracy in robust], 18, colours)
    axes.set(xlabel=name, ylabel="robust accuracy (%)")
    axes.set_title("no correlation is defined" if correlation is None else f"r = {correlation:.2f}", fontsize=10)
    return axes


def search_page(
    name: str, caption: str, rows: Rows, robust: Sequence[float], traits: Iterable[Trait], edges: Mapping[str, float]
) -> str:
    """The candidates come in their ranking's order. ``edges`` has each edge's r with robust accuracy."""
    axes, scatters = figures.new_axes(9.5, 3.2), [_scatter(robust, *trait) for trait in traits]
    axes.bar(
        list(edges), list(edges.values()), color=[figures.BLUE if r > 0 else figures.ORANGE for r in edges.values()]
    )
    for sign in (-1, 1):
        axes.axhline(sign * min(1, 1.96 / len(robust) ** 0.5), color=figures.GREY, linestyle="--", linewidth=1)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.set(ylabel="r with robust accuracy")
    return render("search", f"Architecture search: {name}", caption=caption, rows=rows, scatters=scatters, edges=axes)
