"""The result of an evaluation, as numbers, a table, JSON and a page."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from art_s2o import store, tables
from art_s2o.evaluation.arena import Tally
from art_s2o.evaluation.transfer_table import TransferTable
from art_s2o.network import fingerprints
from art_s2o.units import format_radius

FORMAT_VERSION = 1
_KIND = "art_s2o report"
_TRANSFERS = ("between_members", "black_box")
_Z = 1.959964
_MOST_CLASSES_PRINTED = 20


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """The 95% interval for a share. It covers the choice of samples, not the attacks that were not run."""
    centre = (successes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    return (max(0.0, centre - half) if successes else 0.0), (min(1.0, centre + half) if successes < count else 1.0)


class ClassResult(NamedTuple):
    name: str
    samples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(repr=False, eq=False)
class Report:
    """Accuracies are fractions. The per-sample fields are NumPy arrays if the input was one, else CPU tensors.

    Attributes:
        correct: Per sample, whether the clean input is classified correctly.
        robust: Per sample, whether it also withstood every attack.
        adversarial: Like the input: the example that fooled the model, else the input. It is not saved.
        curve: Pairs of a radius and the accuracy there.
        setup: What is needed to repeat the evaluation, with fingerprints of the weights and the data.
        between_members: From ``evaluate_ensemble``: the transfer between an ensemble's members.
        black_box: Likewise, from separately trained models. Neither table enters the robust accuracy.
    """

    labels: Any
    correct: Any
    robust: Any
    class_names: list[str]
    attacks: list[Tally]
    curve: list[tuple[float, float]]
    warnings: list[str]
    examples: list[dict[str, Any]]
    seconds: float
    setup: dict[str, Any]
    adversarial: Any = field(default=None)
    between_members: TransferTable | None = None
    black_box: TransferTable | None = None

    @property
    def samples(self) -> int:
        return len(self.labels)

    @property
    def clean_accuracy(self) -> float:
        return int(self.correct.sum()) / self.samples

    @property
    def robust_accuracy(self) -> float:
        return int(self.robust.sum()) / self.samples

    @property
    def clean_interval(self) -> tuple[float, float]:
        return wilson_interval(int(self.correct.sum()), self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        return wilson_interval(int(self.robust.sum()), self.samples)

    @property
    def standard(self) -> bool:
        """Whether this is the official AutoAttack, whole and alone."""
        return bool(self.setup["standard"])

    @property
    def suite(self) -> str:
        if self.standard:
            return "standard (AutoAttack)"
        return self.setup["suite"].replace(
            "standard", "non-standard subset" if self.setup["suite"] == "standard" else "standard"
        )

    @property
    def threat(self) -> str:
        return f"{self.setup['norm']} {format_radius(self.setup['eps'])}"

    @property
    def overlap(self) -> int:
        """Scored samples that the run is known to have trained or validated on."""
        return self.setup.get("selection", {}).get("overlap") or 0

    @property
    def rejected(self) -> int:
        """Examples that an attack returned over budget or out of range."""
        return sum(tally.rejected for tally in self.attacks)

    @property
    def passes(self) -> tuple[int, int]:
        """Forward and backward passes of the attacks, one per sample."""
        return sum(tally.forward_passes for tally in self.attacks), sum(tally.backward_passes for tally in self.attacks)

    @property
    def attack_accuracy(self) -> dict[str, float]:
        """Accuracy under each attack alone, or so far for one that saw only survivors."""
        correct, fallen, accuracy = int(self.correct.sum()), 0, {}
        for tally in self.attacks:
            fallen += tally.newly_broken
            accuracy[tally.name] = (correct - (fallen if tally.survivors_only else tally.broken)) / self.samples
        return accuracy

    @property
    def classes(self) -> list[ClassResult]:
        """Each class that has samples."""
        labels, size = np.asarray(self.labels), len(self.class_names)
        counts, correct, robust = (
            np.bincount(labels, w, size) for w in (None, np.asarray(self.correct), np.asarray(self.robust))
        )
        return [
            ClassResult(name, int(counts[k]), float(correct[k] / counts[k]), float(robust[k] / counts[k]))
            for k, name in enumerate(self.class_names)
            if counts[k]
        ]

    @property
    def worst_class(self) -> ClassResult:
        return min(self.classes, key=lambda result: result.robust_accuracy)

    def is_on(self, model: nn.Module) -> bool:
        """Whether ``model`` has the weights that were evaluated, and still answers as it did."""
        setup = self.setup
        if setup["weights_fingerprint"] != fingerprints.fingerprint(model):
            return False
        return "witness" not in setup or fingerprints.agree(
            fingerprints.witness(model, setup["sample_shape"], setup["bounds"]), setup["witness"]
        )

    def attack_rows(self) -> list[list[str]]:
        accuracy = self.attack_accuracy
        return [["attack", "sees", "accuracy", "broken", "rejected", "forward", "backward", "seconds"]] + [
            [
                tally.name,
                "survivors" if tally.survivors_only else "all",
                f"{accuracy[tally.name]:.1%}",
                *(f"{n:,}" for n in (tally.broken, tally.rejected, tally.forward_passes, tally.backward_passes)),
                f"{tally.seconds:.1f}",
            ]
            for tally in self.attacks
        ]

    def class_rows(self) -> list[list[str]]:
        return [["class", "samples", "clean", "robust"]] + [
            [result.name, str(result.samples), f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}"]
            for result in self.classes
        ]

    def __str__(self) -> str:
        headline = [["", "accuracy", "95% interval"]] + [
            [name, f"{accuracy:.1%}", f"{low:.1%} to {high:.1%}"]
            for name, accuracy, (low, high) in (
                ("clean", self.clean_accuracy, self.clean_interval),
                ("robust", self.robust_accuracy, self.robust_interval),
            )
        ]
        parts = [f"{self.samples:,} samples, {self.threat}, suite: {self.suite}", tables.render(headline)]
        parts += [f"Warning: {warning}." for warning in self.warnings]
        parts.append(tables.render(self.attack_rows()))
        if len(self.classes) <= _MOST_CLASSES_PRINTED:
            parts.append(tables.render(self.class_rows()))
        if self.curve:
            parts.append(
                tables.render([["eps", "accuracy (fast)"]] + [[format_radius(r), f"{a:.1%}"] for r, a in self.curve])
            )
        if self.between_members:
            parts.append(f"Between the members. {self.between_members}")
        if self.black_box:
            parts.append(
                f"Black-box accuracy is {self.black_box.mean_accuracy:.1%} on average, and white-box accuracy "
                f"{self.robust_accuracy:.1%}. {self.black_box}"
            )
        worst, setup = self.worst_class, self.setup
        parts.append(
            f"Worst class: {worst.name!r}, {worst.robust_accuracy:.1%} robust.\n"
            f"{self.seconds:.1f} s on {setup['device']}, seed {setup['seed']}, "
            f"weights {setup['weights_fingerprint'][:12]}, data {setup['data_fingerprint'][:12]}."
        )
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"Report(clean={self.clean_accuracy:.4f}, robust={self.robust_accuracy:.4f}, suite={self.suite!r})"

    def save(self, path: store.StrPath) -> None:
        """Write JSON. The accuracies at its top are for other readers; loading derives them again."""
        record = {
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "samples": self.samples,
            "attacks": [asdict(tally) for tally in self.attacks],
            **{key: getattr(self, key) for key in ("setup", "warnings", "seconds", "curve", "class_names", "examples")},
            **{key: np.asarray(getattr(self, key)).astype(int).tolist() for key in ("labels", "correct", "robust")},
            **{key: asdict(table) for key in _TRANSFERS if (table := getattr(self, key))},
        }
        store.write_record(path, _KIND, FORMAT_VERSION, record)

    @classmethod
    def load(cls, path: store.StrPath) -> "Report":
        record = store.read_record(path, _KIND, FORMAT_VERSION)
        try:
            transfers: dict[str, Any] = {key: TransferTable(**record[key]) for key in _TRANSFERS if key in record}
            return cls(
                labels=torch.tensor(record["labels"]),
                correct=torch.tensor(record["correct"]).bool(),
                robust=torch.tensor(record["robust"]).bool(),
                attacks=[Tally(**tally) for tally in record["attacks"]],
                curve=[(radius, accuracy) for radius, accuracy in record["curve"]],
                **{key: record[key] for key in ("setup", "warnings", "seconds", "class_names", "examples")},
                **transfers,
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is an incomplete report: {error}") from None

    def save_html(self, path: store.StrPath, title: str = "Robustness report") -> None:
        """Write one page that needs no other file and no network."""
        from art_s2o.evaluation.page import render_page

        store.write_text(path, render_page(self, title))
