"""Accuracy under common corruptions, RobustBench's third board."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from pydantic import computed_field
from tqdm.auto import tqdm

from art_s2o.adapters.classifier import Model, bounds_of
from art_s2o.data.arrays import as_inputs, as_labels
from art_s2o.data.corruptions import CORRUPTIONS, SEVERITIES, open_corruptions
from art_s2o.data.samples import Samples
from art_s2o.evaluation.subject import Subject, examined
from art_s2o.evaluation.verdict import predict
from art_s2o.network import fingerprint
from art_s2o.network.fingerprints import witness
from art_s2o.support import store, tables
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded
from art_s2o.support.records import Record
from art_s2o.threat import Bounds, ThreatModel


@dataclass
class CorruptionReport(Record):
    """``print`` gives it as a table; ``save`` and ``load`` keep it.

    Attributes:
        accuracy: For each corruption, the fraction that is right at severities 1 to 5.
        samples: How many were scored at each.
    """

    kind = "art_s2o corruption report"

    accuracy: dict[str, list[float]]
    samples: int
    sample_shape: list[int]
    weights_fingerprint: str
    witness: list[list[float]]
    data_fingerprint: str
    labels_fingerprint: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mean_accuracy(self) -> float:
        """The plain mean over corruptions and severities, which is the board's score if none is ``missing``."""
        return fmean(map(fmean, self.accuracy.values()))

    @property
    def missing(self) -> list[str]:
        return [name for name in CORRUPTIONS if name not in self.accuracy]

    def __str__(self) -> str:
        rows = self.accuracy | {"mean": list(map(fmean, zip(*self.accuracy.values(), strict=True)))}
        table = [[name, *(f"{share:.1%}" for share in (*row, fmean(row)))] for name, row in rows.items()]
        header = ["corruption \\ severity", *map(str, range(1, SEVERITIES + 1)), "mean"]
        lacking = [f"Warning: this is not the board's score, for lack of {', '.join(self.missing)}."] * bool(
            self.missing
        )
        return "\n\n".join([f"{self.samples:,} samples at each severity", tables.render([header, *table]), *lacking])


def labels_fingerprint(samples: Samples) -> str:
    return hashlib.sha256(samples.y.numpy().tobytes()).hexdigest()


def accuracy_on(subject: Subject, samples: Samples, threat: ThreatModel, batch_size: int) -> float:
    right = 0
    for x, y in samples.blocks(batch_size):
        logits = subject.logits(as_inputs(x, threat, subject.device))
        right += int((predict(logits).cpu() == as_labels(y, logits.shape[1], len(x))).sum())
    return right / len(samples)


def evaluate_corruptions(
    model: Model,
    folder: store.StrPath,
    *,
    bounds: Bounds | None = None,
    samples: int | None = None,
    batch_size: int = 256,
    device: DeviceLike = None,
) -> CorruptionReport:
    """Accuracy on CIFAR-10-C or CIFAR-100-C, by corruption and severity.

    Args:
        folder: It holds ``labels.npy``, and for each corruption a uint8 NHWC ``NAME.npy`` with five equal blocks.
        samples: Use only the first so many of each block. The other arguments are those of :func:`evaluate`.
    """
    threat = ThreatModel(0, bounds=bounds_of(model, bounds))
    if threat.extent not in ((0, 1), (0, 255)) or min(batch_size, 1 if samples is None else samples) < 1:
        raise ValueError("corruptions need a model that takes [0, 1] or [0, 255], and samples and batch_size over 0")
    whole = open_corruptions(Path(folder).expanduser())
    sets = {name: [block.first(samples) for block in blocks] for name, blocks in whole.items()}
    first, digest, accuracy = next(iter(sets.values()))[0], hashlib.sha256(), {}
    with seeded(0), examined(model, device) as subject:
        subject.meet(as_inputs(next(first.blocks(3))[0], threat, subject.device))
        for name, blocks in tqdm(sets.items(), unit="corruption", disable=None):
            accuracy[name] = [accuracy_on(subject, block, threat, batch_size) for block in blocks]
            for block in blocks:
                digest.update(np.ascontiguousarray(block.x[: len(block)].transpose(0, 2, 3, 1)).data)
        known = fingerprint(subject.model), witness(subject.model, first.shape, threat.bounds)
    return CorruptionReport(
        accuracy, len(first), list(first.shape), *known, digest.hexdigest(), labels_fingerprint(first)
    )
