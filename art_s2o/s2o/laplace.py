"""The ``laplace`` form: the Frobenius norm of the weight correlation that a layer's input factor implies.

With A the covariance of a layer's d inputs, the Laplace approximation gives its weights the correlation
R = corr(A^-1). The penalty is (|R|_F^2 - d) / d, plus terms that keep units from dying and the rank from falling.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from art_s2o.support.group import ALONE, Group

MAX_FEATURES = 8192
_MAX_ROWS = 8192
_FAINT = 0.3
_FAINT_FLOOR = 0.01
_ROWS_FOR_VARIANCES = 32
_FULL_WIDTH = 256
_ROWS_PER_INPUT = 5


@dataclass(frozen=True)
class Variant:
    """How the penalty is computed.

    Attributes:
        decay: Of the running factor, per batch. It is raised where the factor would span under five rows per input.
        damping: The share of the mean variance that is added to the factor's diagonal.
        centre: Take the covariance of the inputs, as a bias calls for, and not their raw second moment.
        log_determinant: Penalise -ln det R / d, which the bound contains, in place of the Frobenius norm.
        output_factor: Also penalise the head's second Kronecker factor, E[diag(p) - p p^T].
        guard: The weight of the term against a collapse of the features' rank.
        onset: The penalty has no gradient until the true class of the training examples has this
            mean probability, with chance as 0, and has all of it at 0.05 more. Underfitting needs no restraint.
    """

    decay: float = 0.95
    damping: float = 0.03
    centre: bool = True
    log_determinant: bool = False
    output_factor: bool = False
    guard: float = 0.15
    onset: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.decay < 1 and self.damping > 0 and self.guard >= 0 and 0 <= self.onset < 1):
            raise ValueError(f"laplace needs decay and onset in [0, 1), damping > 0 and guard >= 0, not {vars(self)}")


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def damped(factor: Tensor, damping: float) -> Tensor:
    """A / mean(diag A) + damping I."""
    relative = factor / (diagonal(factor).mean(-1)[..., None, None] + 1e-12)
    diagonal(relative).add_(damping)
    return relative


def _invert(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a stack of positive definite A: the root of diag(A^-1), corr(A^-1) and ln det A. It passes no gradient."""
    lower = torch.linalg.cholesky_ex(matrix.detach()).L
    root = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    root = torch.linalg.solve_triangular(lower, root, upper=False)
    deviations = root.norm(dim=-2, keepdim=True)
    root /= deviations
    return deviations[..., 0, :], root.mT @ root, 2 * diagonal(lower).log().sum(-1)


class _Terms(torch.autograd.Function):
    """|corr(A^-1)|_F^2 and ln det A, with their gradients in closed form."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> tuple[Tensor, Tensor]:
        deviations, correlation, log_determinant = _invert(matrix)
        ctx.save_for_backward(deviations, correlation)
        return torch.linalg.matrix_norm(correlation).square(), log_determinant

    @staticmethod
    def backward(ctx: Any, of_norm: Tensor, of_determinant: Tensor) -> Tensor:
        deviations, correlation = ctx.saved_tensors
        with torch.autocast(correlation.device.type, enabled=False):
            inner = correlation @ (correlation - torch.diag_embed(correlation.square().sum(-1))) @ correlation
            slope = of_determinant[..., None, None] * correlation - 2 * of_norm[..., None, None] * inner
            return slope * deviations[..., None] * deviations[..., None, :]


def _terms(factor: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """The correlation, and the collapse: -mean ln of the damped eigenvalues, which is zero when all are equal."""
    squared_norm, log_determinant = _Terms.apply(damped(factor, damping))
    return squared_norm / factor.shape[-1] - 1, math.log1p(damping) - log_determinant / factor.shape[-1]


def correlation(factor: Tensor, damping: float) -> Tensor:
    """(|corr((A + damping * mean(diag A) * I)^-1)|_F^2 - d) / d: zero for a diagonal A, at most d - 1."""
    return _terms(factor, damping)[0]


def _log_determinant(factor: Tensor, damping: float) -> Tensor:
    """-ln det corr(A^-1) / d, for the damped A."""
    matrix = damped(factor, damping)
    logs = 2 * diagonal(torch.linalg.cholesky_ex(matrix).L).log()
    return (logs + diagonal(torch.linalg.inv_ex(matrix).inverse).log()).mean(-1)


def output_penalty(logits: Tensor, damping: float) -> Tensor:
    """The correlation that the batch's E[diag(p) - p p^T] implies, without its null direction, which is fixed."""
    with torch.autocast(logits.device.type, enabled=False):
        p = logits.flatten(1).float().softmax(1)
        curvature = torch.diag(p.mean(0)) - p.T @ p / len(p)
        return correlation(curvature + curvature.diagonal().mean() / (len(curvature) - 1), damping)


