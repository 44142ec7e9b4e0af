"""The result of an evaluation, as numbers, a table, JSON and a page."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, computed_field
from torch import Tensor, nn

from art_s2o.evaluation.arena import Tally
from art_s2o.evaluation.transfer_table import TransferTable
from art_s2o.network.fingerprints import agree, fingerprint, witness
from art_s2o.support import store, tables
from art_s2o.support.records import Keyed, Record
from art_s2o.threat import ThreatModel, format_radius, same_radius

_Z = 1.959964
_MOST_CLASSES_PRINTED = 20


def wilson_interval(successes: float, count: int) -> tuple[float, float]:
    """The 95% interval for a share. It covers the choice of samples, not the attacks that were not run."""
    centre = (successes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    return (max(0.0, centre - half) if successes else 0.0), (min(1.0, centre + half) if successes < count else 1.0)


def _per_sample(dtype: torch.dtype) -> tuple[PlainValidator, PlainSerializer]:
    """Stored as a list of whole numbers, and loaded as a tensor."""
    load = PlainValidator(lambda values: torch.tensor(TypeAdapter(list[int]).validate_python(values), dtype=dtype))
    return load, PlainSerializer(lambda values: np.asarray(values).astype(int).tolist())


PerSample = Tensor | np.ndarray
_Table = Annotated[TransferTable | None, Field(exclude_if=lambda table: table is None)]


class Selection(Keyed):
    """How the samples that a command scored stand to those that the model has seen."""

    own: bool = False
    """They are of the run's own test set."""
    benchmark: str | None = None
    """The built-in set whose test set they are."""
    validation: bool = False
    """They are those that the run held out of its training data."""
    left_out: int = 0
    """How many were dropped because the run trained or validated on them."""
    overlap: int | None = None
    """How many such are scored; None if that is unknown."""


class Setup(Keyed):
    """What is needed to repeat an evaluation, and to tell whether it speaks for a model. docs/formats.md has more."""

    suite: str
    standard: bool
    eps: float
    norm: str
    bounds: list[Any]
    threat: str | None = None
    """In words, where ``eps`` and ``norm`` do not say it all."""
    radii: dict[str, Any] | None = None
    """Then also each norm's radius, or its radii after the mask if they are few."""
    sample_shape: list[int]
    seed: int
    chunk_size: int
    prepare: bool
    weights_fingerprint: str
    code_fingerprint: str | None = None
    witness: list[list[float]] | None = None
    batch_size: int = 0
    device: str = ""
    data_fingerprint: str = ""
    versions: dict[str, str] = Field(default_factory=dict)
    attack_settings: dict[str, store.State] = Field(default_factory=dict)
    selection: Selection | None = None
    dataset: str | None = None
    architecture: str | None = None

    def is_at(self, threat: ThreatModel) -> bool:
        """Whether it has that norm, radius and range."""
        if (self.threat or None) != (None if threat.is_plain else str(threat)):
            return False
        if self.threat:
            return ThreatModel(0, bounds=self.bounds).bounds == threat.bounds
        same = (self.norm, ThreatModel(0, bounds=self.bounds).extent) == (threat.norm.name, threat.extent)
        return same and same_radius(self.eps, threat.eps)


class ClassResult(NamedTuple):
    name: str
    samples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(repr=False, eq=False)
