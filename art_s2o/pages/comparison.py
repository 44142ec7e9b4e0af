"""Clean against robust accuracy, for runs and published entries."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean, stdev

from art_s2o.pages import figures

Mark = tuple[str, Sequence[float], Sequence[float], bool]  # name, clean and robust by seed, and whether it is hollow


def plot_comparison(path: Path, runs: Iterable[Mark], published: Iterable[Mark]) -> None:
    axes, legend = figures.new_axes(7.5, 5.5), {}
    for marks, colour, kind in ((runs, figures.ORANGE, "runs"), (published, figures.BLUE, "published")):
        for name, clean, robust, hollow in marks:
            point = mean(clean), mean(robust)
            across, up = (stdev(values) if len(values) > 1 else 0 for values in (clean, robust))
            drawn = axes.errorbar(
                *point, xerr=across, yerr=up, fmt="o", color=colour, mfc="white" if hollow else colour
            )
            legend[kind + (", not comparable with the first run" if hollow else "")] = drawn[0]
            axes.annotate(figures.literal(name), point, xytext=(5, 2), textcoords="offset points", fontsize=7)
    axes.legend(legend.values(), legend.keys(), frameon=False)
    axes.margins(0.12)
    axes.set(xlabel="clean accuracy (%)", ylabel="robust accuracy (%)")
    figures.save(axes, path)
