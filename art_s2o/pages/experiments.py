"""The plots of Madry et al.'s two experiments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from art_s2o.pages import figures

_COLOURS = (figures.GREY, figures.BLUE, figures.ORANGE)


def plot_capacity(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    trainings = list(dict.fromkeys(row["training"] for row in rows))
    top, bottom = figures.new_grid(2, len(trainings), 10, 6)
    for training, own, carried in zip(trainings, top, bottom, strict=True):
        line = [row for row in rows if row["training"] == training]
        widths, sources = [row["width"] for row in line], [f"from {source}" for source in trainings]
        for axes, keys in ((own, ["clean", "FGSM", "PGD"]), (carried, sources)):
            for key, colour in zip(keys, _COLOURS, strict=True):
                axes.semilogx(widths, [100 * row[key] for row in line], "o-", color=colour, label=key, clip_on=False)
            axes.set(ylim=(0, 100), xticks=widths, xticklabels=widths)
            axes.minorticks_off()
        own.set_title(f"{training} training")
        carried.set_xlabel("width")
    for axes, label in ((top[0], "accuracy (%)"), (bottom[0], "accuracy on transferred PGD (%)")):
        axes.set_ylabel(label)
        axes.legend(frameon=False)
    figures.save(top[0], path)


def plot_restarts(path: Path, losses: Mapping[str, np.ndarray]) -> None:
    count = len(next(iter(losses.values())))
    (row,) = figures.new_grid(1, count, 2.2 * count + 1, 2.8)
    for number, axes in enumerate(row):
        bins = np.histogram_bin_edges([0, *(values[number].max() for values in losses.values())], 80)
        for (name, values), colour in zip(losses.items(), _COLOURS[1:], strict=True):
            axes.hist(values[number], bins.tolist(), color=colour, label=name, log=True)
        axes.set(xlabel="final loss", title=f"sample {number + 1}")
    row[0].set_ylabel("random starts")
    row[0].figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figures.save(row[0], path)
