"""What a layer's input factor says: how correlated the weights are, and whether the features have collapsed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from art_s2o.network.layers import Calls, Tap, listening
from art_s2o.s2o.laplace import damped, input_rows, inverse_correlation

DAMPING = 0.001
_DEAD = 0.001


class Measures(NamedTuple):
    """Of the uncentred factor A = E[a a^T] with d inputs.

    Attributes:
        correlation: (|corr(A^-1)|_F^2 - d) / d, with damping 0.001.
        effective_rank: exp of the entropy of A's normalised eigenvalues.
        dead_units: Inputs whose mean square is under 0.001 of the average.
    """

    correlation: float
    effective_rank: float
    dead_units: int


def implied_correlation(factor: Tensor) -> Tensor:
    """corr(A^-1) for the damped A, in float64."""
    return inverse_correlation(damped(factor.double(), DAMPING))


def measure(factor: Tensor, implied: Tensor | None = None) -> Measures:
    """``factor`` has shape (groups, d, d). ``implied`` is its :func:`implied_correlation`, if that is at hand."""
    squared_norms = torch.linalg.matrix_norm(implied_correlation(factor) if implied is None else implied).square()
    factor = factor.double()  # in float32 the eigenvalues of a factor with many dead units may not converge
    squares, eigenvalues = factor.diagonal(dim1=-2, dim2=-1), torch.linalg.eigvalsh(factor).clamp_min(0).flatten()
    entropy = torch.special.entr(eigenvalues / eigenvalues.sum().clamp_min(1e-30)).sum()
    dead = squares <= _DEAD * squares.mean()
    return Measures(float(squared_norms.mean()) / factor.shape[-1] - 1, float(entropy.exp()), int(dead.sum()))


@torch.no_grad()
def input_factors(model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """E[a a^T] of each layer that the model calls."""
    calls: Calls = []
    sums: dict[str, tuple[Tensor, int]] = {}
    with listening({name: Tap(name, layer, calls, output=False) for name, layer in layers.items()}):
        for x in batches:
            model(x)
            for name, inputs in calls:
                rows = input_rows(layers[name], inputs, most=None)
                total, count = sums.get(name) or (rows.new_zeros(len(rows), *[rows.shape[2]] * 2), 0)
                sums[name] = total.baddbmm_(rows.mT, rows), count + rows.shape[1]
            calls.clear()
    return {name: total.div_(count) for name, (total, count) in sums.items()}
