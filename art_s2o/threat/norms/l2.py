"""The L2 norm."""

import torch
from torch import Tensor

from art_s2o.threat.norm import Ball, Norm

_MOST_ROUNDS = 8


def _total(x: Tensor) -> Tensor:
    return x.sum(tuple(range(1, x.ndim)), keepdim=True)


class L2(Norm):
    """The root of the sum of delta_i squared."""

    name = "L2"

    def length(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).norm(dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0, 0, 0)
        return gradient / _total(gradient.square()).sqrt().clamp_min(1e-20)

    def project(self, ball: Ball, x: Tensor) -> Tensor:
        # The nearest point is clip(centre + t * delta) for the largest t <= 1 within the radius. Each round hands
        # the length that clipping removed to the coordinates that are still free, and never overshoots.
        delta = x - ball.centre
        squares, budget = delta.square(), ball.radius.square()
        room = torch.where(delta > 0, ball.upper - ball.centre, ball.lower - ball.centre).square()
        scale = (budget / _total(squares).clamp_min(1e-30)).clamp_max(1)
        for _ in range(_MOST_ROUNDS):
            before = scale
            free = scale * squares < room
            left = (budget - _total(room.masked_fill(free, 0))).clamp_min(0)
            scale = (left / _total(squares * free).clamp_min(1e-30)).clamp(scale, torch.ones_like(scale))
            # Only a CPU can ask without waiting.
            if x.is_cpu and not torch.compiler.is_compiling() and (scale <= before * (1 + 1e-4)).all():
                break
        return (ball.centre + scale.sqrt() * delta).clamp(ball.lower, ball.upper)
