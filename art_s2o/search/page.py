"""A search's page: what goes with robustness, and which edges matter."""

from pathlib import Path
from typing import Any

from art_s2o import figures
from art_s2o.evaluation.page import render_page
from art_s2o.search.result import TRAITS, SearchResult

_MOST_ROWS = 100


def _scatter(result: SearchResult, trait: str, correlation: float | None) -> Any:
    axes, ranked = figures.new_axes(3.6, 2.9), result.ranked
    colours = [figures.ORANGE, *[figures.BLUE] * (len(ranked) - 1)]
    axes.scatter([getattr(c, trait) for c in ranked], [100 * (c.robust_accuracy or 0) for c in ranked], 18, colours)
    axes.set(xlabel=TRAITS[trait], ylabel="robust accuracy (%)")
    axes.set_title("no correlation is defined" if correlation is None else f"r = {correlation:.2f}", fontsize=10)
    return axes.figure


def _edges(result: SearchResult) -> Any:
    axes, correlations = figures.new_axes(9.5, 3.2), result.edge_correlations()
    colours = [figures.BLUE if value > 0 else figures.ORANGE for value in correlations.values()]
    axes.bar(list(correlations), list(correlations.values()), color=colours)
    for sign in (-1, 1):
        axes.axhline(sign * min(1, 1.96 / len(result.ranked) ** 0.5), color=figures.GREY, linestyle="--", linewidth=1)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.set(ylabel="r with robust accuracy")
    return axes.figure


def render_search_page(result: SearchResult, name: str) -> str:
    return render_page(
        None,
        f"Architecture search: {name}",
        Path(__file__).with_name("search.html.jinja"),
        result=result,
        rows=result.rows(_MOST_ROWS),
        scatters=[figures.as_data_uri(_scatter(result, *item)) for item in result.correlations().items()],
        edges=figures.as_data_uri(_edges(result)),
    )