class Report(Record):
    """What an evaluation found. ``print`` gives it as tables; ``save``, ``load`` and ``save_html`` keep it.

    Accuracies are fractions. The per-sample fields are NumPy arrays if the input was one, else CPU tensors.

    Attributes:
        correct: Per sample, whether the clean input is classified correctly.
        robust: Per sample, whether it also withstood every attack.
        adversarial: Like the input: the example that fooled the model, else the input. It is not saved.
        curve: Pairs of a radius and the accuracy there.
        warnings: Reasons to doubt the figures.
        setup: What is needed to repeat the evaluation, by attribute or by key.
        unreliable: The checks show that the attacks did not work, so the robust accuracy may be far too high.
        expected: Of a model whose answers are random: the clean and the robust accuracy, in the mean of fresh draws.
            ``correct`` and ``robust`` then are the verdicts of most draws.
        by_threat: Of a union: the robust accuracy against each of its members alone.
        saved_examples: From ``--examples``: how many still fool the model when read back, and of how many.
        between_members: From ``evaluate_ensemble``: the transfer between an ensemble's members.
        black_box: Likewise, from separately trained models. Neither table enters the robust accuracy.
    """

    kind = "art_s2o report"

    labels: Annotated[PerSample, *_per_sample(torch.int64)]
    correct: Annotated[PerSample, *_per_sample(torch.bool)]
    robust: Annotated[PerSample, *_per_sample(torch.bool)]
    class_names: list[str]
    attacks: list[Tally]
    curve: list[tuple[float, float]]
    warnings: list[str]
    examples: list[dict[str, int | str]]
    seconds: float
    setup: Setup
    adversarial: Annotated[Any, Field(exclude=True)] = None
    unreliable: Annotated[bool, Field(exclude_if=lambda value: not value)] = False
    expected: Annotated[tuple[float, float] | None, Field(exclude_if=lambda value: not value)] = None
    by_threat: Annotated[dict[str, float] | None, Field(exclude_if=lambda value: not value)] = None
    saved_examples: Annotated[tuple[int, int] | None, Field(exclude_if=lambda value: not value)] = None
    between_members: _Table = None
    black_box: _Table = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def samples(self) -> int:
        """How many were scored."""
        return len(self.labels)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def clean_accuracy(self) -> float:
        """The share of the samples that the model gets right."""
        return self.expected[0] if self.expected else int(self.correct.sum()) / self.samples

    @computed_field  # type: ignore[prop-decorator]
    @property
    def robust_accuracy(self) -> float:
        """The share that it gets right both clean and under every attack."""
        return self.expected[1] if self.expected else int(self.robust.sum()) / self.samples

    @property
    def clean_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the clean accuracy."""
        return wilson_interval(self.clean_accuracy * self.samples, self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """Likewise for the robust accuracy. It covers the choice of samples, not attacks that were never run."""
        return wilson_interval(self.robust_accuracy * self.samples, self.samples)

    @property
    def standard(self) -> bool:
        """Whether this is the official AutoAttack, whole and alone."""
        return self.setup.standard

    @property
    def suite(self) -> str:
        if self.standard:
            return "standard (AutoAttack)"
        return "non-standard subset" if self.setup.suite == "standard" else self.setup.suite

    @property
    def threat(self) -> str:
        return self.setup.threat or f"{self.setup.norm} {format_radius(self.setup.eps)}"

    @property
    def overlap(self) -> int:
        """Scored samples that the run is known to have trained or validated on."""
        return (self.setup.selection or Selection()).overlap or 0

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
        correct, fallen, accuracy = int(self.correct.sum()), Counter[str](), {}
        for tally in self.attacks:
            fallen[tally.norm] += tally.newly_broken
            accuracy[tally.title] = (
                correct - (fallen[tally.norm] if tally.survivors_only else tally.broken)
            ) / self.samples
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
        """The class with the lowest robust accuracy."""
        return min(self.classes, key=lambda result: result.robust_accuracy)

    @property
    def weakest_classes(self) -> list[ClassResult]:
        """Up to three that are less robust than the whole."""
        ranked = sorted(self.classes, key=lambda result: result.robust_accuracy)
        return [result for result in ranked[:3] if result.robust_accuracy < self.robust_accuracy]

    @property
    def commonest_class(self) -> ClassResult:
        """Always to answer with it is right for its share of the samples, whatever the attack."""
        return max(self.classes, key=lambda result: result.samples)

    def is_on(self, model: nn.Module) -> bool:
        """Whether ``model`` has the weights that were evaluated, and still answers as it did."""
        setup = self.setup
        return setup.weights_fingerprint == fingerprint(model) and (
            setup.witness is None or agree(witness(model, setup.sample_shape, setup.bounds), setup.witness)
        )

    def attack_rows(self) -> list[list[str]]:
        accuracy = self.attack_accuracy
        return [["attack", "sees", "accuracy", "broken", "rejected", "forward", "backward", "seconds"]] + [
            [
                tally.title,
                "survivors" if tally.survivors_only else "all",
                f"{accuracy[tally.title]:.1%}",
                *(f"{n:,}" for n in (tally.broken, tally.rejected, tally.forward_passes, tally.backward_passes)),
                f"{tally.seconds:.1f}",
            ]
            for tally in self.attacks
        ]

    def threat_rows(self) -> list[list[str]]:
        figures = (self.by_threat or {}) | {"worst case": self.robust_accuracy}
        return [["threat", "robust"], *([name, f"{accuracy:.1%}"] for name, accuracy in figures.items())]

    @property
    def on_saving(self) -> str:
        return "{:,} of the {:,} examples still fool the model when saved and read back.".format(
            *self.saved_examples or (0, 0)
        )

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
        verdict = ", verdict: unreliable" if self.unreliable else ""
        parts = [f"{self.samples:,} samples, {self.threat}, suite: {self.suite}{verdict}", tables.render(headline)]
        parts += [tables.render(self.threat_rows())] if self.by_threat else []
        parts += [f"Warning: {warning}." for warning in self.warnings]
        parts += [self.on_saving] if self.saved_examples else []
        parts.append(tables.render(self.attack_rows()))
        if len(self.classes) <= _MOST_CLASSES_PRINTED:
            parts.append(tables.render(self.class_rows()))
        if self.curve:
            points = [[format_radius(radius), f"{accuracy:.1%}"] for radius, accuracy in self.curve]
            parts.append(tables.render([["eps", "accuracy"], *points]))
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
            f"{self.seconds:.1f} s on {setup.device}, seed {setup.seed}, "
            f"weights {setup.weights_fingerprint[:12]}, data {setup.data_fingerprint[:12]}."
        )
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        figures = f"clean={self.clean_accuracy:.4f}, robust={self.robust_accuracy:.4f}"
        return f"Report({figures}, suite={self.suite!r}{', unreliable' * self.unreliable})"

    def save_html(self, path: store.StrPath, title: str = "Robustness report") -> None:
        """Write one page that needs no other file and no network."""
        from art_s2o.pages.report import render

        store.write_text(path, render("report", title, self))
