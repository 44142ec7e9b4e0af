"""Sums of outer products. They are symmetric, so half of the work can be left out."""

import torch
from torch import Tensor

_BLOCK = 384


def _add_lower(total: Tensor, rows: Tensor) -> None:
    for start in range(0, rows.shape[-1], _BLOCK):
        block = slice(start, start + _BLOCK)
        total[:, start:, block] += rows[:, :, start:].mT @ rows[:, :, block]


def _mirror(total: Tensor) -> Tensor:
    for start in range(_BLOCK, total.shape[-1], _BLOCK):
        block = slice(start - _BLOCK, start)
        total[:, block, start:] = total[:, start:, block].mT
    return total


def gram(rows: Tensor) -> Tensor:
    """rows^T rows, for each of a stack."""
    total = rows.new_zeros(len(rows), rows.shape[-1], rows.shape[-1])
    _add_lower(total, rows)
    return _mirror(total)


class MeanProduct:
    """E[a a^T] over rows that come in parts of shape (groups, n, d).

    While a wide one has under half as many rows as columns, the rows themselves are kept: they are smaller, and all
    that follows is cheaper from them.
    """

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._total: Tensor | None = None
        self._count = 0

    def add(self, rows: Tensor) -> None:
        groups, count, width = rows.shape
        self._count += count
        if width > _BLOCK and 2 * self._count < width:
            self._parts.append(rows.clone())
            return
        if self._total is None:
            self._total = rows.new_zeros(groups, width, width)
        for part in (*self._parts, rows):
            _add_lower(self._total, part)
        self._parts.clear()

    def finish(self) -> Tensor:
        """The mean, of shape (groups, d, d); or a root of it, of shape (groups, n, d), whose :func:`gram` it is."""
        if self._total is None:
            return torch.cat(self._parts, 1).div_(self._count**0.5)
        return _mirror(self._total).div_(self._count)
