"""The sampling estimator: noisy descent around the trained weights, keeping the points where the loss holds.

Each step is U <- (1 - pull) U - rate (g(W + U) - g(W)) + noise, with both gradients on the same batch. Near W that
is a Langevin chain whose covariance is proportional to (pull I + rate Hessian)^-1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Shifts = Sequence[Tensor]

FEWEST_STEPS = 40
_POWER_STEPS = 6
_THINNING = 4


class Moments:
    """Running sums that give the column and row covariance of (groups, rows, columns) matrices."""

    def __init__(self, like: Tensor) -> None:
        groups, height, width = like.shape
        self.count, self._sum = 0, torch.zeros_like(like)
        self._columns, self._rows = like.new_zeros(groups, width, width), like.new_zeros(groups, height, height)

    def add(self, shift: Tensor) -> None:
        self.count += 1
        self._sum += shift
        self._columns.baddbmm_(shift.mT, shift)
        self._rows.baddbmm_(shift, shift.mT)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Both covariances up to scale. Call it once."""
        total, weight = self._sum, -1 / self.count
        return self._columns.baddbmm_(total.mT, total, alpha=weight), self._rows.baddbmm_(total, total.mT, alpha=weight)


@dataclass
class Chain:
    """Shifts are in units of each layer's root-mean-square weight.

    Attributes:
        like: One tensor of shape (groups, rows, columns) per layer.
        curvature: g(W + U) - g(W) on a fresh batch.
        loss_change: Loss(W + U) - Loss(W) on a fixed batch.
        threshold: A point is kept if the loss changed by no more than this.
        kept: The steps at which a point was kept, after :meth:`run`.
    """

    like: Shifts
    curvature: Callable[[Shifts], Shifts]
    loss_change: Callable[[Shifts], float]
    steps: int
    threshold: float
    pull: float
    proposed: int = 0
    kept: list[int] = field(default_factory=list)

    def _noise(self, size: float) -> list[Tensor]:
        return [size * torch.randn_like(tensor) for tensor in self.like]

    def _size(self) -> float:
        """The spread at which independent noise changes the loss by at most half the threshold."""
        size = 0.1
        while size > 1e-6 and not max(abs(self.loss_change(self._noise(size))) for _ in range(2)) <= self.threshold / 2:
            size /= 2
        return size

    def _rate(self, size: float) -> float:
        """Small enough for the sharpest direction, which a few power iterations find."""
        direction, sharpest = self._noise(1.0), 1e-12
        for _ in range(_POWER_STEPS):
            length = float(torch.nn.utils.get_total_norm(direction)) or 1.0
            direction = list(self.curvature([part * (size / length) for part in direction]))
            sharpest = max(sharpest, float(torch.nn.utils.get_total_norm(direction)) / size)
        return 0.3 / sharpest

    def _walk(self, shifts: Shifts, size: float) -> Iterator[int]:
        for step in range(self.steps):
            for shift in shifts:
                shift.mul_(1 - self.pull).add_(torch.randn_like(shift), alpha=size * math.sqrt(2 * self.pull))
            yield step

    def run(self) -> list[Moments]:
        size = self._size()
        rate, shifts, moments = self._rate(size), self._noise(size), [Moments(tensor) for tensor in self.like]
        for step in self._walk(shifts, size):
            torch._foreach_sub_(shifts, list(self.curvature(shifts)), alpha=rate)
            if step >= self.steps // 10 and step % _THINNING == 0:
                self.proposed += 1
                if abs(self.loss_change(shifts)) <= self.threshold:
                    self.kept.append(step)
                    for moment, shift in zip(moments, shifts, strict=True):
                        moment.add(shift)
        return moments

    def control(self, like: Tensor) -> Moments:
        """The same walk and the same kept steps without a loss: what independent weights would measure."""
        shift, moments, kept = torch.randn_like(like), Moments(like), set(self.kept)
        for step in self._walk([shift], 1.0):
            if step in kept:
                moments.add(shift)
        return moments
