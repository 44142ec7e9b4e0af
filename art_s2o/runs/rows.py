"""The rows of a comparison: groups of runs that differ in their seed alone, and published RobustBench entries."""

import csv
import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from art_s2o.evaluation import Report
from art_s2o.export.zoo.boards import BOARDS
from art_s2o.recipes.resuming import flat
from art_s2o.runs.folder import Run
from art_s2o.runs.reports import Reports
from art_s2o.support import store
from art_s2o.threat import format_radius, parse_radius

_STANDARD = "standard (AutoAttack)"


@dataclass
class Row:
    """One setting. ``clean`` and ``robust`` hold one percentage per seed."""

    name: str
    architecture: str
    extra_data: str
    dataset: str
    threat: str
    suite: str
    samples: int
    clean: list[float] = field(default_factory=list)
    robust: list[float] = field(default_factory=list)
    data_fingerprint: str | None = None  # unknown for a published entry
    finished: bool = True
    settings: dict[str, object] = field(default_factory=dict)
    reports: dict[int, Report] = field(default_factory=dict)  # by seed

    @property
    def norm(self) -> str:
        return self.threat.partition(" ")[0]

    def differences(self, other: "Row") -> list[str]:
        fingerprints = {self.data_fingerprint, other.data_fingerprint} - {None}
        checks = {
            "suite": self.suite != other.suite,
            "eps": self.threat != other.threat,
            "samples": self.samples != other.samples,
            "data": len(fingerprints) > 1
            if self.samples == other.samples and fingerprints == {self.data_fingerprint, other.data_fingerprint}
            else self.dataset != other.dataset,
        }
        return [name for name, differs in checks.items() if differs]


def best_report(run: Run, weights: str, dataset: str | None, eps: str | None, validation: bool) -> Report:
    if (report := Reports(run, weights).best(threat := run.threat_with(eps=eps), dataset, validation)) is None:
        raise ValueError(
            f"{run.folder} has no report on its {weights} weights and its {'validation' if validation else 'test'} set "
            f"at {threat}; run: art-s2o evaluate {shlex.quote(str(run.folder))}{' --validation' * validation}, "
            "or name the radius of its reports with --eps"
        )
    return report


def grouped(evaluated: Iterable[tuple[Run, Report]], dataset: str | None = None) -> list[Row]:
    """Runs that differ in their seed alone, and were evaluated alike, share a row."""
    groups: dict[str, tuple[Row, list[str]]] = {}
    for run, report in evaluated:
        recipe, validation = run.recipe, bool(report.setup.selection and report.setup.selection.validation)
        suite = report.suite + ", unreliable" * report.unreliable + ", on validation samples" * validation
        suite += f", {report.overlap} samples seen in training" if report.overlap else ""
        known = recipe.model, ", ".join(run.outside_data) or "none", dataset or run.data_name, report.threat, suite
        row = Row("", *known, report.samples, data_fingerprint=report.setup.data_fingerprint, finished=run.finished)
        row.settings = flat(recipe.model_dump(exclude={"seed", "data", "extra_data"}))
        row, names = groups.setdefault(repr((row, run.data.fingerprint, run.code)), (row, []))
        if row.reports.setdefault(recipe.seed, report) is report:  # a copy of a run is no second seed
            names.append(run.folder.resolve().name)
            row.clean.append(100 * report.clean_accuracy)
            row.robust.append(100 * report.robust_accuracy)
    for row, names in groups.values():
        prefix = os.path.commonprefix(names)  # noqa: RUF071 (these are names, not paths)
        row.name = names[0] if len(names) == 1 else f"{prefix}*" if prefix else ", ".join(names)
        row.name += "" if row.finished else " (unfinished)"
    return [row for row, _ in groups.values()]


def _published_row(
    name: str, architecture: str, extra: str, dataset: str, norm: str, eps: str, clean: str, robust: str, external: str
) -> Row:
    """With the best known figure: AutoAttack's, or an ``external`` attack's if that is lower."""
    samples = next(board.samples for board in BOARDS if board.dataset == dataset)
    lowest = min(float(robust), float(external or robust))
    suite = _STANDARD if lowest == float(robust) else "external attack"
    return Row(
        name,
        architecture,
        extra,
        dataset,
        f"{norm} {format_radius(parse_radius(eps))}",
        suite,
        samples,
        [float(clean)],
        [lowest],
    )


def shipped(dataset: str, norm: str) -> Iterator[Row]:
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        for entry in csv.DictReader(file):
            if (entry["dataset"], entry["norm"]) == (dataset, norm):
                yield _published_row(extra=entry.pop("extra_data"), **entry)


def from_model_info(folder: Path, dataset: str, norm: str) -> Iterator[Row]:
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
