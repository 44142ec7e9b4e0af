"""The data of an evaluation: what may be scored, checked against the threat model and each model."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from art_s2o.adapters.classifier import Model, as_module
from art_s2o.data import draws
from art_s2o.data.arrays import as_inputs, as_labels
from art_s2o.data.samples import Data, Samples, Stream
from art_s2o.evaluation.subject import Subject
from art_s2o.threat import ThreatModel


def checked_chunks(stream: Stream, size: int, threat: ThreatModel, subject: Subject) -> Iterator[tuple[Tensor, Tensor]]:
    for x, y in stream.chunks(size):
        x = as_inputs(x, threat, subject.device)
        threat.check(x)
        yield x.clone() if x.is_inference() else x, as_labels(y, subject.num_classes, len(x)).to(subject.device)


def unseen_by(models: Iterable[Model], x: Data) -> tuple[Data, list[str]]:
    """A test set from ``open_split`` without what any model from ``load_model`` has seen, and a note if it had."""
    if not (isinstance(x, Samples) and x.for_testing):
        return x, []
    modules = (module for model in models for module in as_module(model).modules())
    seen = [find() for module in modules if (find := vars(module).get("seen_samples"))]
    rest = draws.without(x, np.concatenate(seen), "To score them on purpose, pass them as arrays") if seen else x
    return rest, draws.left_out(len(x) - len(rest))


def open_stream(
    x: Data, y: ArrayLike | None, threat: ThreatModel, subjects: Sequence[Subject]
) -> tuple[Stream, tuple[int, ...]]:
    """The data, checked against the threat model and each model, and the shape of a sample."""
    stream = Stream(x, y)
    first = as_inputs(stream.peek(), threat)
    for subject in subjects:
        subject.meet(first.to(subject.device))
        stream.check(threat, subject.num_classes)
    threat.check_rows(first, stream.length)
    return stream, tuple(first.shape[1:])
