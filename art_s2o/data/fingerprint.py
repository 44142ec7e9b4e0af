"""A data set's fingerprint, which does not depend on how it is stored or cut into chunks."""

import hashlib

import torch
from torch import Tensor

from art_s2o.data.arrays import as_inputs, hard
from art_s2o.data.samples import Samples
from art_s2o.threat import ThreatModel


class DataFingerprint:
    """SHA-256 over float32 inputs and int64 labels, in order."""

    def __init__(self) -> None:
        self._inputs, self._labels, self._shape = hashlib.sha256(), hashlib.sha256(), ""

    def update(self, x: Tensor, y: Tensor) -> "DataFingerprint":
        self._shape = str(tuple(x.shape[1:]))
        self._inputs.update(x.to("cpu", torch.float32).contiguous().numpy().data)
        self._labels.update(y.to("cpu", torch.int64).contiguous().numpy().data)
        return self

    def __str__(self) -> str:
        return hashlib.sha256(self._inputs.digest() + self._labels.digest() + self._shape.encode()).hexdigest()


def fingerprint_of(samples: Samples, threat: ThreatModel) -> str:
    """That which a report on ``samples`` would have."""
    fingerprint = DataFingerprint()
    for x, y in samples.blocks():
        fingerprint.update(as_inputs(x, threat), hard(y))
    return str(fingerprint)
