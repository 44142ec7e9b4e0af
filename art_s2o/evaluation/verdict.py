"""Whether an example counts. Every figure of evaluation, validation and transfer comes through :func:`verify`."""

from typing import NamedTuple

import torch
from torch import Tensor

from art_s2o.network import Forward, logits_of
from art_s2o.support import hardware
from art_s2o.threat import ThreatModel


class Verdict(NamedTuple):
    """Per sample. ``predictions`` has the true label where the example was not ``allowed``."""

    allowed: Tensor
    predictions: Tensor
    fooled: Tensor


def own_logits(model: Forward, x: Tensor) -> Tensor:
    """The user's own model in exact float32, on a plain copy of ``x``."""
    with torch.no_grad(), hardware.exact_float32(x.device):
        return logits_of(model, x.contiguous()).detach().float()


def predict(logits: Tensor) -> Tensor:
    """The top class, or -1 where a logit is NaN: no answer is never a right one."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def verify(logits: Forward, threat: ThreatModel, x: Tensor, y: Tensor, examples: Tensor) -> Verdict:
    """An example fools the model if it is within budget and range of its ``x``, and is not classified as ``y``.

    Args:
        logits: :func:`own_logits` of the model.
    """
    allowed, predictions = threat.allows(x, examples := examples.detach().to(x)), y.clone()
    if allowed.any():
        predictions[allowed] = predict(logits(examples[allowed]))
    return Verdict(allowed, predictions, predictions != y)