def spread(variances: Tensor) -> Tensor:
    """A barrier against inputs that vary much less than the rest. Without it the network kills units.

    It is zero for all other inputs: a pull to equal variances makes sparse units dense, and so more correlated.
    """
    relative = variances / (variances.mean(-1, keepdim=True) + 1e-12)
    return (_FAINT / (relative + _FAINT_FLOOR)).log().relu().mean(-1)


def input_rows(layer: nn.Module, inputs: Tensor, most: int | None = _MAX_ROWS) -> Tensor:
    """What each row of the layer's weight is multiplied by, as (groups, rows, features)."""
    if isinstance(layer, nn.Conv2d):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
        patches = functional.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride)
        rows = patches.unflatten(1, (layer.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)
    else:
        rows = inputs.reshape(1, -1, inputs.shape[-1])
    if most and rows.shape[1] > most:
        rows = rows[:, :: -(-rows.shape[1] // most) | 1]  # an odd stride visits every column of the image
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def _gain(variances: Tensor, weight: Tensor) -> Tensor:
    """The factor, at most one, that keeps the penalty's gradient in proportion to the fit term's.

    The penalty ignores the inputs' scale and is a mean over them, so its gradient grows as they get smaller or fewer.
    The factor shrinks with how far they move the layer's outputs, and with their number.
    """
    energy = weight.detach().to(variances).square().sum() / len(weight)
    return (variances.mean() * energy).sqrt().clamp_max(1) * min(1, variances.shape[-1] / _FULL_WIDTH)


def running_penalty(
    rows: Tensor, weight: Tensor, state: dict[str, Tensor], variant: Variant, group: Group = ALONE
) -> Tensor:
    """Fold a batch into ``state`` and give the running factor's penalty, with the gradient through this batch.

    A single batch's factor is singular whenever it has fewer rows than features, and the network then lowers the
    penalty by collapsing the features' rank. Every rank of ``group`` keeps the same state.
    """
    groups, count, width = rows.shape
    with torch.autocast(rows.device.type, enabled=False):
        if not state:
            state |= {
                "mean": rows.new_zeros(groups, 1, width),
                "factor": rows.new_zeros(groups, width, width),
                "batches": rows.new_zeros(()),
            }
        old = {key: value.to(rows) for key, value in state.items()}
        total, sums = rows.new_full((), count), rows.detach().sum(1, keepdim=True)
        group.add_up([total, sums])
        mean = sums / total
        # One row has no spread about its own mean.
        centred = rows - torch.where(total > 1, mean, old["mean"]) if variant.centre else rows
        products = centred.mT @ centred
        pooled = products.detach().clone()
        group.add_up([pooled])
        least = (total / (_ROWS_PER_INPUT * width)).clamp_max(1 - variant.decay)
        share = (1 / (old["batches"] + 1)).clamp_min(least)
        new = {
            "mean": old["mean"].lerp(mean, share),
            "factor": old["factor"].lerp(pooled / total, share),
            "batches": old["batches"] + 1,
        }
        finite = pooled.sum().isfinite()  # a float16 overflow that a GradScaler skips must not poison the state
        state |= {key: torch.where(finite, new[key], old[key]) for key in new}
        # The running variances lag. At a high learning rate a barrier on them overshoots, and kills what it guards.
        recent = (total / _ROWS_FOR_VARIANCES).clamp_max(1)
        variances = diagonal(state["factor"]).lerp(diagonal(pooled) / total, recent)
        change = (products - products.detach()) * (_gain(variances, weight) / count)
        factor = state["factor"] + change
        measure, collapse = _terms(factor, variant.damping)
        if variant.log_determinant:
            measure = _log_determinant(factor, variant.damping)
        return (measure + spread(variances + diagonal(change)) + variant.guard * collapse).mean()
