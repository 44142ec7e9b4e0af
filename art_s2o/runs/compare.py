"""Runs beside each other and beside published RobustBench entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from art_s2o.data.sources import dataset_name
from art_s2o.export.zoo.boards import BOARDS
from art_s2o.runs import intervals
from art_s2o.runs.folder import Run
from art_s2o.runs.rows import Row, best_report, from_model_info, grouped, shipped
from art_s2o.support import store, tables

_FIGURES = ("clean", "robust")


def _cells(name: str, estimate: intervals.Estimate | None, plain: bool) -> dict[str, str]:
    if plain:
        values = [f"{value:.2f}" for value in estimate] if estimate else [""] * 3
        return dict(zip((name, f"{name} low", f"{name} high"), values, strict=True))
    return {name: "{:.2f} ({:.2f} to {:.2f})".format(*estimate) if estimate else ""}


def _setting(value: object) -> str:
    text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


@dataclass
class Comparison:
    """The first run is the yardstick: every other row says how it differs from it."""

    runs: list[Row]
    published: list[Row]

    @property
    def differing(self) -> list[str]:
        """The settings in which the runs differ, but for the model, and for a variant of S²O where S²O is off."""
        names = dict.fromkeys(name for row in self.runs for name in row.settings if name != "model")
        return [
            name
            for name in names
            if len(
                {repr(row.settings.get(name)) for row in self.runs if row.settings["alpha"] or "laplace." not in name}
            )
            > 1
        ]

    def _record(self, row: Row, differing: Sequence[str], plain: bool) -> dict[str, str]:
        record = {"name": row.name, "architecture": row.architecture, "extra data": row.extra_data}
        record |= {
            f"{name} in training" if name == "eps" else name: _setting(row.settings.get(name)) for name in differing
        }
        record["seeds"] = str(len(row.robust))
        for figure in _FIGURES:
            record |= _cells(figure, intervals.of_row(row, figure), plain)
        for figure in _FIGURES if len(self.runs) > 1 else ():
            gain, pairing = intervals.paired(row, self.runs[0], figure) or (None, "")
            record |= _cells(f"{figure} difference", gain, plain)
            record |= {"paired by": pairing} if figure == _FIGURES[-1] else {}
        differences = ", ".join(row.differences(self.runs[0]))
        record |= {"suite": row.suite, "eps": row.threat, "samples": str(row.samples)}
        return record | {"against the first row": differences and f"not comparable: {differences}"}

    def table(self, style: tables.Style = "text") -> str:
        """In percent, with 95% intervals. CSV has a column for each end of an interval."""
        differing = self.differing
        records = [self._record(row, differing, style == "csv") for row in [*self.runs, *self.published]]
        return tables.render([list(records[0]), *(list(record.values()) for record in records)], style)

    def plot(self, path: Path) -> None:
        """Clean against robust accuracy. Hollow marks are not comparable with the first run."""
        from art_s2o.pages.comparison import plot_comparison

        runs, published = (
            [(row.name, row.clean, row.robust, bool(row.differences(self.runs[0]))) for row in rows]
            for rows in (self.runs, self.published)
        )
        plot_comparison(path, runs, published)


def compare(
    runs: Sequence[store.StrPath],
    *,
    weights: str = "best",
    dataset: str | None = None,
    eps: str | None = None,
    model_info: store.StrPath | None = None,
    published: bool = True,
    against: store.StrPath | None = None,
    validation: bool = False,
) -> Comparison:
    """Each run's best report, and the published entries for the first run's data set and norm.

    Args:
        dataset: The data set's name, if the runs' data were a folder.
        eps: The radius to compare at, if it is not each run's own.
        model_info: A folder of RobustBench's JSON records, in place of the entries that ship with art_s2o.
        against: The run whose row comes first, and is subtracted from the others.
        validation: Use the reports on the runs' validation samples.
    """
    if not runs:
        raise ValueError("name at least one run")
    if model_info is not None and not Path(model_info).is_dir():
        raise ValueError(f"there is no folder {model_info}")
    folders = [Path(run) for run in (*([] if against is None else [against]), *runs)]
    dataset = dataset and (dataset_name(dataset) or dataset.lower())
    opened = map(Run.open, {folder.resolve(): folder for folder in folders}.values())
    rows = grouped(((run, best_report(run, weights, dataset, eps, validation)) for run in opened), dataset)
    key, entries = (rows[0].dataset, rows[0].norm), []
    if published and any((board.dataset, board.norm) == key for board in BOARDS):
        entries = list(shipped(*key) if model_info is None else from_model_info(Path(model_info), *key))
    if model_info is not None and published and not entries:
        raise ValueError(f"{model_info} has no entry with a figure for {key[0]} {key[1]}")
    return Comparison(rows, sorted(entries, key=lambda row: -row.robust[0]))
