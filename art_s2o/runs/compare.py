"""Runs beside each other and beside published RobustBench entries."""

import csv
import os
import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from art_s2o.data.sources import dataset_name
from art_s2o.export.zoo.boards import BOARDS
from art_s2o.runs.folder import Run
from art_s2o.runs.reports import Reports
from art_s2o.support import store, tables
from art_s2o.threat import format_radius, parse_radius

_STANDARD = "standard (AutoAttack)"


@dataclass
class Row:
    """One setting. ``clean`` and ``robust`` hold one percentage per seed."""

    name: str
    architecture: str
    extra_data: str
    dataset: str
    norm: str
    eps: float
    suite: str
    samples: int
    clean: list[float] = field(default_factory=list)
    robust: list[float] = field(default_factory=list)
    data_fingerprint: str | None = None  # unknown for a published entry
    finished: bool = True

    def differences(self, other: "Row") -> list[str]:
        fingerprints = {self.data_fingerprint, other.data_fingerprint} - {None}
        checks = {
            "suite": self.suite != other.suite,
            "eps": (self.norm, format_radius(self.eps)) != (other.norm, format_radius(other.eps)),
            "samples": self.samples != other.samples,
            "data": len(fingerprints) > 1
            if self.samples == other.samples and fingerprints == {self.data_fingerprint, other.data_fingerprint}
            else self.dataset != other.dataset,
        }
        return [name for name, differs in checks.items() if differs]


def _run_rows(folders: Sequence[Path], weights: str, dataset: str | None, eps: str | None) -> list[Row]:
    """Runs that differ in their seed alone, and were evaluated alike, share a row."""
    groups: dict[str, tuple[Row, list[str], set[int]]] = {}
    for folder in {folder.resolve(): folder for folder in folders}.values():
        run = Run.open(folder)
        threat = run.threat if eps is None else run.threat.with_eps(parse_radius(eps))
        if (report := Reports(run, weights).best(threat, dataset)) is None:
            raise ValueError(
                f"{folder} has no report on its {weights} weights and its test set at {threat}; "
                f"run: art-s2o evaluate {shlex.quote(str(folder))}, or name the radius of its reports with --eps"
            )
        recipe, setup = run.recipe, report.setup
        extra = ", ".join(run.outside_data) or "none"
        name = dataset or run.dataset or Path(str(recipe.data)).name
        row = Row(
            "",
            recipe.model,
            extra,
            name,
            setup.norm,
            setup.eps,
            report.suite
            + ", unreliable" * report.unreliable
            + (f", {report.overlap} samples seen in training" if report.overlap else ""),
            report.samples,
            data_fingerprint=setup.data_fingerprint,
            finished=run.finished,
        )
        key = repr((row, run.data.fingerprint, run.code, recipe.model_dump(exclude={"seed", "data", "extra_data"})))
        row, names, seeds = groups.setdefault(key, (row, [], set()))
        if recipe.seed not in seeds:  # a copy of a run is no second seed
            seeds.add(recipe.seed)
            names.append(folder.resolve().name)
            row.clean.append(100 * report.clean_accuracy)
            row.robust.append(100 * report.robust_accuracy)
    for row, names, _ in groups.values():
        prefix = os.path.commonprefix(names)  # noqa: RUF071 (these are names, not paths)
        row.name = names[0] if len(names) == 1 else f"{prefix}*" if prefix else ", ".join(names)
        row.name += "" if row.finished else " (unfinished)"
    return [row for row, _, _ in groups.values()]


def _published_row(
    name: str, architecture: str, extra: str, dataset: str, norm: str, eps: str, clean: str, robust: str, external: str
) -> Row:
    """With the best known figure: AutoAttack's, or an ``external`` attack's if that is lower."""
    samples = next(board.samples for board in BOARDS if board.dataset == dataset)
    lowest = min(float(robust), float(external or robust))
    suite = _STANDARD if lowest == float(robust) else "external attack"
    return Row(name, architecture, extra, dataset, norm, parse_radius(eps), suite, samples, [float(clean)], [lowest])


def _shipped(dataset: str, norm: str) -> Iterator[Row]:
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        for entry in csv.DictReader(file):
            if (entry["dataset"], entry["norm"]) == (dataset, norm):
                yield _published_row(extra=entry.pop("extra_data"), **entry)


def _from_model_info(folder: Path, dataset: str, norm: str) -> Iterator[Row]:
    """``folder`` may be ``model_info``, above it or below it. An entry without a figure is left out."""
    for path in sorted(folder.resolve().rglob("*.json")):
        if path.parent.name in {"Linf", "L2", "corruptions", "corruptions_3d"} - {norm}:
            continue
        info = store.read_json(path)
        if not (isinstance(info, dict) and info.get("dataset") == dataset and info.get("autoattack_acc")):
            continue
        try:
            figures = info["clean_acc"], info["autoattack_acc"], info.get("external", "")
            extra = "yes" if info["additional_data"] else "see footnote" if info.get("footnote") else "none"
            row = _published_row(path.stem, str(info["architecture"]), extra, dataset, norm, info["eps"], *figures)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not in RobustBench's model_info form: {error}") from None
        if row.suite == _STANDARD and info.get("unreliable"):
            row.suite = "standard, flagged unreliable"
        yield row


def _figure(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else "")


@dataclass
class Comparison:
    """The first run is the yardstick: every other row says how it differs from it."""

    runs: list[Row]
    published: list[Row]

    def table(self, style: tables.Style = "text") -> str:
        header = [
            "name",
            "architecture",
            "extra data",
            "seeds",
            "clean",
            "robust",
            "suite",
            "eps",
            "samples",
            "against the first row",
        ]
        rows = [
            [
                row.name,
                row.architecture,
                row.extra_data,
                str(len(row.robust)),
                _figure(row.clean),
                _figure(row.robust),
                row.suite,
                f"{row.norm} {format_radius(row.eps)}",
                str(row.samples),
                f"not comparable: {', '.join(differences)}" if (differences := row.differences(self.runs[0])) else "",
            ]
            for row in [*self.runs, *self.published]
        ]
        return tables.render([header, *rows], style)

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
) -> Comparison:
    """Each run's best report, and the published entries for the first run's data set and norm.

    Args:
        dataset: The data set's name, if the runs' data were a folder.
        eps: The radius to compare at, if it is not each run's own.
        model_info: A folder of RobustBench's JSON records, in place of the entries that ship with art_s2o.
    """
    if not runs:
        raise ValueError("name at least one run")
    if model_info is not None and not Path(model_info).is_dir():
        raise ValueError(f"there is no folder {model_info}")
    rows = _run_rows([Path(run) for run in runs], weights, dataset and (dataset_name(dataset) or dataset.lower()), eps)
    key, entries = (rows[0].dataset, rows[0].norm), []
    if published and any((board.dataset, board.norm) == key for board in BOARDS):
        entries = list(_shipped(*key) if model_info is None else _from_model_info(Path(model_info), *key))
    if model_info is not None and published and not entries:
        raise ValueError(f"{model_info} has no entry with a figure for {key[0]} {key[1]}")
    return Comparison(rows, sorted(entries, key=lambda row: -row.robust[0]))
