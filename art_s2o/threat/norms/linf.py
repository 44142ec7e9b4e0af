"""The Linf norm."""

import torch
from torch import Tensor

from art_s2o.threat.norm import Ball, Norm, Stretched


class Linf(Norm):
    """max |delta_i|. Its ball is a box, in which the random start is uniform."""

    name, first_step, per_feature = "Linf", 1.0, True

    def length(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, ball: Ball, x: Tensor) -> Tensor:
        return x.clamp(ball.lower, ball.upper)

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def start(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).uniform_(-1, 1)

    def box(self, x: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return torch.maximum(x - radius, low), torch.minimum(x + radius, high)

    def stretched(self, weights: Tensor) -> Norm:
        return _Box(self, weights)


class _Box(Stretched):
    """Still a box, so a step costs what a plain one does."""

    def box(self, x: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.box(x, radius * self.weights, low, high)

    def project(self, ball: Ball, x: Tensor) -> Tensor:
        return self.base.project(ball, x)

    def step(self, ball: Ball, x: Tensor, size: Tensor, gradient: Tensor) -> Tensor:
        return self.base.step(ball, x, size * self.weights, gradient)
