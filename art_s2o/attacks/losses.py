"""What an attack raises: one value per sample, from logits and a target."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits, y, reduction="none")


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """Carlini and Wagner's margin: the best other logit less the true one. Above zero, the model is fooled."""
    return logits.scatter(1, y[:, None], -torch.inf).amax(1) - logits.gather(1, y[:, None])[:, 0]


def pair_margin(logits: Tensor, pair: Tensor) -> Tensor:
    """The logit of ``pair[:, 1]`` less that of ``pair[:, 0]``."""
    true, target = logits.gather(1, pair).unbind(1)
    return target - true


def divergence(logits: Tensor, clean_logits: Tensor) -> Tensor:
    """KL(clean || adversarial), in log space: probabilities that underflow would give NaN gradients."""
    terms = functional.kl_div(logits.log_softmax(1), clean_logits.log_softmax(1), reduction="none", log_target=True)
    return terms.sum(1)
