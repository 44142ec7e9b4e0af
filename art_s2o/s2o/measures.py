"""What a layer's input factor says: how correlated the weights are, and whether the features have collapsed.

A factor has shape (groups, d, d). One of low rank may be given by its root instead, as ``MeanProduct`` does.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from art_s2o.network import fed
from art_s2o.network.taps import inputs_of
from art_s2o.s2o.laplace import damped, diagonal, input_rows
from art_s2o.s2o.products import MeanProduct, gram
from art_s2o.support import hardware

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


class Implied(NamedTuple):
    """corr(A^-1) for the damped A, in float64, and the sum over groups of its log-determinant."""

    correlation: Tensor
    log_determinant: Tensor


class Factor:
    """A layer's factor in float64. From a root, all but the correlation matrix itself follow from an n x n problem."""

    def __init__(self, factor: Tensor) -> None:
        factor = hardware.in_float64(factor)  # in float32 the eigenvalues may not converge if many units are dead
        self._root = factor if factor.shape[1] < factor.shape[2] else None
        self._square = factor if self._root is None else gram(factor.mT)
        self._variances = diagonal(factor) if self._root is None else factor.square().sum(1)

    def _inverse(self) -> tuple[Tensor, Tensor]:
        """The inverse of the damped A, and the log-determinant of the damped A."""
        if self._root is None:
            lower = torch.linalg.cholesky_ex(damped(self._square, DAMPING)).L
            return torch.cholesky_inverse(lower), 2 * diagonal(lower).log().sum()
        groups, count, width = self._root.shape
        scale = self._variances.mean(-1)[:, None, None] + 1e-12
        small = self._square / scale
        diagonal(small).add_(DAMPING)
        lower = torch.linalg.cholesky_ex(small).L
        inverse = gram(torch.linalg.solve_triangular(lower, self._root, upper=False)).div_(-DAMPING * scale)
        diagonal(inverse).add_(1 / DAMPING)  # Woodbury's identity
        return inverse, 2 * diagonal(lower).log().sum() + groups * (width - count) * math.log(DAMPING)

    @cached_property
    def implied(self) -> Implied:
        inverse, log_determinant = self._inverse()
        scale = diagonal(inverse).rsqrt()
        return Implied(inverse.mul_(scale[..., None]).mul_(scale[:, None]), 2 * scale.log().sum() - log_determinant)

    def measure(self) -> Measures:
        eigenvalues = torch.linalg.eigvalsh(self._square).clamp_min(0).flatten()
        entropy = torch.special.entr(eigenvalues / eigenvalues.sum().clamp_min(1e-30)).sum()
        squared_norm = float(torch.linalg.matrix_norm(self.implied.correlation).square().mean())
        dead = self._variances <= _DEAD * self._variances.mean()
        return Measures(squared_norm / self._variances.shape[-1] - 1, float(entropy.exp()), int(dead.sum()))


def measure(factor: Tensor) -> Measures:
    return Factor(factor).measure()


@torch.no_grad()
def input_factors(model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """E[a a^T], or its root, of each layer that the model calls."""
    means: dict[str, MeanProduct] = defaultdict(MeanProduct)
    with inputs_of(layers) as calls:
        for x in batches:
            model(fed(model, x))
            for name, inputs in calls:
                means[name].add(input_rows(layers[name], inputs, most=None))
            calls.clear()
    return {name: mean.finish() for name, mean in means.items()}
