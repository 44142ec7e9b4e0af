"""``art-s2o capacity`` and ``art-s2o restarts``."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from art_s2o.cli.common import given, say
from art_s2o.recipes.settings import Recipe
from art_s2o.support import tables

Changes = Annotated[Recipe | None, Parameter(name="*", show=False)]
_MOST_PLOTTED = 8


def _publish(rows: tables.Rows, plot: Path) -> None:
    from art_s2o.support import store

    store.write_text(plot.with_suffix(".csv"), tables.render(rows, "csv") + "\n")
    say(f"{tables.render(rows)}\n\nPlot: {plot}")


def capacity(
    recipe: str = "madry",
    /,
    *,
    out: Path,
    widths: list[int] | None = None,
    samples: int = 1000,
    device: str | None = None,
    changes: Changes = None,
) -> None:
    """Plot accuracy against width for natural, FGSM and PGD training, with transfer between them. It resumes.

    Args:
        recipe: Its model must take a width. The flags of train replace its fields.
        out: The folder for the runs, the table and the plot.
        widths: 1, 2, 4, 8 and 16 if not given.
        samples: Test samples.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
    """
    from art_s2o.pages.experiments import plot_capacity
    from art_s2o.sweeps import madry

    if min(widths := sorted(set(widths or (1, 2, 4, 8, 16)))) < 1:
        raise ValueError("each of --widths must be 1 or more")
    rows = list(madry.capacity(madry.Study(recipe, given(changes, {}), out, samples, device), widths))
    plot_capacity(plot := out / "capacity.png", rows)
    cells = [
        [f"{100 * value:.1f}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows
    ]
    _publish([list(rows[0]), *cells], plot)


def restarts(
    recipe: str = "madry",
    /,
    *,
    out: Path,
    starts: int = 1000,
    samples: int = 5,
    device: str | None = None,
    changes: Changes = None,
) -> None:
    """Plot the spread of PGD's final loss over many random starts, for a natural and a robust model.

    Args:
        recipe: The flags of train replace its fields.
        out: The folder for the two runs, the table and the plot.
        starts: Random starts for each sample.
        samples: Test samples; the first eight are plotted.
        device: cpu, cuda, cuda:N or mps; the GPU if there is one.
    """
    from art_s2o.pages.experiments import plot_restarts
    from art_s2o.sweeps import madry

    if starts < 2:
        raise ValueError("--starts must be 2 or more")
    study = madry.Study(recipe, given(changes, {}), out, samples, device)
    losses = {training: madry.final_losses(study.model(training), starts, device) for training in ("natural", "PGD")}
    plot_restarts(plot := out / "restarts.png", {f"{name} training": v[:_MOST_PLOTTED] for name, v in losses.items()})
    cells = [
        [training, str(number), *(f"{value:.4f}" for value in (row.mean(), row.std(), row.min(), row.max()))]
        for training, values in losses.items()
        for number, row in enumerate(values, 1)
    ]
    _publish([["training", "sample", "mean loss", "deviation", "lowest", "highest"], *cells], plot)
