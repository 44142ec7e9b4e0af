"""``art-s2o compare``."""

from pathlib import Path
from typing import Any, Literal

from art_s2o.cli.common import say
from art_s2o.support.tables import Style


def compare(
    *runs: Path,
    against: Path | None = None,
    validation: bool = False,
    format: Style = "text",
    plot: Path | None = None,
    weights: Literal["best", "last"] = "best",
    dataset: str | None = None,
    eps: str | None = None,
    model_info: Path | None = None,
    published: bool = True,
) -> None:
    """Set evaluated runs beside each other and beside published RobustBench entries.

    Args:
        runs: Run folders. Those that differ only in their seed are shown as one mean, with its 95% interval.
        against: The run to give paired differences from; the first if not given.
        validation: Use the reports of evaluate --validation.
        format: The table's format.
        plot: Also plot clean against robust accuracy to this .png, .svg or .pdf file.
        weights: The runs' best or last weights.
        dataset: The data set's name, if the runs' data were a folder.
        eps: The radius to compare at, if it is not each run's own.
        model_info: A folder of RobustBench's JSON records, in place of the entries that ship with art-s2o.
        published: Show published entries.
    """
    from art_s2o.runs.compare import compare as compare_runs

    options: dict[str, Any] = {"weights": weights, "dataset": dataset, "eps": eps, "model_info": model_info}
    comparison = compare_runs(runs, published=published, against=against, validation=validation, **options)
    if plot is not None:
        comparison.plot(plot)
    say(comparison.table(format))
