"""A run's page: its report, training curves, weight statistics and features."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from art_s2o.evaluation import Report
from art_s2o.pages import figures
from art_s2o.pages.report import render
from art_s2o.statistics import WeightStatistics
from art_s2o.statistics.result import LayerStatistics

History = Sequence[Mapping[str, float]]

_MOST_HEAT_MAPS = 3


def _lines(history: History, label: str, series: Mapping[str, str], scale: float = 1) -> Axes:
    axes = figures.new_axes(3.6, 2.7)
    for (key, name), colour in zip(series.items(), (figures.BLUE, figures.ORANGE, figures.GREY), strict=False):
        points = [(record["epoch"], scale * record[key]) for record in history if key in record]
        axes.plot(*zip(*points, strict=True), ".-", color=colour, label=name)
    axes.set(xlabel="epoch", ylabel=label)
    axes.locator_params("x", integer=True)
    if len(series) > 1:
        axes.legend(frameon=False, fontsize=8)
    return axes


def _curves(history: History) -> list[Axes]:
    validated = [record for record in history if "validation_robust_accuracy" in record]
    gaps = [{**r, "gap": r["train_robust_accuracy"] - r["validation_robust_accuracy"]} for r in validated]
    accuracies = {
        "validation_robust_accuracy": "validation, robust",
        "train_robust_accuracy": "training, robust",
        "validation_clean_accuracy": "validation, clean",
    }
    curves = [_lines(history, "training loss", {"loss": ""})] if history else []
    if validated:
        curves += [
            _lines(history, "accuracy (%)", accuracies, 100),
            _lines(gaps, "robust gap (points)", {"gap": ""}, 100),
        ]
    if any("correlation" in record for record in history):
        labels = {"correlation": "head's correlation", "effective_rank": "effective rank", "dead_units": "dead units"}
        curves += [_lines(history, label, {key: ""}) for key, label in labels.items()]
    return curves


def _heat_map(name: str, streams: Mapping[str, LayerStatistics]) -> Figure:
    figure = Figure(figsize=(3.9, 2.1), layout="constrained")
    maps = {stream: np.array(layer.heat_map) - np.eye(len(layer.heat_map)) for stream, layer in streams.items()}
    limit = max(0.01, *(np.abs(values).max() for values in maps.values()))
    for axes, (stream, values) in zip(figure.subplots(1, 2), maps.items(), strict=True):
        image = axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="none")
        axes.set(xticks=[], yticks=[], xlabel=stream)
    figure.colorbar(image, ax=figure.axes, shrink=0.8)
    figure.suptitle(figures.literal(name), fontsize=10)
    return figure


def _scatter(points: np.ndarray, labels: np.ndarray, class_names: Sequence[str] | None) -> Axes:
    axes = figures.new_axes(6.5, 4.2)
    classes, colours = np.unique(labels, return_inverse=True)
    marks = axes.scatter(points[:, 0], points[:, 1], c=colours % 10, cmap="tab10", vmin=0, vmax=9, s=9)
    axes.set(xticks=[], yticks=[])
    if len(classes) <= 10:
        names = [figures.literal(class_names[k]) if class_names else str(k) for k in classes]
        handles = marks.legend_elements(num=list(range(len(classes))))[0]
        axes.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return axes


def run_page(
    name: str,
    report: Report | None,
    history: History,
    statistics: WeightStatistics,
    features: tuple[np.ndarray, np.ndarray],
    class_names: Sequence[str] | None,
) -> str:
    heat_maps = [_heat_map(*layer) for layer in list(statistics.layers.items())[-_MOST_HEAT_MAPS:]]
    plots = {"curves": _curves(history), "heat_maps": heat_maps, "features": _scatter(*features, class_names)}
    return render("run", f"Robustness of {name}", report, statistics=statistics, **plots)
