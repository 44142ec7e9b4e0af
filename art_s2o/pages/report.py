"""A report as one self-contained HTML page."""

import jinja2
import numpy as np
from matplotlib.axes import Axes

from art_s2o.evaluation import Report
from art_s2o.evaluation.transfer_table import TransferTable
from art_s2o.pages import figures
from art_s2o.threat import format_radius


def _curve(report: Report) -> Axes:
    """Without a measured curve, the two points that every report has."""
    points = report.curve or [(0.0, report.clean_accuracy), (report.setup.eps, report.robust_accuracy)]
    radii, accuracies = zip(*points, strict=True)
    axes = figures.new_axes(5.2, 3.4)
    axes.plot(
        radii,
        [100 * a for a in accuracies],
        "o-" if report.curve else "o",
        color=figures.BLUE,
        clip_on=False,
        label="the model",
    )
    axes.axvline(report.setup.eps, color=figures.GREY, linestyle="--", linewidth=1, label="the attacker's limit")
    guessing = 100 * report.commonest_class.samples / report.samples
    axes.axhline(guessing, color=figures.ORANGE, linestyle=":", label="always the commonest class")
    axes.legend(frameon=False, fontsize=8)
    axes.set_xticks(radii, [format_radius(radius) for radius in radii], rotation=35, ha="right", rotation_mode="anchor")
    axes.set(
        xlabel=f"{'largest radius' if report.setup.threat else 'eps'} ({report.setup.norm})",
        ylabel="accuracy (%)",
        ylim=(0, 100),
    )
    return axes


def _heat_map(table: TransferTable) -> Axes:
    rates = 100 * np.array([list(row.values()) for row in table.rate.values()], dtype=float)
    axes, names = figures.new_axes(5.2, 3.4), list(table.rate)
    axes.figure.colorbar(axes.imshow(rates, cmap="Blues", vmin=0, vmax=100), label="transfer rate (%)")
    numbers = [str(number) for number in range(1, len(names) + 1)]
    axes.set_xticks(range(len(names)), numbers)
    axes.set_yticks(range(len(names)), numbers)
    axes.set(xlabel="target member", ylabel="source member")
    axes.grid(False)
    return axes


def render(template: str, title: str, report: Report | None = None, **values: object) -> str:
    """``template`` may extend the report's own and fill its block ``more`` from ``values``."""
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"percent": lambda share: f"{share:.1%}", "image": figures.as_data_uri}
    plots = {
        "curve": report and _curve(report),
        "transfer": report and report.between_members and _heat_map(report.between_members),
    }
    return environment.get_template(f"{template}.html.jinja").render(report=report, title=title, **plots, **values)
