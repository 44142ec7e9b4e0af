"""The ``soft-label`` form, which the S²O authors' code computes: label smoothing shaped by the logits' Gram matrix."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from art_s2o.network import as_logits
from art_s2o.support.group import ALONE, WORLD, Group

DEFAULT_ALPHA = 0.1


def check_options(alpha: float, true_share: float | None) -> None:
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must lie in [0, 1] for the soft-label form, not {alpha}")
    if true_share is not None and not 0 < true_share <= 1:
        raise ValueError(f"true_share must lie in (0, 1], not {true_share}")


@torch.no_grad()
def transition(logits: Tensor, true_share: float | None = None, group: Group = ALONE) -> Tensor:
    """Row y is the soft label for class y: ``true_share`` on y, the rest on the classes that overlap least with it."""
    classes = logits.shape[1]
    share = min(2 / classes, 0.5) if true_share is None else true_share
    gram = logits.T @ logits
    group.add_up([gram])
    overlap = gram.abs()
    others = 1 - torch.eye(classes, dtype=logits.dtype, device=logits.device)
    gaps = (overlap.amax(1, keepdim=True) - overlap) * others
    gaps = torch.where(gaps.sum(1, keepdim=True) > 0, gaps, others)
    return (1 - share) * gaps / gaps.sum(1, keepdim=True) + share * (1 - others)


def soft_label_loss(logits: Tensor, target: Tensor, true_share: float | None = None, group: Group = ALONE) -> Tensor:
    """Mean KL(T[y] || softmax(logits)), with ``y @ T`` for soft targets."""
    with torch.autocast(logits.device.type, enabled=False):
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = transition(logits, true_share, group)
        labels = target.to(logits) @ labels if target.shape == logits.shape else labels[target.flatten().long()]
        return functional.kl_div(logits.log_softmax(1), labels, reduction="batchmean")


class S2OCriterion(nn.Module):
    """``(1 - alpha) * criterion + alpha * soft-label term``, as an ``(output, target)`` criterion.

    The term is KL(T[y] || softmax(output)), where T[y] is a soft label that follows from the Gram matrix of the batch's
    logits, as in the code of Jin et al. (2022). Under ``torch.distributed`` that matrix is summed over the processes.

    Args:
        criterion: The fit term; cross-entropy, for index or soft targets, if not given.
        alpha: The strength, 0.1 if not given.
        true_share: The soft label's share on the true class; 2/K, at most one half, if not given.
    """

    def __init__(
        self,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        alpha: float | None = None,
        *,
        true_share: float | None = None,
    ) -> None:
        super().__init__()
        self.criterion = nn.CrossEntropyLoss() if criterion is None else criterion
        self.alpha = DEFAULT_ALPHA if alpha is None else alpha
        self.true_share = true_share
        check_options(self.alpha, true_share)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        logits = as_logits(output)
        fit = self.criterion(logits, target)
        if self.alpha == 0:
            return fit
        return (1 - self.alpha) * fit + self.alpha * soft_label_loss(logits, target, self.true_share, WORLD)
