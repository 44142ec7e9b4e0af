"""Norms of a weight correlation matrix R = R_in kron R_out, from its two factors. R itself is never formed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from art_s2o.support import hardware

_EXACT_WIDTH = 1024
_LANCZOS_STEPS = 120


class Norms(NamedTuple):
    """Of R. ``column`` and ``row`` are the spectral norms of E[U^T U] and E[U U^T] for unit variances."""

    largest_eigenvalue: float
    smallest_eigenvalue: float
    log_determinant: float
    frobenius: float
    column: float
    row: float


def to_correlation(covariance: Tensor, shrinkage: float) -> Tensor:
    """corr(covariance), moved by ``shrinkage`` towards the identity so that it has a determinant."""
    covariance = hardware.in_float64(covariance)
    scale = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(1e-300).rsqrt()
    correlation = covariance.mul_(scale[..., None]).mul_((1 - shrinkage) * scale[..., None, :])
    correlation.diagonal(dim1=-2, dim2=-1).fill_(1)
    return correlation


def _extremes(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The smallest and largest eigenvalue of each of a stack; of a large matrix by Lanczos' method."""
    if matrix.shape[-1] <= _EXACT_WIDTH:
        eigenvalues = torch.linalg.eigvalsh(matrix)
        return eigenvalues[:, 0], eigenvalues[:, -1]
    ends = []
    for one in matrix:
        # Memory bounds the products. Float32 only picks the subspace, and the values come from the matrix itself.
        basis, rough = one.new_zeros(_LANCZOS_STEPS, len(one)), one.float()
        vector = torch.randn(len(one), generator=torch.Generator().manual_seed(0)).to(one)
        for step in range(_LANCZOS_STEPS):
            for _ in range(3):
                vector = torch.nn.functional.normalize(vector - basis.T @ (basis @ vector), dim=0, eps=1e-300)
            if not vector.any():
                basis = basis[:step]
                break
            basis[step] = vector
            vector = (rough @ vector.float()).double()
        ends.append(torch.linalg.eigvalsh(basis @ one @ basis.T)[[0, -1]])
    smallest, largest = torch.stack(ends).unbind(1)
    return smallest, largest


def _log_determinant(matrices: Tensor) -> Tensor:
    return 2 * torch.linalg.cholesky(matrices).diagonal(dim1=-2, dim2=-1).log().sum()


def norms(inputs: Tensor, outputs: Tensor, log_determinants: Sequence[Tensor] = ()) -> Norms:
    """The factors have shape (groups, d, d). The groups of a convolution count as independent."""
    width, height = inputs.shape[-1], outputs.shape[-1]
    (in_low, in_high), (out_low, out_high) = _extremes(inputs), _extremes(outputs)
    in_log, out_log = log_determinants or map(_log_determinant, (inputs, outputs))
    squares = torch.linalg.matrix_norm(inputs).square() * torch.linalg.matrix_norm(outputs).square()
    return Norms(
        largest_eigenvalue=float((in_high * out_high).max()),
        smallest_eigenvalue=float((in_low * out_low).min()),
        log_determinant=float(height * in_log + width * out_log),
        frobenius=math.sqrt(squares.sum()),
        column=height * float(in_high if len(inputs) == 1 else _extremes(inputs.sum(0, keepdim=True))[1]),
        row=width * float(out_high.max()),
    )
