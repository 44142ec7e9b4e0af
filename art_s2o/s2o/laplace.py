"""The ``laplace`` form: the Frobenius norm of the weight correlation that a layer's input factor implies.

With A the covariance of a layer's d inputs, the Laplace approximation gives its weights the correlation
R = corr(A^-1). The penalty is (|R|_F^2 - d) / d, plus a term that keeps units from dying.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from art_s2o import distributed

MAX_FEATURES = 8192
_MAX_ROWS = 8192
_SPREAD_FLOOR = 0.01


class _InverseCorrelation(torch.autograd.Function):
    """|corr(A^-1)|_F^2 for a stack of positive definite A, by one Cholesky factorisation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        lower = torch.linalg.cholesky_ex(matrix).L
        identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
        root = torch.linalg.solve_triangular(lower, identity, upper=False)
        inverse = root.mT @ root
        scale = inverse.diagonal(dim1=-2, dim2=-1).rsqrt()
        correlation = inverse * scale[..., None] * scale[..., None, :]
        ctx.save_for_backward(inverse, correlation, scale)
        return correlation.square().sum((-2, -1))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        inverse, correlation, scale = ctx.saved_tensors
        with torch.autocast(inverse.device.type, enabled=False):
            by_inverse = correlation - torch.diag_embed(correlation.square().sum(-1))
            by_inverse = by_inverse * scale[..., None] * scale[..., None, :]
            return -2 * upstream[..., None, None] * (inverse @ by_inverse @ inverse)


def _relative(factor: Tensor) -> Tensor:
    return factor / (factor.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] + 1e-12)


def correlation(factor: Tensor, damping: float) -> Tensor:
    """(|corr((A + damping * mean(diag A) * I)^-1)|_F^2 - d) / d: zero for a diagonal A, at most d - 1."""
    width = factor.shape[-1]
    identity = torch.eye(width, dtype=factor.dtype, device=factor.device)
    return _InverseCorrelation.apply(_relative(factor) + damping * identity) / width - 1


def spread(factor: Tensor) -> Tensor:
    """Zero when all inputs vary equally. Without it the network lowers the correlation by killing units."""
    variances = _relative(factor).diagonal(dim1=-2, dim2=-1)
    return -((variances + _SPREAD_FLOOR) / (1 + _SPREAD_FLOOR)).log().mean(-1)


def input_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """What each row of the layer's weight is multiplied by, as (groups, rows, features)."""
    if isinstance(layer, nn.Conv2d):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
        patches = functional.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride)
        rows = patches.unflatten(1, (layer.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)
    else:
        rows = inputs.reshape(1, -1, inputs.shape[-1])
    if rows.shape[1] > _MAX_ROWS:
        rows = rows[:, :: -(-rows.shape[1] // _MAX_ROWS) | 1]  # an odd stride visits every column of the image
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def running_penalty(rows: Tensor, state: dict[str, Tensor], decay: float, damping: float) -> Tensor:
    """Fold a batch into ``state`` and give the running factor's penalty, with the gradient through this batch.

    A single batch's factor is singular whenever it has fewer rows than features, and the network then lowers the
    penalty by collapsing the features' rank. Under ``torch.distributed`` every rank keeps the same state.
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
        distributed.add_up([total, sums])
        mean = sums / total
        centred = rows - torch.where(total > 1, mean, old["mean"])  # one row has no spread about its own mean
        products = centred.mT @ centred
        pooled = products.detach().clone()
        distributed.add_up([pooled])
        weight = (1 / (old["batches"] + 1)).clamp_min(1 - decay)
        new = {
            "mean": old["mean"].lerp(mean, weight),
            "factor": old["factor"].lerp(pooled / total, weight),
            "batches": old["batches"] + 1,
        }
        finite = pooled.sum().isfinite()  # a float16 overflow that a GradScaler skips must not poison the state
        state |= {key: torch.where(finite, new[key], old[key]) for key in new}
        factor = state["factor"] + (products - products.detach()) / count
        return (correlation(factor, damping) + spread(factor)).mean()
