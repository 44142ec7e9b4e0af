"""The L1 norm."""

import torch
from torch import Tensor

from art_s2o.threat.norm import Ball, Norm, per_sample

_HALVINGS = 17


class L1(Norm):
    """The sum of |delta_i|. The best points of its ball move a few features as far as the bounds allow."""

    name, first_step, rough = "L1", 4.0, True

    def length(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().sum(1)

    def direction(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0, 0, 0)
        steepest = gradient.sign() * (gradient.abs() == per_sample(gradient.flatten(1).abs().amax(1), gradient))
        return steepest / per_sample(self.length(steepest).clamp_min(1), gradient)

    def noise(self, like: Tensor) -> Tensor:
        noise = torch.randn_like(like)
        return noise / per_sample(self.length(noise), like)

    def step(self, ball: Ball, x: Tensor, size: Tensor, gradient: Tensor) -> Tensor:
        """Mostly on the steepest features that have room to move; the projection then cuts the others to zero.

        ``direction`` would spend the whole step on one feature, which its bound may stop at once.
        """
        free = gradient.nan_to_num(0, 0, 0).masked_fill(torch.where(gradient > 0, x >= ball.upper, x <= ball.lower), 0)
        sharp = (free / per_sample(free.flatten(1).abs().amax(1), x).clamp_min(1e-30)) ** 3
        return self.project(ball, torch.addcmul(x, 2 * size / per_sample(self.length(sharp), x).clamp_min(1), sharp))

    def project(self, ball: Ball, x: Tensor) -> Tensor:
        # The nearest point moves each feature by clip(|delta| - t, 0, its room), for the least t >= 0 within the radius
        # (Croce and Hein, 2021). The length is linear in t between the features' kinks, and t is found by bisection.
        delta, sample = x - ball.centre, tuple(range(1, x.ndim))
        room = torch.where(delta > 0, ball.upper - ball.centre, ball.centre - ball.lower).clamp_min(0)
        wanted, zero = delta.abs(), torch.zeros_like(delta)
        width = wanted.amax(sample, keepdim=True)
        below = torch.zeros_like(width)
        for _ in range(_HALVINGS):
            width = width / 2
            length = (wanted - (below + width)).clamp_(zero, room).sum(sample, keepdim=True)
            below = torch.where(length > ball.radius, below + width, below)
        most, least = ((wanted - t).clamp_(zero, room) for t in (below, below + 2 * width))
        over, under = most.sum(sample, keepdim=True), least.sum(sample, keepdim=True)
        moves = least.lerp(most, ((ball.radius - under) / (over - under).clamp_min(1e-30)).clamp(0, 1))
        return torch.addcmul(ball.centre, delta.sign(), moves).clamp(ball.lower, ball.upper)
